"""Stores what a resume compares with: the hashes of some requests, and the models that replies named."""

from contextlib import suppress
from dataclasses import dataclass

from raybatch.output.finished import Finished
from raybatch.output.folder import Damaged, Folder
from raybatch.output.records import ReplyModel, RunRecord, SeenRecord

KEPT_REQUESTS = 200
KEPT_POSITIONS = 4  # for each model's name
MOST_MODELS = 16  # more names than these tell instances apart, and not models


def seen_name(run_id: str) -> str:
    return f"seen-{run_id}.json"


def read_seen(folder: Folder, run: RunRecord) -> SeenRecord | None:
    """Return a run's request hashes and reply models, or None if their record is missing or damaged."""
    with suppress(Damaged):  # the run then goes on as one that began before this record existed
        return folder.read(seen_name(run.id), SeenRecord)
    return None


@dataclass
class SeenLog:
    """Samples finished rows' request hashes and reply models. The driver stores them before it commits the rows."""

    folder: Folder
    run_id: str
    record: SeenRecord
    _stored: SeenRecord | None = None

    def add(self, rows: Finished) -> None:
        is_good = ~rows.is_failed
        positions, models = rows.positions[is_good], rows.reply_models[is_good]
        known = self.record.reply_models
        for name in filter(None, dict.fromkeys(models.tolist())):
            if name in known or len(known) <= MOST_MODELS:
                own = positions[models == name]
                model = known.setdefault(name, ReplyModel())
                model.rows += len(own)
                model.positions = [*model.positions, *own[:KEPT_POSITIONS].tolist()][:KEPT_POSITIONS]
        for index in rows.request_hashes.nonzero()[0].tolist():
            sample = self.record.requests if is_good[index] else self.record.failed_requests
            sample[int(rows.positions[index])] = rows.request_hashes[index]
            if len(sample) > KEPT_REQUESTS:
                del sample[max(sample, key=_sampling_rank)]

    def store(self, with_counts: bool) -> None:
        """Write the record if it has changed. Without `with_counts`, only a new name or a first request is a change."""
        record = self.record
        stored = self._stored or SeenRecord()
        is_new = record.reply_models.keys() != stored.reply_models.keys() or (record.requests and not stored.requests)
        if is_new or (with_counts and record != stored):
            self.folder.replace(seen_name(self.run_id), record.model_dump())
            self._stored = record.model_copy(deep=True)


def _sampling_rank(position: int) -> int:
    """Return a rank that spreads the kept positions over the input (Knuth's multiplicative hash)."""
    return position * 2654435761 % 2**32
