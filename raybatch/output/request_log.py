"""Stores a sample of a run's requests: prompts for its report, and hashes and reply models for a resume to check."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from raybatch.output.finished_rows import FinishedRows
from raybatch.output.folder import Damaged, OutputFolder
from raybatch.output.metadata import PromptRecord, PromptsRecord, ReplyModel, RequestLogRecord, RunRecord

KEPT_PROMPTS = 5
KEPT_CHARACTERS = 6000  # of each prompt


def prompts_name(run_id: str) -> str:
    return f"prompts-{run_id}.json"


def read_prompts(folder: OutputFolder, run_id: str) -> list[PromptRecord]:
    """Return a run's stored prompts: none if their record is missing or damaged."""
    with suppress(Damaged):  # no result depends on it
        if stored := folder.read(prompts_name(run_id), PromptsRecord):
            return stored.prompts
    return []


class PromptLog:
    """Stores a few prompts for the report, which cannot build them later: hooks, input and tokenizer may be gone."""

    def __init__(self, folder: OutputFolder, run_id: str) -> None:
        self._folder = folder
        self._run_id = run_id
        self._kept: dict[tuple[str, int], PromptRecord] | None = None

    def add(self, prompts: list[PromptRecord]) -> None:
        """Store these prompts as far as there is room. A row's new prompt replaces its old one."""
        if not prompts:
            return
        if self._kept is None:
            self._kept = {(each.step, each.position): each for each in read_prompts(self._folder, self._run_id)}
        before = dict(self._kept)
        for each in prompts:
            key = each.step, each.position
            if key in self._kept or sum(step == each.step for step, _ in self._kept) < KEPT_PROMPTS:
                self._kept[key] = each
        if self._kept != before:
            self._folder.replace(prompts_name(self._run_id), PromptsRecord(prompts=[*self._kept.values()]).as_stored())


KEPT_REQUESTS = 200
KEPT_POSITIONS = 4  # for each model's name
MAX_REPLY_MODELS = 16  # more names than these tell instances apart, and not models


def request_log_name(run_id: str) -> str:
    return f"seen-{run_id}.json"


def read_request_log(folder: OutputFolder, run: RunRecord) -> RequestLogRecord | None:
    """Return a run's request hashes and reply models, or None if their record is missing or damaged."""
    with suppress(Damaged):  # the run then goes on as one that began before this record existed
        return folder.read(request_log_name(run.id), RequestLogRecord)
    return None


@dataclass
class RequestLog:
    """Samples finished rows' request hashes and reply models. The driver stores them before it commits the rows."""

    folder: OutputFolder
    run_id: str
    record: RequestLogRecord
    _stored: RequestLogRecord | None = None

    def add(self, rows: FinishedRows) -> None:
        """Count the models that these rows' replies named, and sample their requests' hashes."""
        is_good = ~rows.is_failed
        positions, models = rows.positions[is_good], rows.reply_models[is_good]
        known = self.record.reply_models
        for name in filter(None, dict.fromkeys(models.tolist())):
            if name in known or len(known) <= MAX_REPLY_MODELS:
                own = positions[models == name]
                model = known.setdefault(name, ReplyModel())
                model.rows += len(own)
                model.positions = [*model.positions, *own[:KEPT_POSITIONS].tolist()][:KEPT_POSITIONS]
        sample = self.record.requests
        for index in np.flatnonzero(rows.request_hashes.astype(bool) & is_good).tolist():
            sample[int(rows.positions[index])] = rows.request_hashes[index]
            if len(sample) > KEPT_REQUESTS:
                del sample[max(sample, key=_sampling_rank)]

    def store(self, with_counts: bool) -> None:
        """Write the record if it has changed. Without `with_counts`, only a new name or a first request is a change."""
        record = self.record
        stored = self._stored or RequestLogRecord()
        is_new = record.reply_models.keys() != stored.reply_models.keys() or (record.requests and not stored.requests)
        if is_new or (with_counts and record != stored):
            self.folder.replace(request_log_name(self.run_id), record.model_dump())
            self._stored = record.model_copy(deep=True)


def _sampling_rank(position: int) -> int:
    """Return a rank that spreads the kept positions over the input (Knuth's multiplicative hash)."""
    return position * 2654435761 % 2**32
