"""The commit protocol. Publishing a part is the commit, and its record is written first."""

import dataclasses
import hashlib
import io
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raybatch import storage
from raybatch.errors import JobFailed, Refused
from raybatch.output import formats, positions
from raybatch.output.finished import Finished
from raybatch.output.folder import Folder
from raybatch.output.positions import Positions

_ASSEMBLY_BYTES = 32 << 20


@dataclass(frozen=True)
class Part:
    number: int
    positions: str  # of its rows, which are in ascending order
    failed: str
    counts: dict[str, int]
    digest: str = ""
    size: int = 0


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class PartLog:
    def __init__(self, folder: Folder, run_id: str, kind: str) -> None:
        self.folder, self._group, self.kind = folder, f"parts/{run_id}", kind
        self.parts: dict[int, Part] = {}

    def load(self) -> "PartLog":
        try:
            self._load()
        except (Refused, FileNotFoundError):  # or a running driver moved on between two of these reads
            self._load()
        return self

    def _load(self) -> None:
        sizes = self.folder.part_sizes()
        if len(sizes) <= max(sizes, default=-1):  # a listing can miss a file that appears while it runs
            sizes = self.folder.part_sizes()
        candidates = defaultdict(list)
        for name in self.folder.record_names(self._group):
            candidates[int(name.rpartition("/")[2].partition("-")[0])].append(name)

        def identify(number: int) -> Part:
            names = candidates[number]
            if len(names) > 1:  # a kill left the record of a part that was never published
                names = [self._record_name(number, _digest(self._bytes(number)))]
            record = self.folder.read(names[0]) if names else None
            if record is None or record["size"] != sizes[number]:
                raise Refused(
                    f"{self.folder.part_path(number, self.kind)} is not as raybatch wrote it. "
                    "Delete that file, and a rerun does its rows again."
                )
            return Part(**record)

        with ThreadPoolExecutor(16) as pool:
            self.parts = {part.number: part for part in pool.map(identify, sorted(sizes))}

    def totals(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for part in self.parts.values():
            totals.update(part.counts)
        return totals

    def append(self, new: Finished) -> None:
        """Commit new rows, given in ascending order."""
        number = max(self.parts, default=-1) + 1
        held, failed = positions.encode(new.positions), positions.encode(new.positions[new.is_failed])
        part, data = self._announce(Part(number, held, failed, new.tally()), new.rows)
        try:
            storage.create(self.folder.fs, self.folder.part_path(number, self.kind), data)
        except FileExistsError:
            raise JobFailed(
                f"Another driver is writing to {self.folder.url}, so this one has stopped. No row was doubled."
            ) from None
        self.parts[number] = part

    def amend(self, redone: Finished) -> None:
        """Put new results, in ascending order, in the place of failed rows."""
        for old in [part for part in self.parts.values() if part.counts["rows_failed"]]:
            held, failed = positions.decode(old.positions), positions.decode(old.failed)
            mine = redone[np.flatnonzero(np.isin(redone.positions, failed))]
            if not mine:
                continue
            order = np.arange(len(held))
            order[np.searchsorted(held, mine.positions)] = len(held) + np.arange(len(mine))
            merged = pa.concat_tables([self._rows(old.number).cast(mine.rows.schema), mine.rows]).take(order)
            failed = np.setdiff1d(failed, mine.positions[~mine.is_failed])
            counts = {name: old.counts[name] + more for name, more in mine.tally().items()}
            counts |= {"rows_done": len(held), "rows_failed": len(failed)}
            part, data = self._announce(Part(old.number, old.positions, positions.encode(failed), counts), merged)
            if part.digest != old.digest:
                storage.replace(self.folder.fs, self.folder.part_path(part.number, self.kind), data)
                self.folder.remove(self._record_name(old.number, old.digest))
                self.parts[part.number] = part

    def assemble(self) -> None:
        """Write the single output file, in input order."""
        assert self.folder.file
        with storage.replacing(self.folder.fs, self.folder.file, staging=self.folder.root) as file:
            formats.write(self.kind, self._in_order(), file)

    def _in_order(self) -> Iterator[pa.Table]:
        """One window of positions at a time, so that memory does not grow with the output."""
        rows = self.totals()["rows_done"]
        size = sum(part.size for part in self.parts.values()) * (4 if self.kind == "parquet" else 1)
        step = max(1, min(50_000, _ASSEMBLY_BYTES * rows // size))
        spans = {number: positions.decode(part.positions)[[0, -1]] for number, part in self.parts.items()}
        for start in range(0, rows, step):
            tables, places = [], list[Positions]()
            for number, (first, last) in spans.items():
                if first < start + step and last >= start:
                    held = positions.decode(self.parts[number].positions)
                    inside = np.flatnonzero((held >= start) & (held < start + step))
                    if len(inside):
                        tables.append(self._rows(number).take(inside))
                        places.append(held[inside])
            yield pa.concat_tables(tables).take(np.concatenate(places).argsort())

    def _announce(self, part: Part, rows: pa.Table) -> tuple[Part, bytes]:
        """Store which rows these bytes hold, under a name that follows from the bytes."""
        for salt in itertools.count():
            buffer = io.BytesIO()
            formats.write(self.kind, [rows], buffer, salt)
            data = buffer.getvalue()
            part = dataclasses.replace(part, digest=_digest(data), size=len(data))
            name = self._record_name(part.number, part.digest)
            try:
                self.folder.create(name, vars(part))
            except FileExistsError:
                # Equal rows at other positions give equal bytes, and one name must not mean both.
                if (self.folder.read(name) or {}).get("positions") != part.positions:
                    continue
            break
        return part, data

    def _record_name(self, number: int, digest: str) -> str:
        return f"{self._group}/{number:06d}-{digest}.json"

    def _bytes(self, number: int) -> bytes:
        return bytes(self.folder.fs.cat_file(self.folder.part_path(number, self.kind)))

    def _rows(self, number: int) -> pa.Table:
        return formats.read(self.kind, self._bytes(number))
