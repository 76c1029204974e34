"""Finalizes a run. `_SUCCESS` is written only after a fresh check has found the output complete."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

from raybatch import storage
from raybatch.errors import JobFailed
from raybatch.inputs.files import InputFile
from raybatch.inputs.source import in_threads
from raybatch.output import overwriting
from raybatch.output.folder import Damaged, OutputFolder
from raybatch.output.part_log import PartLog
from raybatch.output.reader import write_single_file


class RowCounts(Protocol):
    """What `finalize` needs of a Checkpoint, or of its stand-in where the rows are only copied."""

    parts: PartLog
    rows: int
    this_attempt: Counter[str]

    @property
    def commonest_error(self) -> str | None: ...

    def check_error_rate(self) -> None: ...


@dataclass
class CopiedRows:
    """The RowCounts of rows that were copied from a finished run."""

    parts: PartLog
    rows: int
    this_attempt: Counter[str] = field(default_factory=Counter)
    commonest_error: str | None = None

    def check_error_rate(self) -> None:
        """Do nothing: the finished run has checked its own."""


def finalize(
    checkpoint: RowCounts, files: Sequence[InputFile] = (), clean_up: Callable[[], None] = lambda: None
) -> None:
    """Verify the committed rows, write the single file if there is one, and mark the output finished.

    The output is written even when too many rows failed, since it says why. `clean_up` is called once nothing stands in
    the way of the mark.
    """
    parts = checkpoint.parts
    folder = checkpoint.parts.folder
    with folder.errors_as(), unfinished_if_damaged(folder):
        overwriting.remove_superseded_files(folder, folder.plan())
        is_unchanged = folder.is_finished() and not checkpoint.this_attempt
        # Staged before the last check, so that whoever overwrites the run after that check finds the marker.
        marker = None if is_unchanged else folder.stage_success_marker(parts.run_id)
        parts.verify()
        if not is_unchanged:
            parts.widen()
        is_complete = parts.totals()["rows_done"] == checkpoint.rows
        if folder.file and is_complete:
            is_there = is_unchanged or (parts.has_single_file_record and storage.is_file(folder.fs, folder.file))
            if is_there and not parts.is_single_file_outdated:
                parts.verify_single_file()
            else:
                _write_file(parts)
        parts.store_hashes()
        checkpoint.check_error_rate()
        if not is_complete:
            cause = checkpoint.commonest_error
            raise JobFailed(f"No good row has shown the output's columns. The commonest error: {cause}")
        _refuse_a_changed_input(files)
        if marker:
            folder.check_owned_by(parts.run_id)
            clean_up()
            folder.mark_finished(marker)


def _write_file(parts: PartLog) -> None:
    """Write the single output file.

    Write it again if another driver has retried rows meanwhile, since this file may have replaced that driver's.
    """
    while True:
        write_single_file(parts)
        parts.verify()
        if not parts.is_single_file_outdated:
            return


def _refuse_a_changed_input(files: Sequence[InputFile]) -> None:
    for file, has_changed in zip(files, in_threads(file.has_changed for file in files), strict=True):
        if has_changed and file.kind.is_one_image:  # which an engine opens by itself, at some time
            raise JobFailed(f"The input changed during the run: {file.url}. Start again with --overwrite.")
        if has_changed:
            raise JobFailed(
                f"The input changed during the run: {file.url}. Every row is committed, and is of the input as it was. "
                "Restore that and rerun to finish, or start again with --overwrite."
            )


@contextmanager
def unfinished_if_damaged(folder: OutputFolder) -> Iterator[None]:
    """Mark the output unfinished if the block finds it damaged."""
    try:
        yield
    except Damaged:
        with suppress(OSError):
            folder.mark_unfinished()
        raise
