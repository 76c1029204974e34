"""Names the files in which a job of steps keeps its work."""

import itertools
import uuid
from collections.abc import Iterator

from raybatch import storage
from raybatch.column_types import to_json
from raybatch.errors import JobFailed
from raybatch.output.folder import RECORDS, Folder
from raybatch.output.records import TableRecord

_STEPS_FOLDER = "steps"
ROWS = "rows"
INPUT = "input"


def others_than(folder: Folder, own_id: str) -> list[str]:
    """Return the files that other jobs of steps have left, as names of records."""
    names = storage.list_files(folder.fs, folder.path(RECORDS, _STEPS_FOLDER))
    return [f"{_STEPS_FOLDER}/{name}" for name in names if name.partition("/")[0] != own_id]


class StepFolder:
    """The folder in which a job of steps keeps its work, among the records of its output.

        steps/ID/ROUND-STEP.json      a TableRecord. Writing it commits the table
        steps/ID/ROUND-STEP-UNIQUE/   rows/ has the table, input/ the step's input, and run/ is an ordinary run

    Round 0 has the input's rows. Each --retry-failed adds a round, with the rows that failed in the one before.
    """

    def __init__(self, folder: Folder, job_id: str) -> None:
        self.folder = folder
        self._group = f"{_STEPS_FOLDER}/{job_id}"

    def path(self, *names: str) -> str:
        return self.folder.path(RECORDS, self._group, *names)

    def url(self, *names: str) -> str:
        return storage.url_of(self.folder.fs, self.path(*names))

    def run_of(self, table: TableRecord) -> Folder:
        """Return the folder of the run that a step makes on this table."""
        return Folder(self.url(table.folder, "run"))

    def runs(self) -> Iterator[Folder]:
        """Yield the folders of all steps' runs, in all rounds."""
        return (self.run_of(table) for tables in self.rounds() for table in tables if table.asked)

    def table(self, number: int, index: int) -> TableRecord | None:
        """Return the table that reaches step `index` in round `number`, or None if it is not committed."""
        return self.folder.read(self._name(number, index), TableRecord)

    def rounds(self) -> list[list[TableRecord]]:
        """Return each round's committed tables. Each is asked for by name, since a listing can miss a file."""
        found: list[list[TableRecord]] = []
        while not (found and found[-1][-1].fingerprint):
            tables = (self.table(len(found), index) for index in itertools.count())
            if not (stored := [each for each in itertools.takewhile(bool, tables) if each]):
                break
            found.append(stored)
        return found

    def new_folder(self, number: int, index: int) -> str:
        """Return a unique folder name for a table, since another driver may be making the same table."""
        return f"{number}-{index}-{uuid.uuid4().hex[:8]}"

    def commit(self, number: int, index: int, table: TableRecord, replaced: TableRecord | None = None) -> TableRecord:
        """Commit a table, and return the one that counts, which may be another driver's."""
        name = self._name(number, index)
        try:
            if replaced:
                self.folder.swap(name, to_json(replaced.as_stored()), table.as_stored())
            else:
                self.folder.create(name, table.as_stored())
        except FileExistsError:
            if not (other := self.table(number, index)) or other.fingerprint != table.fingerprint:
                raise JobFailed(
                    f"Another driver is running other steps in {self.folder.url}, so this one has stopped."
                ) from None
            return other
        return table

    def tidy(self) -> None:
        """Remove the tables that are no longer needed, and what a driver left of one that it did not commit."""
        rounds = self.rounds()
        obsolete: set[str] = set()
        for tables in rounds:  # the last but one stays for as long as the next step may be edited
            obsolete |= {each.folder for each in tables[: -2 if tables[-1].fingerprint else -1]}
        committed = {each.folder.rpartition("-")[0]: each.folder for tables in rounds for each in tables}
        for name in storage.list_files(self.folder.fs, self.path()):
            folder, kind, *_ = f"{name}/".split("/")
            is_stray = kind and committed.get(folder.rpartition("-")[0], folder) != folder
            if is_stray or (folder in obsolete and kind in (ROWS, INPUT)):
                storage.remove(self.folder.fs, self.path(name))

    def _name(self, number: int, index: int) -> str:
        return f"{self._group}/{number}-{index}.json"
