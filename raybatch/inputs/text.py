"""A text or Markdown file as one row."""

import io
import posixpath
from collections.abc import Collection, Iterator

from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import MAX_LINE_BYTES, FileStats, Format, Piece
from raybatch.records import Item


def _scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    return FileStats([Piece(0, 1, file.size)], shapes=dict.fromkeys(("name", "folder", "text"), "string"))


def _read(file: InputFile, piece: Piece) -> Iterator[Item]:
    item = Item(piece.position, {"name": file.name, "folder": posixpath.dirname(file.name), "text": None})
    with file.open() as stream:
        data = stream.read(MAX_LINE_BYTES + 1)
    if len(data) > MAX_LINE_BYTES:
        item.error = f"{file.name} is larger than the limit of {MAX_LINE_BYTES >> 20} MiB."
    else:
        try:
            item.row["text"] = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
        except UnicodeDecodeError:
            item.error = f"{file.name} is not UTF-8 text."
    yield item


FORMAT = Format((".txt", ".md", ".markdown"), _scan, _read, is_slow_to_scan=False, is_one_row=True, rank=4)
