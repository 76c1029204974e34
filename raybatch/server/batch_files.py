"""A batch's files: an input that lies below a root which the operator has listed, and the output and error files."""

import json
import os
from contextlib import suppress
from pathlib import Path

from raybatch import storage
from raybatch.column_types import to_json
from raybatch.errors import RaybatchError, describe
from raybatch.inputs import source as inputs
from raybatch.openai_format import replies
from raybatch.output import positions
from raybatch.output.folder import Folder
from raybatch.output.parts import PartLog
from raybatch.runtime.progress import Counts
from raybatch.server.exchange import ApiError


def request_counts(counts: Counts) -> dict[str, int]:
    return {"total": counts.total, "completed": counts.done - counts.failed, "failed": counts.failed}


def write_results(run: Path, source: str | None, output: Path, errors: Path, status: str) -> dict[str, int]:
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
                        error = replies.failed_line(item.row.get("custom_id"), message, f"batch_{status}")
                        bad.write(to_json(error) + b"\n")
                        counts["failed"] += 1
    return counts | {"total": plan.rows if plan else counts["failed"]}


def is_elsewhere(input_file_id: str) -> bool:
    return "/" in input_file_id


def check_input(given: str, roots: list[str]) -> str:
    """The file's real place. Nothing outside the roots is opened, so a refusal does not tell what is there."""
    # fsspec reads "::" as a chain of file systems, and some stores resolve "..".
    is_plain = given.isprintable() and "::" not in given and ".." not in given.split("/")
    url = _real(given) if is_plain and ("://" in given or os.path.isabs(given)) else ""
    if not url.startswith(tuple(f"{_real(root).rstrip('/')}/" for root in roots)):
        raise ApiError(403, "That input is not below a root that the operator has listed.", param="input_file_id")
    try:
        fs, path = storage.locate(url)
        is_file = storage.info(fs, path)["type"] == "file"
    except FileNotFoundError:
        is_file = False
    except Exception as error:
        raise ApiError(503, f"Cannot read {given}: {describe(error)}", param="input_file_id") from None
    if not is_file:
        raise ApiError(404, f"There is no file {given}.", "not_found", "input_file_id")
    return url


def _real(place: str) -> str:
    return place if "://" in place else os.path.realpath(os.path.expanduser(place))
