"""A run's committed rows, one part at a time, and which of their columns are the results."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.evaluation.answers import at
from raybatch.inputs.arrow_rows import Converter
from raybatch.output import formats, positions
from raybatch.output.folder import Damaged, Folder
from raybatch.output.parts import PartLog
from raybatch.output.records import Part, RunRecord
from raybatch.pipeline.names import generation_of
from raybatch.records import Row
from raybatch.tasks.batch_lines import is_batch_run

_ROWS_AT_ONCE = 256
Path = list[str]


@dataclass
class StoredRows:
    folder: Folder
    plan: RunRecord

    @cached_property
    def log(self) -> PartLog:
        return PartLog(self.folder, self.plan.id, self.plan.format).load(thorough=False)

    @property
    def parts(self) -> list[Part]:
        return list(self.log.parts.values())

    @cached_property
    def totals(self) -> Counter[str]:
        return self.log.totals()

    def _read(self, part: Part) -> tuple[Part, bytes]:
        """With its record as it is now, since --retry-failed may replace a part again and again."""
        while True:
            known = self.log.parts[part.number]
            try:
                return known, self.log.read(part.number)
            except Damaged:
                if self.log.load().parts.get(part.number, known).digest == known.digest:
                    raise

    def of_a_part(self, part: Part, paths: Iterable[Path]) -> Iterator[tuple[int, bool, Row]]:
        """Each row's position, whether it failed, and at least these of its values."""
        part, data = self._read(part)
        held = positions.decode(part.positions)
        if self.plan.format == "jsonl":
            rows = map(json.loads, data.rstrip().split(b"\n"))
        else:
            columns = [".".join(path) for path in paths if path]
            batches = pq.ParquetFile(pa.BufferReader(data)).iter_batches(_ROWS_AT_ONCE, columns=columns)
            rows = (row for batch in batches for row in batch.to_pylist())  # type: ignore[assignment]
        return zip(held.tolist(), np.isin(held, positions.decode(part.failed)).tolist(), rows, strict=True)

    def at(self, wanted: Iterable[int]) -> dict[int, Row]:
        """Whole, by position, as far as they are committed."""
        found, places = {}, np.fromiter(wanted, np.int64)
        for part in self.parts:
            held = positions.decode(part.positions)
            indices = np.flatnonzero(np.isin(held, places))
            start = 0
            for rows in formats.read_in_slices(self.plan.format, self._read(part)[1]) if len(indices) else ():
                for index in indices[(start <= indices) & (indices < start + len(rows))]:
                    [row] = Converter(rows.schema).rows(rows.slice(index - start, 1))
                    found[int(held[index])] = json.loads(row["line"]) if self.plan.format == "jsonl" else row
                if (start := start + len(rows)) > indices[-1]:
                    break
        return found

    @cached_property
    def typical(self) -> Row:
        """A row that has not failed, if there is one. All rows have the results' columns."""
        part = max(self.parts, key=lambda part: part.counts["rows_done"] > part.counts["rows_failed"])
        held = positions.decode(part.positions)
        position = int(held[np.isin(held, positions.decode(part.failed)).argmin()])
        return self.at([position])[position]

    @cached_property
    def results(self) -> dict[str, Path]:
        """The job's own columns. Those that postprocess passes on are the input's."""
        if name := self.plan.fingerprint.get("name"):
            return {each: [name, each] for each in self.typical[name]}
        if is_batch_run(self.plan.fingerprint):
            return {"error": ["error"]}
        kept = None if self.has_postprocess else self.plan.fingerprint.get("columns")
        given = set(map(str.casefold, self.plan.input.arrow.names if kept is None else kept))
        return {each: [each] for each in self.typical if each.casefold() not in given}

    @property
    def has_postprocess(self) -> bool:
        return bool(self.plan.fingerprint.get("hooks (postprocess)"))

    def path(self, result: str) -> Path:
        """Empty if the rows lack it. A result takes a prefix where the input had its name."""
        generation, column = max((generation_of(each, result), each) for each in ("", *self.results))
        return self.results[column] if generation else []

    def last_plain_result(self) -> Path:
        """Of postprocess or a predictor, which name their columns as they like, and mostly put an id first."""
        paths = [[name] for name in self.typical] * self.has_postprocess + list(self.results.values())
        return next((path for path in reversed(paths) if isinstance(at(self.typical, path), str | int | float)), [])
