"""The `llm` that a program gets. It lives in the program's own process, and so this module must not import Ray."""

import copy
import dataclasses
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from raybatch.datatypes import Fields, Item, Row
from raybatch.engines.token_counting import TokenCounter, estimate_tokens
from raybatch.errors import CallFailed, Refused, RowError, describe, suggest
from raybatch.request import repair, splitting
from raybatch.tasks.generate import Generate

if TYPE_CHECKING:
    from raybatch.job.fields import Job

_CALL_FIELDS = (
    *("system", "max_tokens", "temperature", "sampling_params", "chat_template_kwargs"),
    *("json_schema", "choices", "scores", "tools", "truncate", "repair"),
)
_SAMPLING_SETTINGS = ("n", "top_p", "top_k", "min_p", "stop", "seed", "logprobs")  # which need no sampling_params
_CONSTRAINT_FIELDS = ("json_schema", "choices", "scores", "repair")
_OPTIONAL_RESULTS = ("responses", "logprobs", "tool_calls", "reasoning", "parsed", "scores", "confidence", "truncated")
_MAX_TASKS = 256


class Reply(SimpleNamespace):
    """The result of `llm.chat`. Its attributes are the result columns, such as `response` and `parsed`."""

    def __getattr__(self, name: str) -> None:
        if name not in _OPTIONAL_RESULTS:
            raise AttributeError(f"A reply has no '{name}'.{suggest(name, [*vars(self), *_OPTIONAL_RESULTS])}")


@dataclass
class LlmSettings:
    """What all the rows of one program share: the job's defaults for a call, and its model."""

    task: Generate
    job: "Job"
    counter: TokenCounter | None  # None for an endpoint, whose tokenizer is unknown
    _tasks: dict[str, tuple[Generate, Fields]] = dataclasses.field(default_factory=dict)

    def task_for(self, fields: Fields) -> Generate:
        """Return the job's task with these fields changed. Raises TypeError or ValueError for a bad one."""
        key = repr([(name, id(value) if isinstance(value, type) else value) for name, value in fields.items()])
        if key not in self._tasks:
            if len(self._tasks) >= _MAX_TASKS:
                self._tasks.clear()
            self._tasks[key] = self._new_task(fields), fields  # which keep a class, and so its id, alive
        return self._tasks[key][0]

    def _new_task(self, fields: Fields) -> Generate:
        from raybatch.job.fields import RequestFields, validate_fields

        for name in fields.keys() - {*_CALL_FIELDS, *_SAMPLING_SETTINGS}:
            advice = suggest(name, [*_CALL_FIELDS, *_SAMPLING_SETTINGS])
            raise TypeError(f"llm.chat takes no '{name}'.{advice}")
        given = copy.deepcopy({name: value for name, value in fields.items() if name in _CALL_FIELDS})
        checked = validate_fields(RequestFields, given)
        changes = {name: getattr(checked, name) for name in given}
        job = self.job
        own_sampling = checked.sampling_params | {name: fields[name] for name in _SAMPLING_SETTINGS if name in fields}
        changes["sampling_params"] = job.sampling_params | own_sampling
        changes["chat_template_kwargs"] = job.chat_template_kwargs | checked.chat_template_kwargs
        defaults: Fields = {name: None for name in ("max_tokens", "temperature") if name in own_sampling}
        keeps_the_schema = given.keys().isdisjoint(("json_schema", "choices"))
        if not keeps_the_schema:  # a call's constraint takes the place of the job's
            defaults |= {name: RequestFields.model_fields[name].default for name in _CONSTRAINT_FIELDS}
            defaults |= {"repair": job.repair} if given.get("json_schema") else {}
        elif self.task.answer_class:  # which the job's own field has lost on its way here
            defaults["json_schema"] = validate_fields(
                RequestFields, {"json_schema": self.task.answer_class}
            ).json_schema
        task = Generate(job.model_copy(update=defaults | changes))
        task.input_folder = self.task.input_folder
        task.set_reasoning(self.task.reasons)
        return task


class Llm:
    """What a program asks the job's model through."""

    def __init__(self, settings: LlmSettings, item: Item, ask: repair.Ask) -> None:
        self._settings = settings
        self._item = item
        self._ask = ask

    async def chat(self, prompt: str | list[Row], /, **fields: Any) -> Reply:
        """Ask the model, and return its reply. Raises CallFailed if there is no answer, or it breaks its constraint.

        `prompt` is a text or a list of messages. `fields` are those of a request, such as `system`, `max_tokens`,
        `choices` or `json_schema`, and the job's own are the defaults.
        """
        if not isinstance(prompt, str | list):
            raise TypeError(f"llm.chat takes a text or a list of messages, not {type(prompt).__name__}.")
        own_system = {"system": fields.pop("system")} if "system" in fields else {}
        task = self._settings.task_for(fields) if fields else self._settings.task
        row = self._item
        try:
            request = task.request_of_a_call(row, prompt, **own_system)
            result = await (task.repairing(self._ask)(request) if task.repair else self._ask(request))
            values = task.results(Item(row.position, row.row, request=request), result)
        except RowError as error:
            raise CallFailed(describe(error, 2000)) from None
        reply = Reply(**values)
        if reply.error:
            raise CallFailed(reply.error, reply)
        return reply

    def split(self, text: str, tokens: int, overlap: int = 0) -> list[str]:
        """Split a text into chunks of at most so many tokens, at paragraphs and sentences where it can.

        Neighbours share up to `overlap` tokens. Without any, the chunks add up to the text.
        """
        if not 0 <= overlap < tokens:
            raise Refused(f"llm.split needs an overlap from 0 up to its tokens, and got {overlap} and {tokens}.")
        counter = self._settings.counter
        spans = splitting.split(text, counter.in_text if counter else estimate_tokens, tokens, overlap)
        return [text[start:end] for start, end in spans]
