"""Preparing and finishing the lines of an OpenAI batch file, each of which is a whole request."""

from dataclasses import dataclass

from raybatch.errors import RowError, describe
from raybatch.openai_format import lines, replies
from raybatch.pipeline.finish import count_tokens
from raybatch.pipeline.prepare import Preparer
from raybatch.records import Item, Request


@dataclass(frozen=True)
class LinePreparer(Preparer):
    model_names: tuple[str, ...] = ()

    def check_columns(self, columns: object) -> None:
        pass

    def _prepare(self, item: Item) -> None:
        defaults = Request(sampling=self.sampling, template_kwargs=self.template_kwargs)
        call = lines.parse(item.row, self.task, self.model_names, defaults)
        item.request = self._seeded(call.requests.pop(), item.position)
        item.hook_keys = {"call": call}

    def __call__(self, item: Item) -> Item:
        super().__call__(item)
        item.row, item.line = {"custom_id": item.row.get("custom_id")}, None  # all that the output repeats
        return item


def finish_line(item: Item) -> Item:
    custom_id = item.row["custom_id"]
    if item.result and item.hook_keys:
        count_tokens(item, item.result)
        try:
            item.output = lines.answered(custom_id, replies.reply(item.hook_keys["call"], [item.result]))
        except (RowError, ValueError) as error:
            item.error = describe(error)
    item.output = item.output or lines.failed(custom_id, str(item.error))
    item.request = item.result = item.hook_keys = None
    return item
