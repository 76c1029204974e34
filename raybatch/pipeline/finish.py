"""From an engine's result to a row's result columns, or to what postprocess makes of them."""

import copy
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raybatch.column_types import fits, is_json, plain, to_json
from raybatch.errors import RowError, describe
from raybatch.pipeline import columns
from raybatch.pipeline.prepare import call_hook
from raybatch.records import Item, Result, Row, Task
from raybatch.request import constraints
from raybatch.user_code.hooks import Hook

ANSWER_FOLLOWS = " Its text: "


class _Declined(RowError):
    """postprocess has returned an error of its own."""


def _answer_text(result: Result) -> str | None:
    if not result.answers:
        return None
    first = result.answers[0]
    return first.text + (to_json(first.tool_calls).decode() if first.tool_calls else "")


def _without_bytes(steps: list[Row] | None) -> list[Row] | None:
    def entry(each: Row) -> Row:
        return {"token": each["token"], "logprob": each["logprob"]}

    return steps and [entry(step) | {"top_logprobs": list(map(entry, step["top_logprobs"]))} for step in steps]


def count_tokens(item: Item, result: Result) -> None:
    """What the engine did, which for a merged row is nothing."""
    if not item.is_twin:
        item.prompt_tokens, item.completion_tokens = result.prompt_tokens or 0, result.completion_tokens or 0
        item.cached_tokens = result.cached_tokens
    for answer in result.answers:
        item.cut_off |= answer.finish_reason == "length"


@dataclass(frozen=True)
class Finisher:
    names: columns.Names
    task: Task = "generate"
    postprocess: Hook | None = None
    parsed: pa.Field | None = None
    with_ray_columns: bool = False

    def __call__(self, item: Item) -> Item:
        """Leave the item with an output, an error or both, and drop what the writer does not need."""
        if result := item.result:
            count_tokens(item, result)
            try:
                if item.error:  # postprocess has crashed or hung on it
                    raise RowError(item.error)
                item.output = self._output(item, result)
            except RowError as error:
                item.error = describe(error, 20_000)
                if (
                    self.postprocess
                    and not isinstance(error, _Declined)
                    and (answer := _answer_text(result)) is not None
                ):  # which was paid for
                    item.error += ANSWER_FOLLOWS + answer
        item.request = item.result = item.hook_keys = None
        return item

    def _output(self, item: Item, result: Result) -> Row:
        values = self._of_answers(item, result) if result.answers else self._of_prediction(result)
        if self.postprocess or self.with_ray_columns:
            values |= _as_ray_names_them(self.task, values, result)
        if not self.postprocess:
            return self.names.applied_to(values)
        if item.error:
            raise RowError(item.error)
        unset = dict.fromkeys(("embeddings", *(columns.DETAILS if result.answers else ())))
        seen = self.names.applied_to(unset | plain(values))
        answered = copy.deepcopy(item.row) | (item.hook_keys or {}) | seen
        output = call_hook("postprocess", self.postprocess, answered, with_line=True)
        if error := output.pop(self.names["error"], None):
            raise _Declined(str(error))
        return output

    def _of_prediction(self, result: Result) -> Row:
        values = dict.fromkeys(columns.OF_TASK[self.task]) | (result.prediction or {})
        if result.embeddings:
            values |= {"embedding": result.embeddings[0], "prompt_tokens": result.prompt_tokens}
        vector = values.get("embedding")
        if self.task == "embed" and not (vector is not None and len(vector) and np.isfinite(vector).all()):
            raise RowError("The embedding is missing, or holds a number that is not finite.")
        return values

    def _of_answers(self, item: Item, result: Result) -> Row:
        first = result.answers[0]
        values: Row = {
            "response": first.text,
            "finish_reason": first.finish_reason,
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": result.completion_tokens,
            "error": None,
        }
        if len(result.answers) > 1:
            values["responses"] = [
                {"text": each.text, "finish_reason": each.finish_reason, "logprobs": _without_bytes(each.logprobs)}
                for each in result.answers
            ]
        if first.logprobs is not None:
            values["logprobs"] = _without_bytes(first.logprobs)
        if first.tool_calls:
            values["tool_calls"] = first.tool_calls
        if self.parsed:
            values["parsed"] = None
        if item.request and (constraint := item.request.sampling.get("structured_outputs")) and not first.tool_calls:
            try:
                value, *_ = [constraints.parse(constraint, each.text, each.finish_reason) for each in result.answers]
                values |= {"parsed": _as_typed(value, self.parsed)} if self.parsed else {}
            except RowError as error:
                item.error = values["error"] = describe(error)
        return values


def _as_typed(value: object, field: pa.Field) -> object:
    if not (is_json(field) or fits(value, field.type)):
        raise RowError(f"The answer does not fit the parsed column, whose type is {field.type!s:.200}.")
    return value


def _as_ray_names_them(task: Task, values: Row, result: Result) -> Row:
    tokens = result.answers[0].token_ids if result.answers else None
    known = {
        "generated_text": values.get("response"),
        "generated_tokens": tokens,
        "num_input_tokens": result.prompt_tokens,
        "num_generated_tokens": len(tokens) if tokens else result.completion_tokens,
        "embeddings": values.get("embedding"),
    }
    return {name: known[name] for name in columns.OF_RAY[task]}
