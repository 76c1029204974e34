"""Advises on a file that is refused, by guessing its format. No guess from its bytes decides how it is read."""

import re

from raybatch import registry
from raybatch.inputs import formats
from raybatch.inputs.files import InputFile, suffix_of

_HEAD_BYTES = 4096
_CONVERT = "Save it as Parquet, JSON lines or CSV."
# Each signature of a file's first bytes, what it shows, and either the input_format that reads that or other advice.
_CERTAIN_SIGNATURES = (
    (rb"PAR1", "Parquet", "parquet"),
    (rb"ARROW1|\xff\xff\xff\xff", "Arrow", "arrow"),
    (rb"PK.*opendocument\.spreadsheet", "an OpenDocument workbook", "Save it as .xlsx."),
    (rb"PK.*(xl/\w+\.bin|workbook\.bin)", "a binary Excel workbook", "Save it as .xlsx."),
    (rb"PK.*(word|ppt)/", "a Word or PowerPoint document", "Save it as text."),
    (rb"PK.*(xl/|\[Content_Types\]\.xml|docProps/)", "a workbook", "xlsx"),
    (rb"PK\x03\x04", "a zip archive", "Unpack it."),
    (rb"\xd0\xcf\x11\xe0", "an Excel 97 workbook, or one with a password", "Save it as .xlsx, with no password."),
    (rb"\x1f\x8b", "packed with gzip", "Add .gz to its name."),
    (rb"\x28\xb5\x2f\xfd", "packed with Zstandard", "Add .zst to its name."),
    (rb"BZh\d1AY|\xfd7zXZ", "packed with bzip2 or xz", "Unpack it."),
    (rb"ORC[\0-\x1f]|Obj\x01", "ORC or Avro", _CONVERT),
    (rb"SQLite format 3", "an SQLite database", _CONVERT),
    (rb"%PDF-", "a PDF", "documents"),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the file with git lfs pull."),
    (
        rb"(?i)\s*<(!doctype html|html)",
        "a web page",
        "A download may have failed. If not, give --input-format documents.",
    ),
    (rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', "JSON", "jsonl"),
)
_LIKELY_SIGNATURES = (
    (rb"[^\0\n]*\t[^\0\n]*\n\s*[^\0\n]*\t", "a table with tabs", "tsv"),
    (rb"(?!\s*[{\[])[^\0\n]*?([,;|])[^\0\n]*\n\s*[^\0\n]*\1", "a CSV", "csv"),
    (rb"(?!\s*[{\[])[^\0]+\Z", "plain text", "For a row from each line, give --input-format tsv --header text."),
)


def format_named(name: str) -> str | None:
    """Return the input_format that a name's suffix stands for."""
    kind = formats.by_suffix().get(suffix_of(name)[0])
    return kind if kind in registry.INPUT_FORMATS else None


def kind_named(name: str) -> formats.InputFormat | None:
    """Return the format that a name's suffix stands for."""
    return formats.by_name().get(formats.by_suffix().get(suffix_of(name)[0], ""))


def advice_on(file: InputFile, is_sure: bool = False) -> str:
    """Return sentences to append to a message, or none if the file seems to be what it is read as.

    With `is_sure`, a file that is read as CSV or JSON gets advice only from a signature that leaves no doubt.
    """
    try:
        with file.open() as stream:
            head = stream.read(_HEAD_BYTES)
    except Exception:  # the message has its cause already
        return ""
    is_a_table_of_text = file.format in ("csv", "jsonl", "array")
    signatures = _CERTAIN_SIGNATURES + (
        () if (is_sure and is_a_table_of_text) or file.format == "csv" else _LIKELY_SIGNATURES
    )
    what, remedy = next(
        ((what, remedy) for signature, what, remedy in signatures if re.match(signature, head, re.DOTALL)), ("", "")
    )
    if not what or registry.INPUT_FORMATS.get(remedy) == {"array": "jsonl", "delta": "parquet"}.get(
        file.format, file.format
    ):
        return ""
    return f" It seems to be {what}. " + (
        f"Give --input-format {remedy}." if remedy in registry.INPUT_FORMATS else remedy
    )
