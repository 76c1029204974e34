"""A dry run of a job's steps on a sample of its input, with made-up answers for the earlier steps."""

import dataclasses
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.column_types import is_json, table
from raybatch.inputs import selection
from raybatch.inputs import source as inputs
from raybatch.job.fields import Job
from raybatch.pipeline.rows import prepare_row
from raybatch.records import Answer, Item
from raybatch.sizing.tokens import SAMPLE_ROWS
from raybatch.steps import tables
from raybatch.steps.columns import View
from raybatch.steps.definition import in_step
from raybatch.steps.plan import steps_on, whole_job
from raybatch.steps.step import Step
from raybatch.tasks.turns import CONVERSATION, conversation_of

ELEMENTS = 3  # of a list that a step is yet to write
_WORDS_IN_A_FIELD = 12
_SAMPLE_BYTES = 64 << 20


@dataclass
class Rehearsed:
    """The rows that one step would be asked in a dry run."""

    step: Step
    input_rows: int
    source: inputs.Source | None  # of the sample's rows that it asks
    times: float  # for how many rows each of those stands
    is_made_up: bool  # whether its requests depend on earlier answers


def rehearsed(job: Job, answer_tokens: dict[str, int]) -> Iterator[Rehearsed]:
    """Yield a dry run of each step, on a sample of the input and with made-up answers for the earlier steps.

    Each source lasts until the next is asked for. A step that is not in `answer_tokens` is taken to write as much as it
    may.
    """
    whole, files = whole_job(job)
    source = whole.scan(files)
    steps = steps_on(whole, source, [])
    sample = selection.select(source, None, SAMPLE_ROWS)
    view = View(source.schema.names, [_with_known_conditions(step) for step in steps])
    rows = tables.of_the_input(sample, keeps_lines=False)
    times = source.rows / sample.rows
    for step in (dataclasses.replace(each, view=view) for each in steps):
        with in_step(step.name), tempfile.TemporaryDirectory(prefix="raybatch-") as folder:
            kept, share = _head(step.reached_by(rows))
            asked = step.input_of(kept)
            found = None
            times = times / share
            if len(asked):
                pq.write_table(asked, path := f"{folder}/rows.parquet")
                found = inputs.scan(inputs.files_of(path), ())
            own = steps[step.index].job
            reads = " ".join(filter(None, (own.prompt, own.query, own.for_each, own.follows, own.when, own.where)))
            is_made_up = _names_results(step, reads) or (bool(step.index) and bool(step.recipe.preprocess))
            yield Rehearsed(step, source.rows, found, times, is_made_up)
            results = found and _made_up_results(step, found, answer_tokens.get(step.name))
        rows = iter([step.with_results(kept, results) if results else step.without_results(kept)])


def _names_results(step: Step, text: str) -> bool:
    """Return whether a text mentions a column that the earlier steps add."""
    names = step.view.added(step.index, has_item=step.index > 0)
    return not {name.casefold() for name in names}.isdisjoint(re.findall(r"\w+", text.casefold()))


def _with_known_conditions(step: Step) -> Job:
    """Return a step's job without the conditions that depend on an answer. Those are taken to hold."""
    unknown = (name for name in ("where", "when") if _names_results(step, getattr(step.job, name) or ""))
    return step.job.model_copy(update=dict.fromkeys(unknown))


def _head(everything: tables.Tables) -> tuple[pa.Table, float]:
    """Return the first rows of some tables, and their share of all the rows."""
    kept = next(everything)
    total = 0
    for rows in everything:
        if len(kept) < SAMPLE_ROWS and kept.nbytes < _SAMPLE_BYTES:
            kept = pa.concat_tables([kept, rows])
        else:
            total += len(rows)
    head = kept[:SAMPLE_ROWS].combine_chunks()
    return head, len(head) / (total + len(kept)) if len(head) else 1


def _made_up_results(step: Step, source: inputs.Source, answer_tokens: int | None) -> pa.Table:
    """Return a placeholder result of the step's type for each row."""
    task = step.recipe.task
    kind = step.expected_type(source.schema)
    length = min(answer_tokens or task.sampling.get("max_tokens", 1), 32_000)
    text = step.job.choices[0] if step.job.choices else _words(length)
    row = {each.name: _made_up(each) for each in kind} | {"response": text, "error": None}
    one = table([row], pa.schema(sorted(kind, key=lambda each: each.name == "error")), {})
    results = pa.concat_tables([one] * source.rows).combine_chunks().select(kind.names)

    def conversation(item: Item) -> str | None:
        request = prepare_row(task, step.recipe.preprocess, item).request
        return conversation_of(request, Answer(text, "stop")) if request else None

    if not (task.turn and task.turn.is_followed):
        return results
    return results.add_column(0, CONVERSATION, pa.array(map(conversation, inputs.rows_of(source)), pa.string()))


def _words(count: int) -> str:
    return " ".join(["answer"] * count)


def _made_up(field: pa.Field) -> object:
    kind = field.type
    if pa.types.is_struct(kind):
        return {each.name: _made_up(each) for each in kind}
    if pa.types.is_list(kind):
        return [_made_up(kind.value_field)] * ELEMENTS
    if pa.types.is_string(kind):
        return None if is_json(field) else _words(_WORDS_IN_A_FIELD)
    return True if pa.types.is_boolean(kind) else 1
