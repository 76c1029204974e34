"""Scans an input once for its rows and types, and then reads it split by split."""

import dataclasses
import itertools
import logging
import posixpath
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from raybatch.column_types import field_of, merge_fields, storable
from raybatch.datatypes import Item, Row, chunked, estimate_bytes
from raybatch.errors import NoRows, Refused, refusing
from raybatch.inputs import format_advice
from raybatch.inputs.documents import with_texts
from raybatch.inputs.file_discovery import find_files
from raybatch.inputs.files import InputChanged, InputFile
from raybatch.inputs.formats import MAX_COLUMNS, SCAN_BYTES, FileStats, Split, too_many_columns
from raybatch.inputs.listing import ReadOptions
from raybatch.inputs.passthrough import Projection

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
Scan = Callable[[], FileStats]
# Maps picklable calls to their results, in order, on threads or in other processes.
ScanRunner = Callable[[list[Callable[[], Any]]], list[Any]]
_QUICK_TO_HASH = 8 << 20
_MAX_WARNINGS = 5
_MANY_CALLS = 500
_QUICK_CALL_SECONDS = 0.0003


@dataclass
class Source:
    """A scanned input: its files, their splits in the order of the rows, and one schema for all of them."""

    files: list[InputFile]
    splits: list[Split]
    schema: pa.Schema
    digest: str | None = None  # of its rows, where the files were read only in part

    @property
    def rows(self) -> int:
        return self.splits[-1].position + self.splits[-1].rows

    @property
    def is_local(self) -> bool:
        """Whether the files are local, and so perhaps on the driver's disk alone."""
        return "://" not in self.files[0].url

    @property
    def has_documents(self) -> bool:
        """Whether some of its rows take a parser."""
        return any(file.kind.is_parsed for file in self.files)

    @property
    def unmarked_texts(self) -> set[str]:
        """The binary columns that hold text."""
        return {name for file in self.files for name in file.dialect.get("texts", ())}


def in_threads(work: Iterable[Callable[[], _Result]], threads: int = 16) -> list[_Result]:
    """Run the calls on a pool of threads, and return their results in order.

    Many calls run in this thread for as long as they are quick, as on small local files, where threads take four times
    as long.
    """
    calls = list(work)
    results: list[_Result] = []
    begun = time.monotonic()
    while len(calls) > _MANY_CALLS and len(results) < len(calls):
        if time.monotonic() - begun > _QUICK_CALL_SECONDS * (len(results) + _MANY_CALLS):
            break
        results.append(calls[len(results)]())
    with ThreadPoolExecutor(threads) as pool:
        return results + list(pool.map(lambda call: call(), calls[len(results) :]))


def files_of(source: str, for_its_head: bool = False, options: ReadOptions | None = None) -> list[InputFile]:
    """Return an input's files, checked by their first bytes.

    With `for_its_head` only the first is checked, and `scan_head` checks further files as it needs them.
    """
    files = find_files(source, options or ReadOptions())
    _inspect(files[:1] if for_its_head else files)
    return files


def _inspect(files: list[InputFile]) -> None:
    in_threads(partial(refusing_to_read(file)(file.kind.inspect), file) for file in files if file.kind.inspect)


def located_rows(file: InputFile, max_lines: int | None = None) -> Iterator[tuple[str, Row]]:
    """Yield a JSON file's readable rows, each with its location for a message, such as its line."""
    with refusing_to_read(file):
        yield from file.kind.located_rows(file, max_lines)


def scan(files: list[InputFile], wanted: Collection[str], run: ScanRunner = in_threads) -> Source:
    """Hash every file, and scan those very bytes. `run` may spread the scans over processes."""
    for file, digest in zip(files, in_threads(partial(digest_of, file) for file in files), strict=True):
        file.digest = digest
    ranges = [(index, start) for index, file in enumerate(files) for start in _range_starts(file)]
    if all(file.kind.is_one_row for file in files):  # whose scan reads nothing
        return _merged_source(files, ranges, [file.kind.scan(file, wanted, 0) for file in files])
    stats = run([partial(_scan_range, files[index], start, wanted) for index, start in ranges])
    return _merged_source(files, ranges, stats)


def scan_head(files: list[InputFile], wanted: Collection[str], rows: int) -> Source:
    """Scan at least so many first rows, if there are that many. A large file is known by its etag, not its hash."""
    stats: list[FileStats] = []
    while rows > 0 and (some := files[len(stats) : 2 * len(stats) + 1]):
        _inspect(some)
        for found in in_threads(partial(_scan_start, file, wanted, rows) for file in some):
            if rows > 0:
                stats.append(found)
                rows -= sum(split.rows for split in found.splits)
    return _merged_source(files[: len(stats)], [(index, 0) for index in range(len(stats))], stats)


def _scan_start(file: InputFile, wanted: Collection[str], rows: int) -> FileStats:
    is_hashed = file.size <= _QUICK_TO_HASH or file.kind.is_known_by_its_hash or not file.etag
    file.digest = digest_of(file) if is_hashed else f"{file.url} at {file.etag}"
    file.max_rows = rows
    return _scan_range(file, 0, wanted)


def _merged_source(files: list[InputFile], ranges: list[tuple[int, int]], stats: list[FileStats]) -> Source:
    """Join the scans of all ranges into a source: number the rows, and merge the columns' types."""
    whole = FileStats()
    fields = dict[str, pa.Field]()
    position = lines = 0
    for (index, start), found in zip(ranges, stats, strict=True):
        lines = lines if start else 0
        files[index].dialect |= found.dialect
        for split in filter(lambda split: split.rows, found.splits):
            whole.splits.append(dataclasses.replace(split, file=index, position=position, line=lines + split.line))
            position += split.rows
        lines += found.lines
        whole.bad_rows += found.bad_rows
        for name, shape in (dict.fromkeys(files[index].partition, "string") | found.shapes).items():
            if found.schema is None or name not in found.schema.names:
                whole.add_shape(name, shape)
        for field in found.schema if found.schema and any(split.rows for split in found.splits) else ():
            fields[field.name] = merge_fields(fields.get(field.name, field), field)
    for name, shape in whole.shapes.items():
        field = field_of(name, shape)
        fields[name] = merge_fields(fields.get(name, field), field)

    for warning in itertools.islice((each for found in stats for each in found.warnings), _MAX_WARNINGS):
        log.warning("%s", warning)
    if len(fields) > MAX_COLUMNS:
        raise too_many_columns()
    if not position:
        columns = stats[0].schema or pa.schema(field.with_type(storable(field.type)) for field in fields.values())
        raise NoRows(f"The input has no rows: {files[0].url}{' and the other files' if files[1:] else ''}.", columns)
    if whole.bad_rows == position:
        file = files[(first := whole.splits[0]).file]
        raise Refused(
            f"No row of the input can be read. {next(read(file, first)).error}{format_advice.advice_on(file)}"
        )
    return Source(files, whole.splits, pa.schema(field.with_type(storable(field.type)) for field in fields.values()))


def read(file: InputFile, split: Split, projection: Projection | None = None) -> Iterator[Item]:
    """Yield exactly the rows that the scan found in a split, or those of them that are selected."""
    kind = file.kind
    count = 0
    folder = posixpath.dirname(file.name)
    if projection and kind.read_projected:
        items = kind.read_projected(file, split, projection)
    elif split.selected and not kind.read_projected:  # an Arrow format leaves the other rows out itself
        wanted = set((split.position + split.offsets).tolist())
        items = (item for item in kind.read(file, split) if item.position in wanted)
    else:
        items = kind.read(file, split)
    for item in itertools.islice(items, split.rows):
        item.position = split.position + count
        item.folder = folder
        for name, value in file.partition.items():
            if name not in item.row:
                item.row[name] = value
                item.line = None
        item.size = item.size or estimate_bytes(item.row)
        count += 1
        yield item
    if count < split.rows:
        raise InputChanged(file.url)


def read_columns(
    file: InputFile, splits: list[Split], names: Collection[str], max_rows: int, max_bytes: int
) -> Iterator[pa.Table]:
    """Yield some columns of neighbouring splits of a file in an Arrow format, in tables of about these sizes.

    A table has the file's own types, and lacks a column that neither the file nor its partition has.
    """
    assert file.kind.read_columns

    def size_of(batch: pa.RecordBatch) -> int:
        return max(int(batch.get_total_buffer_size()), len(batch) * max_bytes // max_rows)

    count = 0
    for batches in chunked(file.kind.read_columns(file, splits, names), size_of, max_bytes):
        rows = pa.concat_tables(map(pa.table, batches))
        for name, value in file.partition.items():
            if name in names and name not in rows.column_names:
                rows = rows.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(rows)))
        count += len(rows)
        yield from (rows.slice(start, max_rows) for start in range(0, len(rows), max_rows))
    if count != sum(split.rows for split in splits):
        raise InputChanged(file.url)


def rows_of(source: Source) -> Iterator[Item]:
    """Yield all the rows of a source, in order."""
    files = with_texts([source.files[split.file] for split in source.splits])
    return (item for file, split in zip(files, source.splits, strict=True) for item in read(file, split))


def digest_of(file: InputFile) -> str:
    with refusing_to_read(file):
        return file.read_digest()


def _range_starts(file: InputFile) -> range:
    splittable = file.kind.is_splittable and not file.codec
    return range(0, max(1, file.size), SCAN_BYTES if splittable else max(1, file.size))


def _scan_range(file: InputFile, start: int, wanted: Collection[str]) -> FileStats:
    with refusing_to_read(file):
        return file.kind.scan(file, wanted, start)


@contextmanager
def refusing_to_read(file: InputFile) -> Iterator[None]:
    """Turn any failure to read a file into a refusal, with a hint if the file seems to be of another format."""
    try:
        with refusing(f"Cannot read {file.url}"):
            yield
    except InputChanged:
        raise Refused(f"The input changed while it was being read: {file.url}. Run again once it is whole.") from None
    except Refused as error:
        advice = format_advice.advice_on(file, is_sure=True)
        raise Refused(f"{str(error).rstrip('.')}.{advice}" if advice else str(error)) from None
