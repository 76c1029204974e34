"""The driver's side of a run with a program: it keeps the journal and the caches, and counts each step's tokens."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from raybatch.cache.call_index import Claim
from raybatch.datatypes import Fields, Usage
from raybatch.engines.no_model import NoModel
from raybatch.output import journal
from raybatch.output.journal import NO_POSITION, Entry, Journal, JournalFile
from raybatch.output.metadata import RunRecord
from raybatch.output.positions import Positions
from raybatch.output.request_log import MAX_REPLY_MODELS
from raybatch.pipeline.programs.parts import ProgramParts, StepCalls
from raybatch.pipeline.programs.runner import CLAIMS, ProgramSpec
from raybatch.runner.changes import Change
from raybatch.runner.worker_reports import Report

MODELS = "models"  # the key of the journal's entry that names the models behind each step's answers
Answers = dict[int, dict[str, bytes]]  # journal entries, by position and key


@dataclass
class _StoredClaims:
    """The sample numbers of earlier attempts. They are read only where they are needed."""

    files: list[JournalFile]

    def __iter__(self) -> Iterator[Claim]:
        for file in self.files:
            for _, key, value in file.read(NO_POSITION, NO_POSITION + 1):
                yield from np.frombuffer(value, "<i8").reshape(-1, 3).tolist() if key == CLAIMS else ()


class ProgramRun:
    """Takes what the replicas report of a program's calls, and stores it before their rows are committed.

    `on_changes` raises an error unless the job accepts those changes.
    """

    def __init__(
        self, parts: ProgramParts, stored: Journal, record: RunRecord, on_changes: Callable[[list[Change]], None]
    ) -> None:
        self._on_changes = on_changes
        self._models: dict[str, list[str]] = {}  # by step id
        for _, key, value in stored.entries(NO_POSITION, NO_POSITION + 1):
            self._models = json.loads(value) if key == MODELS else self._models
        self._earlier_models = {step.id: set(self._models.get(step.id, ())) for step in parts.steps}
        self._reply_models = {step.id: set[str]() for step in parts.steps}  # of this attempt
        self._record = record
        self.steps = parts.steps
        self.journal = stored
        self.usages = [Usage()] * len(parts.steps)  # of this attempt's calls, whether or not their rows have finished
        self.caches = [step.cache for step in parts.steps if step.cache and step.cache.store]
        self._parts = parts
        self._spec: ProgramSpec | None = None
        self._unwritten: list[Entry] = []
        self._unwritten_bytes = 0
        self._of_open_rows: Answers = {}

    def spec(self, has_engines: bool = True) -> ProgramSpec:
        """Return what the replicas need. Without `has_engines`, the first request for any engine fails."""
        if not self._spec:
            files = journal.overlapping(self.journal.files(), NO_POSITION, NO_POSITION + 1)
            self._spec = self._parts.spec(_StoredClaims(files))
        # An accepted change outdates the sample so far.
        key = f"requests {self.steps[-1].id} {len(self._record.accepted_changes)}"
        self._spec = dataclasses.replace(self._spec, sample_key=key if self._parts.has_unseen_inputs else None)
        if has_engines:
            return self._spec
        none = partial(NoModel, 1)
        targets = [dataclasses.replace(each, start_engine=each.start_engine and none) for each in self._spec.targets]
        return dataclasses.replace(self._spec, targets=targets)

    def check_caches(self) -> None:
        """Refuse a cache that new answers could not be added to."""
        for cache in self.caches:
            assert cache.store
            cache.store.check_writable()

    def add(self, report: Report) -> None:
        """Take a report's new answers, and forget those of the rows that it finishes."""
        if news := report.program:
            self.usages = [own + more for own, more in zip(self.usages, news.usages, strict=True)]
            for step, entries in zip(self.steps, news.cache_entries, strict=True):
                if step.cache and entries is not None:
                    step.cache.add([entries])
            for step, replied, cached in zip(self.steps, news.reply_models, news.cached_models, strict=True):
                self._check_models(step, replied, cached)
            self._unwritten += news.journal
            for position, key, value in news.journal:
                self._unwritten_bytes += len(value)
                if position != NO_POSITION:
                    self._of_open_rows.setdefault(position, {})[key] = value
        for rows in report.results if self._of_open_rows else ():
            for position in self._open_among(rows.positions):
                del self._of_open_rows[position]

    def _check_models(self, step: StepCalls, replied: set[str], cached: set[str]) -> None:
        """Refuse new replies if the step's stored and cached answers all name one model, and these do not."""
        earlier = self._earlier_models[step.id]
        now = self._reply_models[step.id]
        earlier |= cached
        now |= replied
        if len(earlier) == 1 and now and now.isdisjoint(earlier):
            text = f"the endpoint's replies named the model {min(earlier)} and now name {', '.join(sorted(now))}"
            text += ", so a cache's answers need another --cache to be asked again" if step.cache else ""
            self._on_changes([Change(f"in the step {step.name}, {text}" if step.name else text, "model")])
            earlier.clear()
        names = sorted(earlier | now)[:MAX_REPLY_MODELS]
        if len(now) <= MAX_REPLY_MODELS and names != self._models.get(step.id, []):
            self._models[step.id] = names
            self._unwritten.append((NO_POSITION, MODELS, json.dumps(self._models).encode()))

    def _open_among(self, positions: Positions) -> list[int]:
        return [position for position in positions.tolist() if position in self._of_open_rows]

    def answers_of(self, positions: Positions) -> Answers:
        """Return what a lost replica had reported of these rows, for the one that takes them over."""
        return {position: self._of_open_rows[position] for position in self._open_among(positions)}

    @property
    def has_a_full_file(self) -> bool:
        return self._unwritten_bytes >= journal.MAX_FILE_BYTES

    def flush(self) -> None:
        """Write the new answers to the caches and to the journal."""
        for cache in self.caches:
            cache.flush()
        entries, self._unwritten = self._unwritten, []
        self._unwritten_bytes = 0
        self.journal.write(entries)

    def figures(self, usages: list[Usage]) -> Fields:
        """Return what an attempt's record says of a job's steps."""
        pairs = zip(self.steps, usages, strict=True)
        steps = {step.id: usage._asdict() | {"job": step.job_record} for step, usage in pairs if step.job_record}
        return {"steps": steps} if any(step.id for step in self.steps) else {}
