"""Streams the answers of an output with their scores. Any table that `run` can read will do."""

import math
import os
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from raybatch import tasks
from raybatch.datatypes import Location, Row
from raybatch.errors import Refused, describe, suggest
from raybatch.evaluation import metrics
from raybatch.evaluation.options import ScoringOptions
from raybatch.inputs import source
from raybatch.inputs.in_memory import Table, with_a_file_for_input
from raybatch.output.find_result_columns import ColumnPath, ResultColumns, generation_of, value_at
from raybatch.output.folder import OutputFolder
from raybatch.output.reader import OutputReader
from raybatch.output.status import status
from raybatch.request.template import find_column
from raybatch.tasks import VECTOR


@dataclass(slots=True)
class ScoredRow:
    """One row with its answer, reference and score."""

    row: Row
    answer: object
    error: object
    is_cut_off: bool
    reference: object
    score: float | None  # 1 or 0, unless the metric gives numbers. None where the column of a mean has no value
    full_answer: object  # the answer with its tool calls and, where several were sampled, the other answers


@contextmanager
def open_scored_output(output: Location | Table, scoring: ScoringOptions) -> "Iterator[ScoredOutput]":
    """Open an output, or a table in memory by way of a temporary file."""
    with with_a_file_for_input({"input": output}) as fields:
        yield ScoredOutput(fields["input"], scoring, None if fields["input"] is output else "the table")


class ScoredOutput:
    """Iterates over an output's rows, and scores each answer against its reference."""

    def __init__(self, output: Location, scoring: ScoringOptions, name: str | None = None) -> None:
        output = os.path.expanduser(output)
        self.url = name or output  # for messages
        self._metric = None if scoring.is_mean_metric else metrics.choose(scoring.metric)
        self._reduce = scoring.reduce
        self._metric_name = scoring.metric if metrics.is_builtin(scoring.metric) else None

        reader = _open_run(output)
        self.plan = reader.plan if reader else None
        self.status = status(output) if reader else None
        if reader and self.status and self.status.state != "finished" and not reader.parts and reader.folder.file:
            raise Refused(f"The run at {self.url} is {self.status.state}, so its file is not written yet.")
        files = reader.files() if reader else source.files_of(output)
        self._source = source.scan(files, [scoring.reference] if scoring.reference else [])
        self._is_csv = files[0].format == "csv"

        self.columns: list[str] = self._source.schema.names
        self.is_batch_output = set(self.columns) == {"id", "custom_id", "response", "error"}
        self._parses_responses = self.is_batch_output and not scoring.column
        self._reference = self.path(scoring.reference) if scoring.reference else []
        self._find_results(scoring.column)

    def _find_results(self, column: str | None) -> None:
        """Find the columns of the answer and of what comes with it. By default they are the last step's."""
        plan = self.plan
        last_step = plan.steps.steps[-1] if plan and plan.steps else plan
        fingerprint = last_step.fingerprint if last_step else {}
        struct_name = (column or "").partition(".")[0] or fingerprint.get("name")
        sample_row = {name: self._sample_value(name) if name == struct_name else None for name in self.columns}
        results = ResultColumns(sample_row, plan, struct_name)

        def find(*names: str, among: ResultColumns = results) -> ColumnPath:
            paths = (among.path(name, or_from_the_input=True) for name in names)
            return next((path for path in paths if path and (among.struct_name or path != self._reference)), [])

        task = tasks.by_name().get(fingerprint["task"]) if fingerprint else None
        task_results = [task.columns[0].name] if task and task.columns[0].type != VECTOR else []
        self._answer = self.path(column) if column else find(*task_results, "response", "label")
        if not self._answer:
            raise Refused(f"{self.url} has no response or label column. Name the answers with --column.")
        self._struct_name = results.struct_name
        self._row_error = find("error", among=ResultColumns(sample_row, plan))
        self._finish_reason = find("finish_reason")
        self._several_answers = [] if column else find("responses")
        self._extras = [] if column else list(filter(None, map(find, ("tool_calls", "responses"))))

    def _sample_value(self, column: str) -> object:
        """Return a value that shows which fields a column has."""
        kind = self._source.schema.field(column).type
        if pa.types.is_struct(kind):
            return dict.fromkeys(kind.names)
        values = (item.row.get(column) for item in source.rows_of(self._source))  # JSON lines whose keys differ
        return next(filter(None, values), None)

    @property
    def rows_cut_off_by_record(self) -> int:
        """The run record's count of cut-off answers where postprocess left finish_reason out, and otherwise 0."""
        return self.status.rows_cut_off if self.status and not self._finish_reason else 0

    def path(self, name: str) -> ColumnPath:
        """Return the path for a column's name, or for a dotted path into one. Refuses an unknown column."""
        first, *rest = [name] if find_column(name, self.columns) else name.split(".")
        if not (column := find_column(first, self.columns)):
            listed = ", ".join(self.columns[:20])
            raise Refused(f"{self.url} has no column '{name}'; it has {listed}.{suggest(name, self.columns)}")
        return [column, *rest]

    @property
    def rows_missing(self) -> int:
        """The number of rows that an unfinished run has yet to do."""
        return self.status.rows_total - self.status.rows_done if self.status else 0

    def __iter__(self) -> Iterator[ScoredRow]:
        seen: Counter[str] = Counter()
        for item in source.rows_of(self._source):
            row = item.row
            error = item.error or self._error_in(row) or None
            answer = value_at(row, self._answer)
            is_cut_off = value_at(row, self._finish_reason) == "length"
            full_answer = self._with_extras(answer, row)
            if self._parses_responses:
                answer, full_answer, is_cut_off, refusal = parse_batch_response(row.get("response"))
                error = error or refusal
            reference = self._reference_in(row)
            answers = [answer]
            if self._reduce:
                several = self._answers_in(row, full_answer)
                seen["lists"] += several is not None
                answers = self._voted(several or [None if several == [] else answer])
                answer = answers[0]
            if self._metric_name and error is None and answer is not None and reference is not None:
                seen[self._kind_of_pair(answer, reference)] += 1
            try:
                score = self._reduced([self._score(each, reference, error) for each in answers])
            except Exception as problem:
                location = f"row {item.position + 1} of {self.url}"
                if self._metric is None:
                    raise Refused(
                        f"Cannot take the mean of '{'.'.join(self._answer)}': {problem}, at {location}."
                    ) from None
                raise Refused(f"The metric raised {describe(problem)}, at {location}.") from None
            seen["answers"] += full_answer is not None
            seen["good rows"] += error is None
            seen["references"] += reference is not None
            yield ScoredRow(row, answer, error, is_cut_off, reference, score, full_answer)
        if seen["good rows"] and not seen["answers"]:
            raise Refused(f"No row of {self.url} has a value at '{'.'.join(self._answer)}'.")
        if self._reduce and seen["good rows"] and not seen["lists"]:
            raise Refused(
                f"--reduce needs a list of answers, and '{'.'.join(self._answer)}' in {self.url} holds none. "
                "Run the job with n in sampling_params, or name a list with --column."
            )
        if self._metric and self._reference and not seen["references"]:
            raise Refused(f"No row of {self.url} has a value at '{'.'.join(self._reference)}'.")
        for side in ("answer", "reference"):
            if seen[f"compound {side}"] and not seen["alike"]:
                raise self._not_scalar_error(self._answer if side == "answer" else self._reference)

    def _answers_in(self, row: Row, full_answer: object) -> list[object] | None:
        """Return a row's list of answers, or None if it has only one."""
        if self._parses_responses:
            return metrics.answers_in(full_answer) if isinstance(full_answer, list) else None
        return metrics.answers_in(value_at(row, self._several_answers or self._answer))

    def _voted(self, answers: list[object]) -> list[object]:
        """Return the answers to score: with a vote the commonest alone, by what the metric takes to be equal."""
        if self._reduce != "vote":
            return answers
        return [metrics.commonest(answers, metrics.BUILTIN_KEYS.get(str(self._metric_name), metrics.as_text))]

    def _reduced(self, scores: list[float | None]) -> float | None:
        if len(scores) == 1 or not (known := [each for each in scores if each is not None]):
            return scores[0]
        return max(known) if self._reduce == "any" else statistics.fmean(known)

    def _error_in(self, row: Row) -> object:
        """Return a row's error. Nested results have their own, so that a later step's failure does not count."""
        if self._struct_name and (nested := row.get(self._struct_name)):
            return value_at(nested, ["error"])
        return value_at(row, self._row_error)

    def _reference_in(self, row: Row) -> object:
        """Return a row's reference, or None if it has none, which a CSV writes as an empty cell and pandas as NaN."""
        value = value_at(row, self._reference)
        is_missing = (self._is_csv and value == "") or (isinstance(value, float) and math.isnan(value))
        return None if is_missing else value

    def _kind_of_pair(self, answer: object, reference: object) -> str:
        """Say which of the two alone is a list or a mapping. The metric `number` refuses any."""
        if self._is_csv and generation_of(self._answer[0], "responses"):
            answer = metrics.parse_json(answer)
        for value, path in ((answer, self._answer), (reference, self._reference)):
            if self._metric_name == "number" and metrics.is_compound(value):
                raise self._not_scalar_error(path)
        if metrics.is_compound(answer) and not metrics.is_compound(metrics.parse_json(reference)):
            return "compound answer"
        if metrics.is_compound(reference) and not metrics.is_compound(metrics.parse_json(answer)):
            return "compound reference"
        return "alike"

    def _not_scalar_error(self, path: ColumnPath) -> Refused:
        name = ".".join(path)
        return Refused(
            f"'{name}' in {self.url} holds lists or mappings, and the metric {self._metric_name} needs one value here. "
            f"Name one, as in {name}.0 or {name}.KEY, give --reduce for a list of answers, "
            "or give a metric of your own."
        )

    def _score(self, answer: object, reference: object, error: object) -> float | None:
        if self._metric is None:
            return None if error else metrics.as_number(answer)
        is_scored = error is None and answer is not None and reference is not None
        return metrics.as_score(self._metric(answer, reference)) if is_scored else 0

    def _with_extras(self, answer: object, row: Row) -> Any:
        """Return an answer with its tool calls and further answers.

        Ids and logprobs are left out: the former differ at every run, and the latter with the hardware.
        """
        lists = (value_at(row, path) for path in self._extras)
        extras = [each for found in lists if isinstance(found, list) for each in found]
        kept = ("name", "arguments", "text")
        rest = [
            {name: each[name] for name in kept if name in each} if isinstance(each, dict) else each for each in extras
        ]
        return [answer, *rest] if rest else answer


def _open_run(url: str) -> OutputReader | None:
    """Return a reader of the run that wrote this output, or None for any other file or folder."""
    try:
        folder = OutputFolder(url)
    except Refused:  # a name that no run writes, such as that of a TSV
        return None
    return OutputReader.open(folder)


class BatchResponse(NamedTuple):
    """The answer in one line of an OpenAI batch's output."""

    text: object = None  # of the first answer
    full_answer: object = None  # all texts and calls, or vectors, without the ids that differ at every run
    is_cut_off: bool = False
    error: str | None = None


def parse_batch_response(response: object) -> BatchResponse:
    """Return the answer in a batch line's `response`, for chat, completions, embeddings or the Responses API."""
    if not (isinstance(response, dict) and isinstance(body := response.get("body"), dict)):
        return BatchResponse()
    if response.get("status_code") not in (None, 200):
        return BatchResponse(error=f"HTTP {response['status_code']}: {body.get('error')}")
    if body.get("data"):
        vectors = [each.get("embedding") for each in body["data"]]
        return BatchResponse(vectors[0], vectors)
    if body.get("output"):
        return _parse_responses_api_body(body)
    choices = body.get("choices") or [{}]
    messages = [choice.get("message") or {"content": choice.get("text")} for choice in choices]
    texts = [message.get("content") for message in messages]
    calls = [
        _tool_call(call.get("function") or call) for message in messages for call in message.get("tool_calls") or ()
    ]
    return _batch_response(texts, calls, choices[0].get("finish_reason") == "length", messages[0].get("refusal"))


def _parse_responses_api_body(body: Row) -> BatchResponse:
    messages = [item for item in body["output"] if item.get("type") == "message"]
    parts = [part for message in messages for part in message.get("content") or ()]
    text = "".join(part.get("text") or "" for part in parts) if parts else None
    calls = [_tool_call(item) for item in body["output"] if item.get("type") == "function_call"]
    refusal = next((part["refusal"] for part in parts if part.get("refusal")), None)
    return _batch_response([text], calls, body.get("status") == "incomplete", refusal)


def _tool_call(function: Row) -> Row:
    return {name: function.get(name) for name in ("name", "arguments")}


def _batch_response(texts: list[object], calls: list[Row], is_cut_off: bool, refusal: str | None) -> BatchResponse:
    full_answer = [*texts, *calls] if calls or len(texts) > 1 else texts[0]
    return BatchResponse(texts[0], full_answer, is_cut_off, refusal and f"The model refused: {refusal}")
