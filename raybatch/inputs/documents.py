"""Reads a PDF or a web page as one row. Child processes parse them, so that a crash or a hang costs only that row."""

import itertools
import math
import pickle
import queue
import sqlite3
import zlib
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from operator import attrgetter

from raybatch.datatypes import Item, chunked
from raybatch.errors import JobFailed, describe
from raybatch.inputs import parsers
from raybatch.inputs.files import InputFile, ParserSettings, suffix_of
from raybatch.inputs.formats import InputFormat, Split
from raybatch.inputs.parsers import Document, Parsed
from raybatch.inputs.text_and_images import TEXT_FORMAT, scan_text, text_item
from raybatch.runtime.console import notice
from raybatch.runtime.isolation import CallLost, SubprocessCaller

MAX_BYTES = 256 << 20
DEFAULT_TIMEOUT_SECONDS = 300
_MAX_PROCESSES = 8
# A process gets several documents at once, so that it seldom waits for the thread that feeds it.
_GROUP_FILES = 32
_GROUP_BYTES = 4 << 20
_GROUPS_PER_PROCESS = 2
_DOWNLOADS = 16
_MAX_STORED_BYTES = 2 << 30


@dataclass
class _ParsedFile(InputFile):
    """A document that has been parsed already."""

    parsed: Parsed = field(kw_only=True)


class TextStore:
    """Keeps parsed documents, compressed, for a run that reads its input more than once. It is a Ray actor."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a file without a name, which goes with the process
        self._database.execute("CREATE TABLE texts (key TEXT PRIMARY KEY, value BLOB)")
        self._bytes = 0

    def get(self, keys: list[str]) -> dict[str, bytes]:
        query = f"SELECT key, value FROM texts WHERE key IN ({','.join('?' * len(keys))})"
        return dict(self._database.execute(query, keys))

    def put(self, values: dict[str, bytes]) -> None:
        if self._bytes < _MAX_STORED_BYTES:  # a pod that fills its disk is evicted
            self._bytes += sum(map(len, values.values()))
            with self._database:
                self._database.executemany("REPLACE INTO texts VALUES (?, ?)", values.items())


def with_texts(files: Sequence[InputFile]) -> Generator[InputFile, None, None]:
    """Yield the files in order. The documents among them are parsed ahead, on several cores."""
    documents = [file for file in files if file.kind.is_parsed]
    has_warned = False
    with closing(_parse_in_parallel(documents)) as texts:
        for file in files:
            if not file.kind.is_parsed:
                yield file
                continue
            parsed = next(texts)
            if parsed.warning and not has_warned:
                notice.warning("%s %s What an image shows is not read, in any document.", file.name, parsed.warning)
                has_warned = True
            yield _ParsedFile(**vars(file), parsed=parsed)


def without_texts(files: Sequence[InputFile]) -> Generator[InputFile, None, None]:
    """Yield the files, of which the documents will give their rows with no text, and so without being read."""
    return (_ParsedFile(**vars(file), parsed=Parsed()) if file.kind.is_parsed else file for file in files)


def _parse_in_parallel(files: list[InputFile]) -> Generator[Parsed, None, None]:
    """Yield each document's text, in order."""
    from raybatch.runtime.cluster import cores_for_one_of

    parsers.require_parsers()
    settings = files[0].parser or ParserSettings()
    count = min(_MAX_PROCESSES, cores_for_one_of(1), len(files))
    group_files = min(_GROUP_FILES, math.ceil(len(files) / (count * _GROUPS_PER_PROCESS)))
    groups = chunked(files, attrgetter("size"), _GROUP_BYTES, group_files)
    idle = queue.SimpleQueue[SubprocessCaller]()

    def parse_on_a_free_process(group: list[InputFile]) -> list[Parsed]:
        process = idle.get()
        try:
            return _stored_or_parsed(group, process, settings)
        finally:
            idle.put(process)

    with ExitStack() as stack:
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        for _ in range(count):
            process = SubprocessCaller("The parser", settings.timeout or DEFAULT_TIMEOUT_SECONDS, math.inf)
            stack.callback(process.abort)
            idle.put(process)
        started = (threads.submit(parse_on_a_free_process, group) for group in groups)
        ahead: deque[Future[list[Parsed]]] = deque(itertools.islice(started, count * _GROUPS_PER_PROCESS))
        while ahead:
            texts = ahead.popleft().result()
            ahead.extend(itertools.islice(started, 1))
            yield from texts


def _stored_or_parsed(files: list[InputFile], process: SubprocessCaller, settings: ParserSettings) -> list[Parsed]:
    """Return the texts of these documents, and parse only those that the run has not parsed before."""
    if not (store := settings.store):
        return _parse(files, process)
    import ray

    keys = [f"{file.digest}{suffix_of(file.name)[0]}" for file in files]
    found = {key: pickle.loads(zlib.decompress(value)) for key, value in ray.get(store.get.remote(keys)).items()}
    if missing := {key: file for key, file in zip(keys, files, strict=True) if key not in found}:
        found |= zip(missing, _parse(list(missing.values()), process), strict=True)
        ray.get(store.put.remote({key: zlib.compress(pickle.dumps(found[key]), 1) for key in missing}))
    return [found[key] for key in keys]


def _parse(files: list[InputFile], process: SubprocessCaller) -> list[Parsed]:
    """Read these documents, and parse them in the process."""
    readable = [file for file in files if file.size <= MAX_BYTES]
    with ThreadPoolExecutor(_DOWNLOADS) as threads:
        documents = list(threads.map(_download, readable) if "://" in files[0].url else map(_download, readable))
    results = iter(list(process.map(parsers.start, documents, attrgetter("name"))))
    too_large = Parsed(error=f"is larger than the limit of {MAX_BYTES >> 20} MiB.")
    return [
        Parsed(error=f"cannot be read, and may be damaged. {result}") if isinstance(result, CallLost) else result
        for result in (next(results) if file.size <= MAX_BYTES else too_large for file in files)
    ]


def _download(file: InputFile) -> Document:
    """Return a file's bytes. A failure is the store's, and so the job's and not the row's."""
    try:
        with file.open() as stream:
            return Document(file.name, stream.read())
    except JobFailed:
        raise
    except Exception as error:
        raise JobFailed(f"Cannot read {file.url}: {describe(error)}") from None


def _read(file: InputFile, split: Split) -> Iterator[Item]:
    [parsed] = [file.parsed] if isinstance(file, _ParsedFile) else _parse_in_parallel([file])
    yield text_item(file, split, parsed.text, parsed.error)


FORMAT = InputFormat(
    (".pdf", ".html", ".htm", ".xhtml"),
    scan_text,
    _read,
    is_one_row=True,
    is_parsed=True,
    may_be_compressed=False,
    rank=TEXT_FORMAT.rank,
)
