"""Reads the rows of a run's input that are still to do, in Ray Data tasks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from raybatch import storage
from raybatch.cache.keys import KeyMaker
from raybatch.cache.lookup import KEY_PREFIX_BYTES, Lookup
from raybatch.datatypes import Fields, Item
from raybatch.errors import JobFailed, describe
from raybatch.inputs import source as inputs
from raybatch.inputs.documents import with_texts
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import Split
from raybatch.inputs.passthrough import Projection
from raybatch.job.fields import WINDOW_ROWS
from raybatch.output import journal
from raybatch.output.journal import JournalFile
from raybatch.output.positions import Bitmap, BitmapSection, Positions
from raybatch.pipeline import prompt_advice
from raybatch.pipeline.batch import RowStream, unpack
from raybatch.pipeline.ordering import BatchBuilder, window_bytes
from raybatch.pipeline.resolved_job import ResolvedJob
from raybatch.pipeline.stages import Pipeline
from raybatch.runtime import cluster, worker_messages
from raybatch.runtime.credentials import Credentials

# The columns of a batch's block that the driver reads. See batch_stream.Batch.
RANK = "rank"
POSITIONS = "positions"
_SMALL_BYTES = 1 << 20
_MAX_WINDOWS_PER_TASK = 5


@dataclass
class ReadTask:
    """The splits that one Ray Data task reads, each with its file and with the rows of it that are done."""

    splits: list[tuple[InputFile, Split, BitmapSection]]
    rows_left: int  # in this task and all later ones
    # With a cache: the position and the sample index of each row that repeats an earlier sampled request.
    sample_numbers: tuple[Positions, Positions] | None = None
    key_prefixes: bytes = b""  # with a cache: how the key of each row in the span began when it was looked up
    journal_files: Sequence[JournalFile] = ()  # with a program: those that may hold answers of these rows

    @property
    def span(self) -> tuple[int, int]:
        (_, first, _), (_, last, _) = self.splits[0], self.splits[-1]
        return first.position, last.position + last.rows


def read_tasks(
    source: inputs.Source,
    done: Bitmap,
    window_rows: int,
    readers: int,
    lookup: Lookup | None = None,
    journal_files: Sequence[JournalFile] = (),
) -> list[ReadTask]:
    """Divide the rows that are not done into tasks. Small files share one, and a split that is done is not opened."""
    sections = ((split, done.section(split.position, split.rows)) for split in source.splits)
    pending = [(split, section) for split, section in sections if section.missing]
    rows_left = sum(section.missing for _, section in pending)
    tasks: list[ReadTask] = []
    # Ray takes a tenth of a second to follow one task with the next, so in a large job each reads several windows.
    windows = min(_MAX_WINDOWS_PER_TASK, 1 + rows_left // (8 * readers * max(WINDOW_ROWS, window_rows)))
    rows = size = 0
    for split, section in pending:
        if not tasks or rows >= windows * max(WINDOW_ROWS, window_rows) or size >= window_bytes(window_rows):
            tasks.append(ReadTask([], rows_left))
            rows = size = 0
        tasks[-1].splits.append((source.files[split.file], split, section))
        rows += section.missing
        size += split.size
        rows_left -= section.missing
    for task in tasks:
        task.journal_files = journal.overlapping(journal_files, *task.span)
    if lookup:
        positions, numbers = lookup.sample_numbers["position"], lookup.sample_numbers["number"]
        for task in tasks:
            start, stop = positions.searchsorted(task.span)
            task.sample_numbers = positions[start:stop], numbers[start:stop]
            task.key_prefixes = lookup.key_prefixes[slice(*task.span)].tobytes()
    return tasks


class FilePipeline(Pipeline):
    """Reads files. Each of its input blocks holds one ReadTask. Only JSONL output needs `keeps_lines`."""

    def __init__(
        self,
        resolved: ResolvedJob,
        builder: BatchBuilder,
        options: Fields,
        channel: str,
        keeps_lines: bool,
        keys: KeyMaker | None = None,
        projection: Projection | None = None,
    ) -> None:
        super().__init__(resolved, builder, options, options, keys)
        self._credentials = Credentials()
        self._channel = channel
        self._keeps_lines = keeps_lines
        self._prepares_requests = resolved.prepares_requests
        self._runs_a_program = resolved.runs_a_program
        self._projection = None if builder.sorts_everything else projection  # a sort pickles each row by itself

    def read(self, block: pa.Table) -> RowStream:
        """Return a task's rows. Where batches end follows from the task alone, as Ray needs when it runs it again."""
        cluster.set_up_worker(self._credentials)
        worker_messages.forward_notices(self._channel)
        task: ReadTask = unpack(block)
        # Windows of equal size, because a short last one would find little to group.
        rows = sum(section.missing for _, _, section in task.splits)
        windows = max(1, rows // self._builder.window_rows)
        window_rows = max(self._builder.window_rows, math.ceil(rows / windows))
        items = items_of(task, self._keeps_lines, self._projection)
        kept = self._projection.kept if self._projection else None
        return RowStream(items, task.rows_left, window_rows, kept=kept, keeps_values=self._runs_a_program)

    def prepare(self, stream: RowStream) -> RowStream:
        """Give each row its request. From the job's first window, also advise on the order within its prompts."""
        stream = super().prepare(stream)
        if self._prepares_requests and stream.rows_left == self._builder.rows and prompt_advice.is_possible(self.task):
            rest = iter(stream.items)
            window = prompt_advice.first_window(rest, stream.window_rows)
            if found := prompt_advice.on_the_order(self.task, window):
                worker_messages.send(self._channel, worker_messages.ADVICE, found)
            stream.items = itertools.chain(iter(window), rest)
        return stream

    def _block_of(self, stream: RowStream, number: int, items: list[Item]) -> pa.Table:
        return with_header(stream.batch_of(items), number - stream.rows_left, [item.position for item in items])


def with_header(block: pa.Table, rank: int, positions: list[int]) -> pa.Table:
    """Add the columns that the driver reads to a block of one row."""
    return block.append_column(RANK, [[rank]]).append_column(POSITIONS, pa.array([positions], pa.list_(pa.int64())))


def _not_among(done: BitmapSection, items: Iterator[Item]) -> Iterator[Item]:
    """Yield the rows that are not done, and read no further than the last of them."""
    return itertools.islice((item for item in items if item.position not in done), done.missing)


def items_of(task: ReadTask, keeps_lines: bool = False, projection: Projection | None = None) -> Iterator[Item]:
    """Yield the rows of a task that are not done."""
    numbers = dict(zip(*(each.tolist() for each in task.sample_numbers), strict=True)) if task.sample_numbers else {}
    key_prefixes = task.key_prefixes
    first, _ = task.span
    small = {file.url: file for file, _, _ in task.splits if file.size < _SMALL_BYTES and "://" in file.url}
    files = with_texts([file for file, _, _ in task.splits])
    # A window of small files on S3 would take minutes one by one.
    with storage.job_retries(), ThreadPoolExecutor(16) as pool, closing(files):
        early = {url: pool.submit(file.fetched) for url, file in small.items() if not file.kind.is_known_by_its_hash}
        answers = journal.EntriesByRow(task.journal_files, *task.span) if task.journal_files else None
        for file, (_, split, done) in zip(files, task.splits, strict=True):
            try:
                items = inputs.read(early[file.url].result() if file.url in early else file, split, projection)
                for item in items if done.missing == split.rows else _not_among(done, items):
                    if not keeps_lines:
                        item.line = None
                    if answers and (own := answers.of(item.position)):
                        item.journal = own
                        item.size += sum(map(len, own.values()))
                    if key_prefixes:
                        start = (item.position - first) * KEY_PREFIX_BYTES
                        item.key = key_prefixes[start : start + KEY_PREFIX_BYTES]
                        item.number = numbers.get(item.position, 0)
                    yield item
            except Exception as error:
                pool.shutdown(cancel_futures=True)
                is_told = isinstance(error, JobFailed)
                raise JobFailed(str(error) if is_told else f"Cannot read {file.url}: {describe(error)}") from None
