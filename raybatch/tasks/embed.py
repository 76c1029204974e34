"""The task embed: a text in, a vector out."""

import numpy as np
import pyarrow as pa

from raybatch.errors import RowError
from raybatch.models import Model
from raybatch.models.embedding import embedding_config
from raybatch.openai_format import calls
from raybatch.records import Item, Request, Result, Row
from raybatch.request import messages
from raybatch.tasks.base import VECTOR, Task


class Embed(Task):
    """The task embed: a text in, a vector out."""

    model_kind = "embedder"
    columns = pa.schema({"embedding": VECTOR, "prompt_tokens": pa.int64(), "error": pa.string()})
    ray_columns = pa.schema({"embeddings": VECTOR, "num_input_tokens": pa.int64()})
    fields = ("pooling", "input_type", "truncate")
    routes = (calls.EMBEDDINGS,)
    has_open_columns = declares_input_columns = True

    def request(self, item: Item, row: Row) -> Request:
        _, text = self.prompt_of(item, row)
        if text is None:
            raise RowError("The row has no text: its prompt and text are null or missing.")
        return Request(sampling=self.sampling, inputs=[messages.text(text)])

    def results(self, item: Item, result: Result) -> Row:
        values = super().results(item, result)
        if result.embeddings:
            values |= {"embedding": result.embeddings[0], "prompt_tokens": result.prompt_tokens}
        vector = values["embedding"]
        if vector is None or not len(vector) or not np.isfinite(vector).all():
            raise RowError("The embedding is missing, or holds a number that is not finite.")
        return values

    def results_for_ray(self, values: Row, result: Result) -> Row:
        return {"embeddings": values["embedding"], "num_input_tokens": result.prompt_tokens}

    def context_of(self, model: Model, pooling: str | None) -> int | None:
        return embedding_config(model, pooling).max_tokens
