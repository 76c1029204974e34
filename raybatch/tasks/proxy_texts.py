"""The task that embeds the rows of a job with `agreement`, for its proxy."""

import dataclasses
import json
from collections.abc import Collection
from typing import ClassVar

from raybatch.datatypes import Fields, Item, Request, Row
from raybatch.errors import RowError
from raybatch.request import truncation
from raybatch.tasks import Task
from raybatch.tasks.pooling import Embed
from raybatch.tasks.step_context import CONVERSATION, HIDDEN_COLUMNS, SYSTEM_ROLES


class ProxyTexts(Embed):
    """Embeds the row's own part of another task's request. What all requests share would drown it."""

    JOB_FIELDS: ClassVar[Fields] = {"task": "embed", "truncate": True}
    declares_input_columns = True
    labelling: Task  # set once the job is resolved

    def columns_read(self) -> frozenset[str] | None:
        return self.labelling.columns_read()

    def check_columns(self, columns: Collection[str]) -> None:
        """Do nothing: the other task has checked them."""

    def request(self, item: Item, row: Row) -> Request:
        earlier = Request(json.loads(row[CONVERSATION])["messages"] if row.get(CONVERSATION) else None)
        own = {name: value for name, value in row.items() if name not in HIDDEN_COLUMNS}
        values = dict.fromkeys([*self._values(item, own), *_texts_without_system(earlier)])
        # The shortest come first, so that a long one does not push them past the end of what the model reads.
        text = "\n".join(sorted(values, key=len)).strip()
        if not text:
            raise RowError("The row has no text to embed.")
        return Request(sampling=self.sampling, inputs=[text])

    def _values(self, item: Item, row: Row) -> list[str]:
        """Return what the templates print, or else the request's texts."""
        task = self.labelling
        if task.template:
            return [value for template in task.templates() for value in template.values(row)]
        texts = _texts_without_system(task.prepare(dataclasses.replace(item, row=row)))
        if not item.hook_keys:
            return texts
        in_the_row = list(truncation.texts_in(item.row))
        quoted = [value for value in in_the_row if any(value in text for text in texts)]
        # Otherwise preprocess has rewritten the row's main text, or has fetched another.
        return quoted if max(in_the_row, key=len, default=None) in quoted else texts


def _texts_without_system(request: Request) -> list[str]:
    chat = [each for each in request.messages or () if each["role"] not in SYSTEM_ROLES]
    return [*truncation.texts_of(Request(chat, request.prompt)), *truncation.texts_in(request.inputs)]
