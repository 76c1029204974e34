"""The rows of an output, read back."""

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import storage
from raybatch.column_types import table
from raybatch.errors import Refused
from raybatch.inputs import source
from raybatch.inputs.files import find_files
from raybatch.output.folder import Folder


def read_results(output: str) -> pa.Table:
    """The single file if it is there, and otherwise the parts so far."""
    folder = Folder(output)
    with folder.errors_as(Refused):
        plan = folder.plan()
        if plan is None or not (parts := folder.part_sizes()):
            raise Refused(f"No results can be seen at {output} from here. Is it on storage that both sides share?")
        paths = [folder.part_path(number, plan["format"]) for number in sorted(parts)]
        if folder.file and folder.is_finished():
            paths = [folder.file]
        if plan["format"] == "parquet":
            return pq.read_table(paths, filesystem=folder.fs, partitioning=None)
        # Arrow's own JSON reader would turn text into dates, and fail on a column of mixed types.
        scanned = source.scan([file for path in paths for file in find_files(storage.url_of(folder.fs, path))], ())
        return table([item.row for item in source.rows_of(scanned)], scanned.schema)
