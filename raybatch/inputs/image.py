"""An image as one row. Its folder is often its class."""

import posixpath
from collections.abc import Collection, Iterator

from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import FileStats, Format, Piece
from raybatch.inputs.steady import InputChanged
from raybatch.records import Item


def _scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    return FileStats([Piece(0, 1, len(file.url))], shapes=dict.fromkeys(("name", "folder", "image"), "string"))


def _read(file: InputFile, piece: Piece) -> Iterator[Item]:
    if file.digest and file.has_changed():
        raise InputChanged(file.url)
    yield Item(piece.position, {"name": file.name, "folder": posixpath.dirname(file.name), "image": file.url})


_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
FORMAT = Format(_SUFFIXES, _scan, _read, is_one_row=True, is_one_image=True, may_be_packed=False, rank=1)
