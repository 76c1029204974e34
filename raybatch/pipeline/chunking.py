"""Splits a row's text into chunks whose requests fit the model. This is a job's `chunk`."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import pyarrow as pa

from raybatch.column_types import as_text, is_unicode, storable
from raybatch.datatypes import Item, Row
from raybatch.engines.token_counting import TokenCounter, estimate_tokens
from raybatch.errors import Refused, RowError
from raybatch.inputs.arrow_rows import RowConverter, without_dictionaries
from raybatch.job.fields import HOOK_FIELDS, ITEM, ITEM_INDEX, ITEM_START, Job
from raybatch.models import ResolvedModel
from raybatch.pipeline.explode import ValuePath, chunked_columns, with_elements
from raybatch.pipeline.resolved_job import ResolvedJob
from raybatch.pipeline.row_processing import prepare_row
from raybatch.request.splitting import Span, require_a_splitter, split
from raybatch.request.template import WHOLE_ROW
from raybatch.tasks import Task

DEFAULT_TOKENS = 2000  # where the room in a request cannot be known
MIN_ROOM = 32  # tokens. A prompt that leaves fewer is too long to be sent with each of its many chunks
_BOUNDARY_TOKENS = 2  # that a chunk may gain where it meets the text around it
_MAX_GROWTH = 8  # of a chunk's tokens within a prompt, which may print it twice or escape it
_MAX_CHARACTERS_PER_TOKEN = 128  # a tokenizer may make one token, or none, of any number of characters
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


class ChunkedText(ValuePath):
    """The path to the text in each row that `chunk` names, checked against `columns` when it is made."""

    def __init__(self, text: str, columns: pa.Schema) -> None:
        super().__init__(text, columns, "chunk")
        kind = _TEXT_TYPES[0] if self.field is None else without_dictionaries(storable(self.field.type))
        if kind not in _TEXT_TYPES:
            raise Refused(f"chunk needs a text, and {self.text} is a {kind!s:.80}.")

    def text_in(self, row: Row, may_be_blank: bool) -> str:
        """Return the text in one row, which is empty if it is blank and may be so. Raises RowError for a bad one."""
        found = as_text(self.value_in(row))
        if found is None or (isinstance(found, str) and (not found or found.isspace())):
            if may_be_blank:
                return ""
            raise RowError(f"There is nothing to chunk: this row's {self.text} is blank.")
        if not (isinstance(found, str) and is_unicode(found)):
            raise RowError(f"chunk needs a text, and this row's {self.text} is none.")
        return found


@dataclass(frozen=True)
class Chunker:
    """Decides where one job's or step's chunks begin and end."""

    tokens: int | None  # the job's chunk_tokens
    overlap: int
    counter: TokenCounter | None  # None without a local model
    task: Task | None  # None where the user's code or an image has a part in the request's length
    answer_tokens: int
    truncates: bool  # then the engine makes room for a chunk
    has_conditions: bool  # then a row that is blank or too long may never be asked, and must not fail before that

    @classmethod
    def of(cls, job: Job, resolved: ResolvedJob, model: ResolvedModel, chat_template: str | None = None) -> Self:
        """Check a job that has `chunk`, and return its chunker."""
        require_a_splitter()
        task = resolved.task
        if job.chunk_overlap >= (job.chunk_tokens or DEFAULT_TOKENS):
            raise Refused(f"chunk_overlap must be below chunk_tokens, and is {job.chunk_overlap:,}.")
        has_own_code = bool(resolved.preprocess or resolved.program or resolved.predictor)
        printed = {name.casefold() for template in task.templates() for name in template.variables}
        if not has_own_code and printed.isdisjoint((ITEM, WHOLE_ROW)):
            raise Refused(f"The prompt does not use the chunk. Write {{{{ {ITEM} }}}} where it belongs.")
        counter = None
        if resolved.needs_a_model and not (job.endpoint or resolved.predictor):
            counter = TokenCounter.of(job, model, task.pooling_of(model, job.pooling), chat_template)
        return cls(
            tokens=job.chunk_tokens,
            overlap=job.chunk_overlap,
            counter=counter,
            task=None if has_own_code or job.image_column else task,
            answer_tokens=task.sampling.get("max_tokens", 0),
            truncates=job.truncate,
            has_conditions=bool(job.where or job.when),
        )

    def spans_in(self, text: str, row: Row) -> list[Span]:
        """Return the spans of the chunks of a text, which is in this row. Raises RowError if none would fit."""
        if not self.counter:
            return self._split(text, self.tokens or DEFAULT_TOKENS)
        context = self.counter.prompts.context
        limit = context - self.answer_tokens
        measure = partial(self._request_tokens, text, row)
        if other_tokens := measure(None):
            if spans := self._fitted(text, limit - other_tokens, lambda span: measure(span) - other_tokens):
                return spans
            if not (self.truncates or self.has_conditions):
                answer = f" and max_tokens {self.answer_tokens:,}" if self.answer_tokens else ""
                raise RowError(
                    f"There is no room for a chunk: the model reads {context:,} tokens, "
                    f"of which the rest of the prompt takes {other_tokens:,}{answer}."
                )
        return self._split(text, self.tokens or min(DEFAULT_TOKENS, max(MIN_ROOM, limit // 2)))

    def _fitted(self, text: str, room: int, added_by: Callable[[Span], int]) -> list[Span] | None:
        """Return the spans of the largest chunks that add at most `room` tokens to a request, if there are any."""
        tokens = min(self.tokens or room, room - _BOUNDARY_TOKENS)
        while tokens >= min(self.tokens or MIN_ROOM, MIN_ROOM):
            spans = self._split(text, tokens)
            if tokens * _MAX_GROWTH <= room or (most := max(map(added_by, spans))) <= room:
                return spans
            tokens = min(tokens - 1, tokens * (room - _BOUNDARY_TOKENS) // most)
        return None

    def _request_tokens(self, text: str, row: Row, span: Span | None) -> int:
        """Return the tokens of a chunk's request, or of one with next to no chunk. 0 if there is no such request."""
        start, end = span or (len(text), len(text))
        values = {ITEM_INDEX: start, ITEM_START: start} | row | {ITEM: text[start:end] or "."}
        if self.task and self.counter and (request := prepare_row(self.task, None, Item(0, values)).request):
            with suppress(RowError):  # which is left to the engine
                return self.counter.in_request(request)
        return 0

    def _split(self, text: str, tokens: int) -> list[Span]:
        """Split a text. White space that would be a chunk of its own joins a neighbour, or else is left out."""
        count = self.counter.in_text if self.counter else estimate_tokens

        def tokens_in(chunk: str) -> int:
            return max(count(chunk), len(chunk) // _MAX_CHARACTERS_PER_TOKEN)

        spans: list[Span] = []
        for start, end in split(text, tokens_in, tokens, min(self.overlap, tokens // 2)):
            first, covered = spans[-1] if spans else (0, 0)
            if not text[start:end].isspace():
                takes_the_gap = covered < start and tokens_in(text[covered:end]) <= tokens
                spans.append((covered if takes_the_gap else start, end))
            elif spans and covered >= start and tokens_in(text[first:end]) <= tokens:
                spans[-1] = first, end
        return spans

    def chunk_block(self, block: pa.Table, job: Job) -> Iterator[pa.Table]:
        """Yield a dataset's block with one row for each chunk, as `filter_block` takes it."""
        if not block.column_names:  # Ray Data's empty block has no columns at all
            return
        chunked = ChunkedText(str(job.chunk), block.schema)
        chunks: list[list[Row]] = []
        errors: list[str | None] = []
        for item in RowConverter(block.schema).items(block):
            try:
                text = chunked.text_in(item.row, self.has_conditions)
                spans = self.spans_in(text, item.row) if text else []
                errors.append(None)
            except RowError as error:
                spans = []
                errors.append(str(error))
            chunks.append([{ITEM: text[start:end], ITEM_START: start} for start, end in spans])
        lists = pa.array(chunks, pa.large_list(pa.struct({ITEM: pa.string(), ITEM_START: pa.int64()})))
        for name in chunked_columns([job], block.column_names):
            if not _may_read(job, name):  # each chunk would get a copy
                block = block.set_column(block.schema.get_field_index(name), name, pa.nulls(len(block), pa.string()))
        yield from with_elements(block, lists, errors, "chunk")


def _may_read(job: Job, column: str) -> bool:
    """True if the job has code of its own, or a field that names this column or the whole row."""
    fields = f"{job.prompt} {job.system} {job.query} {job.where} {job.when} {job.columns}"
    has_own_code = job.hooks or job.predictor or any(getattr(job, name) for name in HOOK_FIELDS)
    return bool(has_own_code or re.search(rf"(?<!\w)({re.escape(column)}|{WHOLE_ROW})(?!\w)", fields, re.IGNORECASE))
