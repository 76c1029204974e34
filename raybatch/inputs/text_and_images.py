"""Reads a whole text, Markdown or image file as one row. An image's folder is often its class."""

import io
import posixpath
from collections.abc import Collection, Iterator

from raybatch.datatypes import Item
from raybatch.inputs.files import InputChanged, InputFile
from raybatch.inputs.formats import MAX_LINE_BYTES, FileStats, InputFormat, Split


def scan_text(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    return FileStats([Split(0, 1, file.size)], shapes=dict.fromkeys(("name", "folder", "text"), "string"))


def text_item(file: InputFile, split: Split, text: str | None, error: str | None = None) -> Item:
    """Return the row of a file that is one text. `error` says why it has none, and follows the file's name."""
    row = {"name": file.name, "folder": posixpath.dirname(file.name), "text": text}
    return Item(split.position, row, error=error and f"{file.name} {error}")


def _read_text(file: InputFile, split: Split) -> Iterator[Item]:
    text = error = None
    with file.open() as stream:
        data = stream.read(MAX_LINE_BYTES + 1)
    if len(data) > MAX_LINE_BYTES:
        error = f"is larger than the limit of {MAX_LINE_BYTES >> 20} MiB."
    else:
        try:
            text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
        except UnicodeDecodeError:
            error = "is not UTF-8 text."
    yield text_item(file, split, text, error)


TEXT_FORMAT = InputFormat(
    (".txt", ".md", ".markdown"), scan_text, _read_text, is_slow_to_scan=False, is_one_row=True, rank=4
)


def _scan_image(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    return FileStats([Split(0, 1, len(file.url))], shapes=dict.fromkeys(("name", "folder", "image"), "string"))


def _read_image(file: InputFile, split: Split) -> Iterator[Item]:
    if file.digest and file.has_changed():
        raise InputChanged(file.url)
    yield Item(split.position, {"name": file.name, "folder": posixpath.dirname(file.name), "image": file.url})


_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
IMAGE_FORMAT = InputFormat(
    _IMAGE_SUFFIXES, _scan_image, _read_image, is_one_row=True, is_one_image=True, may_be_compressed=False, rank=1
)
