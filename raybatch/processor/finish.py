"""From an engine's result to a row's result columns, or to what postprocess makes of them."""

import copy
import logging
from collections.abc import Collection
from dataclasses import dataclass

import pyarrow as pa

from raybatch.errors import RowError, describe
from raybatch.processor.hooks import Hook
from raybatch.processor.prepare import call_hook
from raybatch.records import Item, Result, Row

log = logging.getLogger(__name__)

PREFIX = "raybatch_"
_TOKEN = [("token", pa.string()), ("logprob", pa.float64())]
_LOGPROBS = pa.list_(pa.struct([*_TOKEN, ("top_logprobs", pa.list_(pa.struct(_TOKEN)))]))

RESULT_COLUMNS = {
    "response": pa.string(),
    "finish_reason": pa.string(),
    "prompt_tokens": pa.int64(),
    "completion_tokens": pa.int64(),
    "error": pa.string(),
}
# Filled only for rows that set n or logprobs.
DETAIL_COLUMNS = {
    "responses": pa.list_(pa.struct([("text", pa.string()), ("finish_reason", pa.string()), ("logprobs", _LOGPROBS)])),
    "logprobs": _LOGPROBS,
}
RAY_COLUMNS = {
    "generated_text": pa.string(),
    "generated_tokens": pa.list_(pa.int64()),
    "num_input_tokens": pa.int64(),
    "num_generated_tokens": pa.int64(),
}


def result_names(input_columns: Collection[str]) -> dict[str, str]:
    """Each result's column. Letter case does not count, because it does not in Spark or DuckDB."""
    taken = {name.casefold() for name in input_columns}
    names = {}
    for name in (*RESULT_COLUMNS, *DETAIL_COLUMNS, *RAY_COLUMNS, "embeddings"):
        names[name] = name
        while names[name] in taken:
            names[name] = PREFIX + names[name]
    return names


def announce_renamed(names: dict[str, str], used: Collection[str]) -> None:
    for name in used:
        if names[name] != name:
            log.warning("The input already has a column '%s', so that result is in '%s'.", name, names[name])


@dataclass(frozen=True)
class Finisher:
    names: dict[str, str]
    postprocess: Hook | None = None
    with_ray_columns: bool = False

    def __call__(self, item: Item) -> Item:
        """Leave the item with an output or an error, and drop what the writer does not need."""
        if result := item.result:
            item.prompt_tokens, item.completion_tokens = result.prompt_tokens or 0, result.completion_tokens or 0
            item.cached_tokens = item.prompt_tokens if item.is_twin else result.cached_tokens
            item.cut_off = any(answer.finish_reason == "length" for answer in result.answers)
            try:
                item.output = self._output(item, result)
            except RowError as error:
                item.error = describe(error)
        item.request = item.result = item.hook_keys = None
        return item

    def _output(self, item: Item, result: Result) -> Row:
        first = result.answers[0]
        values: Row = {
            "response": first.text,
            "finish_reason": first.finish_reason,
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": result.completion_tokens,
            "error": None,
        }
        if self.postprocess:
            values |= {"responses": None, "logprobs": None, "embeddings": None}
        if len(result.answers) > 1:
            values["responses"] = [
                {"text": each.text, "finish_reason": each.finish_reason, "logprobs": each.logprobs}
                for each in result.answers
            ]
        if first.logprobs is not None:
            values["logprobs"] = first.logprobs
        if self.postprocess or self.with_ray_columns:
            values |= {
                "generated_text": first.text,
                "generated_tokens": first.token_ids,
                "num_input_tokens": result.prompt_tokens,
                "num_generated_tokens": len(first.token_ids) if first.token_ids else result.completion_tokens,
            }
        columns = {self.names[name]: value for name, value in values.items()}
        if not self.postprocess:
            return columns
        output = call_hook("postprocess", self.postprocess, copy.deepcopy(item.row) | (item.hook_keys or {}) | columns)
        if error := output.pop(self.names["error"], None):
            raise RowError(str(error))
        return output
