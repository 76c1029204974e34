"""`raybatch cache`: what a cache holds, and dropping what is old."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

import pyarrow.compute as pc

from raybatch import storage
from raybatch.cache.keys import VERSION, Namespace
from raybatch.cache.store import FILE_NAME, CacheStore, Unreadable, label_of
from raybatch.datatypes import Row
from raybatch.errors import Refused, refusing
from raybatch.inputs.source import in_threads

_NAMESPACE_NAME = re.compile(rf"v{VERSION}-[0-9a-f]{{32}}")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@dataclass
class Contents:
    """A summary of a cache, as `raybatch cache` prints it."""

    cache: str
    answers: int = 0
    bytes: int = 0
    files: int = 0
    unreadable_files: int = 0
    answers_dropped: int = 0
    models: list[Row] = field(default_factory=list)  # one for each model with each of its settings

    def __str__(self) -> str:
        lines = [f"{self.answers:,} answers in {self.files:,} file(s), {self.bytes / 1e6:,.1f} MB, at {self.cache}"]
        for each in self.models:
            origin = each.get("endpoint") or each.get("commit", "")[:12]
            name = f"{each['model']} at {origin}" if origin else each["model"]
            lines.append(f"  {each['answers']:,} of {name} ({each['task']}), from {each['oldest']} to {each['newest']}")
        if self.unreadable_files:
            lines.append(f"{self.unreadable_files:,} file(s) cannot be read, and count as empty.")
        if self.answers_dropped:
            lines.append(f"{self.answers_dropped:,} answer(s) were dropped.")
        return "\n".join(lines)


@dataclass
class _FileSummary:
    """One cache file's model, its number of answers, and their times in microseconds."""

    about: Row
    answers: int
    oldest: int
    newest: int


def contents_of(cache: str, drop_older_than: str | None = None) -> Contents:
    """Summarize a cache, after dropping its answers that are older than `drop_older_than`.

    Only files that are named as the cache's own are read or removed.
    """
    cutoff = None if drop_older_than is None else int((time.time() - _seconds(drop_older_than)) * 1e6)
    found = Contents(cache := os.path.expanduser(cache))
    fs, root = storage.locate(cache)
    with refusing(f"Cannot use the cache {cache}"):
        if not (paths := storage.list_files(fs, root)) and (storage.stat(fs, root) or {}).get("type") != "directory":
            raise Refused(f"There is no cache at {cache}.")
        for name in sorted(filter(_NAMESPACE_NAME.fullmatch, {path.partition("/")[0] for path in paths})):
            store = CacheStore(cache, Namespace(name))
            if cutoff is not None:
                found.answers_dropped += sum(_drop_older(store, *file, cutoff) for file in store.files().items())
            _add_namespace(found, store)
    return found


def _seconds(age: str) -> float:
    if not (given := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", age.strip().lower())):
        raise Refused(f"The age '{age:.40}' must be a number with s, m, h, d or w, as in 30d.")
    return float(given[1]) * _SECONDS[given[2]]


def _summary_of(store: CacheStore, name: str, size: int) -> _FileSummary | None:
    with suppress(Unreadable), store.opened(name, size) as file:
        about = {key: value for key, value in label_of(file).items() if key != "scope"}
        times = pc.min_max(file.read(["time"])["time"]).as_py()
        return _FileSummary(about, file.metadata.num_rows, times["min"], times["max"])
    return None


def _drop_older(store: CacheStore, name: str, size: int, cutoff: int) -> int:
    """Drop a file's answers from before `cutoff`, and return how many. A merged file may hold newer ones too."""
    summary = _summary_of(store, name, size)
    if summary and summary.oldest < cutoff <= summary.newest and (entries := store.read(name, size)) is not None:
        newer = entries.filter(pc.field("time") >= cutoff)
        CacheStore(store.cache, Namespace(store.namespace.name, summary.about)).write(newer)
        store.remove(name)
        return summary.answers - len(newer)
    written = FILE_NAME.fullmatch(name)
    assert written
    if (summary.newest if summary else int(written[1]) * 1e6) >= cutoff:
        return 0
    store.remove(name)
    return summary.answers if summary else 0


def _add_namespace(found: Contents, store: CacheStore) -> None:
    """Add one namespace's files to the summary."""

    def when(microseconds: int) -> str:
        return datetime.fromtimestamp(microseconds / 1e6, UTC).isoformat(timespec="seconds")

    files = store.files()
    summaries = list(filter(None, in_threads(partial(_summary_of, store, *file) for file in files.items())))
    answers = sum(each.answers for each in summaries)
    size = sum(files.values())
    found.answers += answers
    found.bytes += size
    found.files += len(files)
    found.unreadable_files += len(files) - len(summaries)
    if summaries:
        ages = {
            "oldest": when(min(each.oldest for each in summaries)),
            "newest": when(max(each.newest for each in summaries)),
        }
        found.models.append(summaries[-1].about | {"answers": answers, "bytes": size} | ages)
