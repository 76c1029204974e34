"""Writes a batch's results as the lines of its output and error files."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from raybatch import openai_format
from raybatch.column_types import to_json
from raybatch.datatypes import Row
from raybatch.errors import RaybatchError
from raybatch.inputs import jsonl
from raybatch.inputs import source as inputs
from raybatch.inputs.formats import Offsets
from raybatch.output import positions
from raybatch.output.folder import OutputFolder
from raybatch.output.part_log import PartLog
from raybatch.runtime.progress import Counts

NOT_RUN = "not_run"
_NOT_RUN_CODES = {f"batch_{ending}" for ending in ("cancelled", "expired", "failed")}
_FLAG_OF_A_RUN = re.compile(r" (For a row from each line, g|G)ive --input-format[^.]*\.")


def request_counts(counts: Counts) -> dict[str, int]:
    """Return a job's counts as OpenAI's request_counts."""
    return {"total": counts.total, "completed": counts.done - counts.failed, "failed": counts.failed}


@dataclass
class BatchInput:
    """A batch's input: where the server has it, and what the client calls it."""

    source: str | None  # None where it can no longer be reached
    name: str  # as the client knows it

    def named_in(self, message: str) -> str:
        """Return a message with the client's name for the input, and without advice that no client can follow."""
        if not self.source:
            return message
        whole, last = map(re.escape, (self.source, self.source.rpartition("/")[2]))
        named = re.sub(rf"{whole}|(?<!\S){last}(?=, (line|row|byte) )", lambda _: self.name, message)
        return _FLAG_OF_A_RUN.sub("", named)


class BatchResults:
    """The committed results in a batch's run folder."""

    def __init__(self, run: Path, given: BatchInput) -> None:
        self._folder = OutputFolder(str(run))
        self._input = given
        self._plan = self._folder.plan()

    def write(self, good: IO[bytes], bad: IO[bytes], ending: str | None = None) -> Counter[str]:
        """Write the answered lines to `good` and the failed ones to `bad`, and return their counts.

        Given an `ending`, such as "cancelled", each request without a result gets an error that names it.
        """
        plan = self._plan
        counts = Counter[str]()
        log = PartLog(self._folder, plan.id if plan else "", "jsonl")
        done = positions.Bitmap(plan.rows if plan else 0)
        for number, part in log.load().parts.items() if plan else ():
            done.add(held := positions.decode(part.positions))
            for position, line in zip(held.tolist(), log.read(number).splitlines(), strict=True):
                is_good = (row := json.loads(line))["error"] is None
                (good if is_good else bad).write(
                    (line.rstrip() if is_good else self._with_line_number(row, position)) + b"\n"
                )
                counts["completed" if is_good else "failed"] += 1
        if ending not in (None, "completed") and (plan or ending != "failed"):
            finished = done.section(0, plan.rows) if plan else ()
            message = f"The batch {'was ' * (ending == 'cancelled')}{ending} before this request was answered."
            with suppress(RaybatchError, OSError):  # with the input gone, the answers so far are still worth having
                for item in inputs.rows_of(self._scanned) if self._scanned else ():
                    if item.position not in finished:
                        error = openai_format.failed_line(item.row.get("custom_id"), message, f"batch_{ending}")
                        bad.write(to_json(error) + b"\n")
                        counts[NOT_RUN] += 1
        counts["total"] = plan.rows if plan else counts[NOT_RUN]
        return counts

    @cached_property
    def _scanned(self) -> inputs.Source | None:
        if not (source := self._input.source):
            return None
        if not self._plan:
            return inputs.scan(inputs.files_of(source), ())
        self._plan.input.files[0].url = source  # the data folder may have moved
        return inputs.Source(self._plan.input.files, self._plan.input.splits, self._plan.input.arrow)

    @cached_property
    def _line_numbers(self) -> Offsets | None:
        """The input's line number for each position. They differ, since blank lines are no rows."""
        with suppress(RaybatchError, OSError):
            if self._scanned and (file := self._scanned.files[0]).kind is jsonl.FORMAT:
                return np.fromiter(jsonl.line_numbers(file), np.int64)
        return None

    def _with_line_number(self, failed: Row, position: int) -> bytes:
        """Return a failed row as a JSON line whose message names its line of the input."""
        message = self._input.named_in(failed["error"]["message"])
        if not message.startswith(f"{self._input.name}, line ") and self._line_numbers is not None:
            message += f" ({self._input.name}, line {self._line_numbers[position]})"
        return to_json(failed | {"error": failed["error"] | {"message": message}})


def count_not_run(errors: Path) -> int:
    """Count the requests in an error file that never ran."""
    with suppress(FileNotFoundError), errors.open("rb") as lines:
        return sum(json.loads(line)["error"]["code"] in _NOT_RUN_CODES for line in lines)
    return 0
