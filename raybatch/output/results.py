"""The rows of an output, read back."""

import pyarrow as pa

from raybatch import storage
from raybatch.column_types import table
from raybatch.errors import Refused
from raybatch.inputs import source
from raybatch.inputs.files import InputFile, describe_file
from raybatch.output import formats
from raybatch.output.folder import Folder
from raybatch.output.parts import PartLog


def result_files(folder: Folder) -> list[InputFile]:
    """The single file if it is there, and otherwise the parts so far: nothing stray, damaged or of an older run."""
    with folder.errors_as(Refused):
        plan = folder.plan()
        parts = PartLog(folder, plan.id, plan.format).load() if plan else None
        if not (parts and parts.parts):
            raise Refused(f"No results can be seen at {folder.url} from here. Is it on storage that both sides share?")
        paths = [folder.file] if folder.file and folder.is_finished() else map(parts.path, sorted(parts.parts))
        return [
            describe_file(storage.url_of(folder.fs, path), path.rpartition("/")[2], storage.info(folder.fs, path))
            for path in paths
        ]


def read_results(output: str) -> pa.Table:
    folder = Folder(output)
    files = result_files(folder)
    if files[0].format == "parquet":
        with folder.errors_as(Refused):
            return pa.concat_tables(formats.read("parquet", storage.read(*storage.locate(each.url))) for each in files)
    # Arrow's own JSON reader would turn text into dates, and fail on a column of mixed types.
    scanned = source.scan(files, ())
    return table([item.row for item in source.rows_of(scanned)], scanned.schema)
