"""The task rerank: a query and a text in, a score for the pair out."""

from typing import TYPE_CHECKING

import pyarrow as pa

from raybatch.errors import RowError
from raybatch.openai_format import reranking
from raybatch.records import Item, Request, Row
from raybatch.request import messages
from raybatch.request.template import Template
from raybatch.tasks.base import Task

if TYPE_CHECKING:
    from raybatch.job.fields import Job


class Rerank(Task):
    """The task rerank: a query and a text in, a score for the pair out."""

    model_kind = "reranker"
    columns = pa.schema({"score": pa.float64(), "error": pa.string()})
    fields = ("query", "truncate")
    routes = (reranking.ROUTE,)
    declares_input_columns = True

    def __init__(self, job: "Job") -> None:
        super().__init__(job)
        self._query = Template("{{ query }}" if job.query is None else job.query, "query")

    @property
    def other_templates(self) -> tuple[Template, ...]:
        return () if self.gives_rows else (self._query,)

    def request(self, item: Item, row: Row) -> Request:
        _, text = self.prompt_of(item, row)
        if text is None:
            raise RowError("The row has no text: its prompt and text are null or missing.")
        if not (query := self._query.render_not_blank(row)).strip():
            raise RowError("The query is empty.")
        return Request(sampling=self.sampling, inputs=[{"query": query, "text": messages.text(text)}])
