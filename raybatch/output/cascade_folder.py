"""Reads and writes the records of a run with `agreement`."""

import itertools
from contextlib import suppress
from typing import TypeVar

from raybatch import storage
from raybatch.output.folder import RECORDS_FOLDER, OutputFolder
from raybatch.output.metadata import AgreementRecord, LabelsRecord, OutcomeRecord, Record, RoundRecord

CASCADE_FOLDER = "cascade"
_Record = TypeVar("_Record", bound=Record)


class CascadeFolder:
    """The folder in which a run keeps its cascade, among its records.

        cascade/ID/promise.json     an AgreementRecord, for the run's status
        cascade/ID/embeddings/      an ordinary run, of proxy_model
        cascade/ID/round-N.json     a RoundRecord, stored before the model is asked
        cascade/ID/labels-N.json    a LabelsRecord, stored before its rows are committed
        cascade/ID/outcome.json     an OutcomeRecord, stored before any row takes the proxy's label

    A round and the outcome are written once, so every resume and every other driver follows them.
    """

    def __init__(self, folder: OutputFolder, run_id: str) -> None:
        self._folder = folder
        self._group = f"{CASCADE_FOLDER}/{run_id}"

    @property
    def embeddings(self) -> OutputFolder:
        folder = self._folder
        return OutputFolder(storage.url_of(folder.fs, folder.path(RECORDS_FOLDER, self._group, "embeddings")))

    def remove_embeddings(self) -> None:
        """Remove the embeddings, and the rounds, whose proxy holds the means of a few embeddings each."""
        for name in storage.list_files(
            self._folder.fs, self._folder.path(RECORDS_FOLDER, self._group), recursive=False
        ):
            if name.startswith("round-"):
                self._folder.remove(f"{self._group}/{name}")
        if storage.list_files(self._folder.fs, self.embeddings.root):
            storage.remove_folder(self._folder.fs, self.embeddings.root)

    def promise(self) -> AgreementRecord | None:
        return self._read("promise", AgreementRecord)

    def store_promise(self, promise: AgreementRecord) -> None:
        self._folder.replace(self._name("promise"), promise.as_stored())

    def rounds(self) -> list[RoundRecord]:
        """Return the stored rounds. Each is asked for by name, since a listing can miss a file."""
        found = (self._read(f"round-{number}", RoundRecord) for number in itertools.count())
        return [each for each in itertools.takewhile(bool, found) if each]

    def add_round(self, number: int, record: RoundRecord) -> RoundRecord:
        return self._create(f"round-{number}", record)

    def labels(self, number: int) -> dict[int, str]:
        record = self._read(f"labels-{number}", LabelsRecord)
        return record.labels if record else {}

    def store_labels(self, number: int, labels: dict[int, str]) -> None:
        self._folder.replace(self._name(f"labels-{number}"), LabelsRecord(labels=labels).model_dump(mode="json"))

    def outcome(self) -> OutcomeRecord | None:
        return self._read("outcome", OutcomeRecord)

    def add_outcome(self, record: OutcomeRecord) -> OutcomeRecord:
        return self._create("outcome", record)

    def _create(self, name: str, record: _Record) -> _Record:
        """Store a record and return it, or return the one that another driver has stored first."""
        with suppress(FileExistsError):
            self._folder.create(self._name(name), record.as_stored())
        return self._read(name, type(record)) or record

    def _read(self, name: str, kind: type[_Record]) -> _Record | None:
        return self._folder.read(self._name(name), kind)

    def _name(self, name: str) -> str:
        return f"{self._group}/{name}.json"
