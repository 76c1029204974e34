"""A batch's output file and error file, from the parts that its run has committed."""

import json
from contextlib import suppress
from pathlib import Path

from raybatch import storage
from raybatch.column_types import to_json
from raybatch.errors import RaybatchError
from raybatch.inputs import source as inputs
from raybatch.openai_format import lines
from raybatch.output import positions
from raybatch.output.folder import Folder
from raybatch.output.parts import PartLog
from raybatch.runtime.progress import Counts


def request_counts(counts: Counts) -> dict[str, int]:
    return {"total": counts.total, "completed": counts.done - counts.failed, "failed": counts.failed}


def write(run: Path, source: str | None, output: Path, errors: Path, status: str) -> dict[str, int]:
    """Returns the counts. Each line of `source` that has no result gets an error that names `status`."""
    folder, counts = Folder(str(run)), {"total": 0, "completed": 0, "failed": 0}
    plan = folder.plan()
    log = PartLog(folder, plan.id if plan else "", "jsonl")
    parts = log.load().parts if plan else {}
    done = positions.Bitmap(plan.rows if plan else 0)
    fs, _ = storage.locate(str(output))
    with storage.replacing(fs, str(output)) as good, storage.replacing(fs, str(errors)) as bad:
        for number, part in parts.items():
            done.add(positions.decode(part.positions))
            for line in log.read(number).splitlines():
                is_good = json.loads(line)["error"] is None
                (good if is_good else bad).write(line.rstrip() + b"\n")
                counts["completed" if is_good else "failed"] += 1
        if source and status != "completed" and (plan or status != "failed"):
            finished = done.section(0, plan.rows) if plan else ()
            message = f"The batch {'was ' * (status == 'cancelled')}{status} before this request was answered."
            with suppress(
                RaybatchError, OSError
            ):  # with the input gone or changed, the answers so far are still worth having
                if plan:
                    scanned = inputs.Source(plan.input.files, plan.input.pieces, plan.input.arrow)
                    scanned.files[0].url = source  # the data folder may have moved
                else:
                    scanned = inputs.scan(inputs.files_of(source), ())
                for item in inputs.rows_of(scanned):
                    if item.position not in finished:
                        bad.write(to_json(lines.failed(item.row.get("custom_id"), message, f"batch_{status}")) + b"\n")
                        counts["failed"] += 1
    return counts | {"total": plan.rows if plan else counts["failed"]}
