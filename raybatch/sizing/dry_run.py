"""Renders a job's prompts and counts their tokens, without an engine.

A large input is sampled. In a job of steps, the answers of earlier steps are made up.
"""

import dataclasses
import itertools
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.column_types import is_json
from raybatch.datatypes import Answer, Item, Request, Row
from raybatch.engines.tokenization import PromptTokenizer
from raybatch.errors import RowError
from raybatch.inputs import selection
from raybatch.inputs import source as inputs
from raybatch.inputs.documents import with_texts
from raybatch.job.fields import Job
from raybatch.pipeline import prompt_advice
from raybatch.pipeline.ordering import identity
from raybatch.pipeline.programs.calls import OpenRow
from raybatch.pipeline.resolved_job import ResolvedJob
from raybatch.pipeline.row_processing import prepare_row
from raybatch.steps.definition import in_step
from raybatch.steps.plan import steps_on, whole_job
from raybatch.steps.step import Step
from raybatch.steps.unasked import input_table, walked
from raybatch.steps.walk import ANSWERED, Branch, Outcome, StepWalker
from raybatch.tasks.step_context import conversation_of

SAMPLE_ROWS = 20_000
SAMPLE_DOCUMENTS = 200
_SAMPLE_SPLITS = 40
_CHARACTERS_PER_TOKEN = 4  # of English, for when there is no tokenizer


@dataclass
class TokenCount:
    """The tokens and errors of the rows that were sampled."""

    rows: int = 0
    prompt_tokens: int = 0
    longest_prompt: int = 0
    max_completion_tokens: int = 0
    merged_tokens: int = 0  # of both kinds, in rows that will get the answer of an identical request
    too_long: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)


def _few_documents(source: inputs.Source) -> inputs.Source:
    """Return the source or, if its rows take a parser, a sample that is quick to read."""
    return selection.select(source, None, SAMPLE_DOCUMENTS) if source.has_documents else source


def count_tokens(source: inputs.Source, resolved: ResolvedJob, prompts: PromptTokenizer | None) -> TokenCount:
    """Count the tokens in a sample of the rows. Identical requests within a window count as merged."""
    source = _few_documents(source)
    splits = source.splits
    fraction = min(1, SAMPLE_ROWS / source.rows)
    if fraction < 1:
        splits = splits[:: max(1, min(int(1 / fraction), len(splits) // _SAMPLE_SPLITS))]
        fraction = min(1, SAMPLE_ROWS / sum(split.rows for split in splits))
    found = TokenCount()
    asked = set[tuple[int, int]]()
    for split, file in zip(splits, with_texts([source.files[split.file] for split in splits]), strict=True):
        for item in itertools.islice(inputs.read(file, split), math.ceil(split.rows * fraction)):
            found.rows += 1
            try:
                if not (request := prepare_row(resolved.task, resolved.preprocess, item).request):
                    raise RowError(item.error)
                before = found.prompt_tokens + found.max_completion_tokens
                _count_request(found, request, prompts)
                if resolved.asks_once and (same := identity(request)):
                    if (key := (item.position // resolved.job.order_window, hash(same))) in asked:
                        found.merged_tokens += found.prompt_tokens + found.max_completion_tokens - before
                    asked.add(key)
            except RowError as error:
                found.errors[str(error)] += 1
    return found


def prefix_advice(source: inputs.Source, resolved: ResolvedJob) -> str | None:
    """Return advice on sharing the prompts' prefixes, if there is any. As in a run, it is from the first window."""
    if not prompt_advice.is_possible(resolved.task):
        return None
    prepared = (
        prepare_row(resolved.task, resolved.preprocess, item) for item in inputs.rows_of(_few_documents(source))
    )
    return prompt_advice.on_the_order(resolved.task, prompt_advice.first_window(prepared, resolved.job.order_window))


def _count_request(found: TokenCount, request: Request, prompts: PromptTokenizer | None) -> None:
    """Add one request to the count."""
    limit = request.sampling.get("max_tokens", 0)
    if request.inputs:
        values = ([each] if isinstance(each, str) else [each.get("query"), each.get("text")] for each in request.inputs)
        texts = itertools.chain.from_iterable(values)
        request = Request(prompt="\n".join(each for each in texts if isinstance(each, str)), sampling=request.sampling)
    if prompts:
        if "max_tokens" in request.sampling:
            request, _ = prompts.apply_prompt_settings(request)
        text, marked_up = prompts.render(request)
        length = len(prompts.tokenize(request, text, marked_up))
        limit = max(0, min(limit, prompts.context - length))
    else:
        text = request.prompt or "\n".join(f"{each['role']}: {each.get('content')}" for each in request.messages or ())
        length = -(-len(text) // _CHARACTERS_PER_TOKEN)
    if len(found.examples) < 3:
        found.examples.append(text if len(text) <= 1000 else f"{text[:600]} [...] {text[-300:]}")
    found.longest_prompt = max(found.longest_prompt, length)
    if prompts and request.sampling.get("truncate"):
        found.prompt_tokens += min(length, prompts.context)
    elif prompts and length >= prompts.context + ("max_tokens" not in request.sampling):  # an answer needs room
        found.too_long += 1
    else:
        found.prompt_tokens += length
        found.max_completion_tokens += limit * request.sampling.get("n", 1)


MADE_UP_LIST_LENGTH = 3  # of a list that a step is yet to write
_WORDS_IN_A_FIELD = 12
_SAMPLE_BYTES = 64 << 20


@dataclass
class StepDryRun:
    """The rows that one step would be asked in a dry run."""

    step: Step
    input_rows: int
    source: inputs.Source | None  # of the sample's rows that it asks
    times: float  # for how many rows each of those stands
    is_made_up: bool  # whether its requests depend on earlier answers


def dry_run_steps(job: Job, answer_tokens: dict[str, int]) -> Iterator[StepDryRun]:
    """Yield a dry run of each step, on a sample of the input and with made-up answers for the earlier steps.

    Each source lasts until the next is asked for. A step that is not in `answer_tokens` is taken to write as much as it
    may.
    """
    whole, files = whole_job(job)
    source = whole.scan(files)
    steps = steps_on(whole, source)
    sample = selection.select(_few_documents(source), None, SAMPLE_ROWS)
    walker = _MadeUpAnswers([_with_known_conditions(step) for step in steps], answer_tokens)
    rows_walked = 0
    for rows in walked(walker, steps, inputs.rows_of(sample)):
        rows_walked += len(rows)
        if walker.is_full:
            break
    for step, kept, asked in zip(steps, walker.kept, walker.asked, strict=True):
        with in_step(step.name), tempfile.TemporaryDirectory(prefix="raybatch-") as folder:
            found = None
            if kept:
                pq.write_table(input_table(step, source, kept), path := f"{folder}/rows.parquet")
                found = inputs.scan(inputs.files_of(path), ())
            own = step.job
            reads = " ".join(filter(None, (own.prompt, own.query, own.fan_out_path, own.follows, own.when, own.where)))
            is_made_up = _names_results(step, reads) or (bool(step.index) and bool(step.resolved.preprocess))
            times = source.rows / rows_walked * asked / max(1, len(kept))
            yield StepDryRun(step, source.rows, found, times, is_made_up)


def _names_results(step: Step, text: str) -> bool:
    """Return whether a text mentions a column that the earlier steps add."""
    names = step.added if step.index else ()
    return not {name.casefold() for name in names}.isdisjoint(re.findall(r"\w+", text.casefold()))


def _with_known_conditions(step: Step) -> Step:
    """Return a step without the conditions that depend on an answer. Those are taken to hold."""
    unknown = (name for name in ("where", "when") if _names_results(step, getattr(step.job, name) or ""))
    return dataclasses.replace(step, job=step.job.model_copy(update=dict.fromkeys(unknown)))


class _MadeUpAnswers(StepWalker):
    """Answers each step with a placeholder of its type, and keeps the first rows that each is asked."""

    elements_at_once = 256

    def __init__(self, steps: list[Step], answer_tokens: dict[str, int]) -> None:
        super().__init__(steps, first_own=0, retries_failed=False)
        self._results = [_made_up_results(step, answer_tokens.get(step.name)) for step in steps]
        self._kept_bytes = [0] * len(steps)
        self.kept: list[list[Row]] = [[] for _ in steps]
        self.asked = [0] * len(steps)

    @property
    def is_full(self) -> bool:
        """True once every step has been asked more rows than are kept."""
        return all(asked > len(kept) for asked, kept in zip(self.asked, self.kept, strict=True))

    async def _ask(self, step: Step, row: OpenRow, branch: Branch) -> Outcome:
        index = step.index
        values = branch.values | branch.hidden_columns(step, row.item)
        self.asked[index] += 1
        if len(self.kept[index]) < SAMPLE_ROWS and self._kept_bytes[index] < _SAMPLE_BYTES:
            self.kept[index].append(values)
            self._kept_bytes[index] += row.item.size
        output = self._results[index]
        conversation = None
        if step.is_followed:
            item = prepare_row(step.resolved.task, step.resolved.preprocess, Item(row.item.position, dict(values)))
            conversation = conversation_of(item.request, Answer(output["response"], "stop")) if item.request else None
        return Outcome(ANSWERED, [Item(row.item.position, {}, output=output)], conversation)


def _made_up_results(step: Step, answer_tokens: int | None) -> Row:
    """Return a placeholder result of the step's type."""
    length = min(answer_tokens or step.resolved.task.sampling.get("max_tokens", 1), 32_000)
    text = step.job.choices[0] if step.job.choices else _words(length)
    field = step.expected_field()
    fields = {} if is_json(field) else {each.name: _made_up(each) for each in field.type}
    return fields | {"response": text, "error": None}


def _words(count: int) -> str:
    return " ".join(["answer"] * count)


def _made_up(field: pa.Field) -> object:
    kind = field.type
    if pa.types.is_struct(kind):
        return {each.name: _made_up(each) for each in kind}
    if pa.types.is_list(kind):
        return [_made_up(kind.value_field)] * MADE_UP_LIST_LENGTH
    if pa.types.is_string(kind):
        return None if is_json(field) else _words(_WORDS_IN_A_FIELD)
    return True if pa.types.is_boolean(kind) else 1
