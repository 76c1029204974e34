"""The task classify: a text or an image in, a label and its score out."""

from typing import TYPE_CHECKING

import pyarrow as pa

from raybatch.column_types import as_text
from raybatch.errors import Refused, RowError
from raybatch.records import Item, Request, Row
from raybatch.request.template import spelled_as
from raybatch.tasks.base import Task

if TYPE_CHECKING:
    from raybatch.job.fields import Job


class Classify(Task):
    """The task classify: a text or an image in, a label and its score out."""

    model_kind = "classifier"
    columns = pa.schema({"label": pa.string(), "score": pa.float64(), "error": pa.string()})
    fields = ("image_column", "truncate")
    routes = ("/classify",)
    setting_columns = frozenset({"image"})
    declares_input_columns = True

    def __init__(self, job: "Job") -> None:
        super().__init__(job)
        if job.endpoint:
            raise Refused("The task classify cannot be honoured with --endpoint. For a chat model, use --choices.")
        self.expected_columns = (*self.prompt_columns, job.image_column or "image")

    def request(self, item: Item, row: Row) -> Request:
        """Return a request with both a text and an image, since only the engine knows which its model takes."""
        text = None if self.image_column else self.prompt_of(item, row)[1]
        given = {} if text is None else {"text": as_text(text)}
        try:
            given["image"] = self.image_of(item, row)
        except RowError:
            if self.image_column or (not given and spelled_as("image", row)):
                raise
        return Request(sampling=self.sampling, inputs=[given])
