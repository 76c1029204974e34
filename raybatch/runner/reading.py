"""The tasks that read the rows that are still to do, prepare them, and pack them for the replicas."""

import dataclasses
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raybatch import storage
from raybatch.errors import JobFailed, describe
from raybatch.inputs import source as inputs
from raybatch.inputs.files import InputFile
from raybatch.inputs.pieces import Piece
from raybatch.job import WINDOW_ROWS
from raybatch.output.positions import Bitmap, Section
from raybatch.pipeline.guard import Guard, in_lots
from raybatch.pipeline.ordering import MAX_PACKET_ROWS, Arranger, prompt_text, window_bytes
from raybatch.pipeline.prepare import Preparer
from raybatch.pipeline.replica import collect_garbage_less_often, pack, unpack
from raybatch.pipeline.sorting import sortable, sorted_items
from raybatch.records import Item, flatten
from raybatch.runner.inbox import forward_notices
from raybatch.runtime.credentials import Credentials

_SMALL_BYTES = 1 << 20
_SORTED_BYTES = 16 << 20
_MAX_WINDOWS_PER_TASK = 5


@dataclass
class ReadTask:
    pieces: list[tuple[InputFile, Piece, Section]]
    rows_left: int  # in this task and all later ones


def read_tasks(source: inputs.Source, done: Bitmap, window_rows: int, readers: int) -> list[ReadTask]:
    """Small files share a task, and a piece with nothing to do is never opened."""
    sections = ((piece, done.section(piece.position, piece.rows)) for piece in source.pieces)
    pending = [(piece, section) for piece, section in sections if section.missing]
    rows_left = sum(section.missing for _, section in pending)
    tasks: list[ReadTask] = []
    # Ray takes a tenth of a second to follow one task with the next, so in a large job each reads several windows.
    windows = min(_MAX_WINDOWS_PER_TASK, 1 + rows_left // (8 * readers * max(WINDOW_ROWS, window_rows)))
    rows = size = 0
    for piece, section in pending:
        if not tasks or rows >= windows * max(WINDOW_ROWS, window_rows) or size >= window_bytes(window_rows):
            tasks.append(ReadTask([], rows_left))
            rows = size = 0
        tasks[-1].pieces.append((source.files[piece.file], piece, section))
        rows, size, rows_left = rows + piece.rows, size + piece.size, rows_left - section.missing
    return tasks


@dataclass(frozen=True)
class Reader:
    preparer: Preparer
    credentials: Credentials
    arranger: Arranger
    keeps_lines: bool  # which only JSONL output needs
    guard: Guard
    inbox: Any

    def read(self, tasks: pa.Table) -> Iterator[pa.Table]:
        """Where packets end follows from the task alone, as Ray needs when it runs a task again."""
        for task in unpack(tasks):
            # Windows of equal size, because a short last one would find little to group.
            rows = sum(section.missing for _, _, section in task.pieces)
            window_rows = max(self.arranger.window_rows, math.ceil(rows / max(1, rows // self.arranger.window_rows)))
            arranger = dataclasses.replace(self.arranger, window_rows=window_rows)
            sized = ((item, item.size) for item in self._prepared(task))
            yield from (pack(flatten(each)) for each in arranger.packets(sized, task.rows_left))

    def read_to_sort(self, tasks: pa.Table) -> Iterator[pa.Table]:
        for task in unpack(tasks):
            for some in in_lots(map(_with_its_prompt, self._prepared(task)), MAX_PACKET_ROWS, _SORTED_BYTES):
                yield pa.table(sortable(some))

    def pack_sorted(self, rows: int, block: pa.Table) -> Iterator[pa.Table]:
        rows_left = max(block.num_rows, rows // 2)  # on average, since a block does not know its place
        yield from (pack(flatten(each)) for each in self.arranger.packets(sorted_items(block), rows_left))

    def _prepared(self, task: ReadTask) -> Iterator[Item]:
        self.credentials.apply()
        forward_notices(self.inbox)
        collect_garbage_less_often()
        with storage.outlasting_outages():
            yield from self.guard.map(self.preparer, self._items(task))

    def _items(self, task: ReadTask) -> Iterator[Item]:
        small = {file.url: file for file, _, _ in task.pieces if file.size < _SMALL_BYTES and "://" in file.url}
        with ThreadPoolExecutor(16) as pool:  # a window of small files on S3 would take minutes one by one
            early = {url: pool.submit(file.fetched) for url, file in small.items() if file.format != "image"}
            for file, piece, done in task.pieces:
                is_all_to_do = done.missing == piece.rows
                try:
                    for item in inputs.read(early[file.url].result() if file.url in early else file, piece):
                        if is_all_to_do or item.position not in done:
                            if not self.keeps_lines:
                                item.line = None
                            yield item
                except Exception as error:
                    pool.shutdown(cancel_futures=True)
                    is_told = isinstance(error, JobFailed)
                    raise JobFailed(str(error) if is_told else f"Cannot read {file.url}: {describe(error)}") from None


def _with_its_prompt(item: Item) -> Item:
    item.size = max(item.size, len(prompt_text(item.request)))
    return item
