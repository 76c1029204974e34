"""Finds the files that an input names, and decides in which format each is read."""

import logging
import posixpath
import re
from collections.abc import Iterator
from functools import partial

from raybatch import registry, storage
from raybatch.errors import NoRows, Refused, refusing
from raybatch.inputs import format_advice, table_formats
from raybatch.inputs.files import InputFile, suffix_of
from raybatch.inputs.huggingface import dataset_files, pin_to_commit
from raybatch.inputs.listing import SKIPS_NO_DATA, Listing, ReadOptions

log = logging.getLogger(__name__)

_README_OR_LICENSE = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?", re.IGNORECASE)
# Code, settings, checksums, logs and backups, which may lie beside the data.
_NO_DATA = (
    *(".py", ".pyc", ".ipynb", ".sh", ".sql", ".jinja", ".j2", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".cff"),
    *(".crc", ".md5", ".sha256", ".log", ".lock", ".bak", ".tmp", "~"),
)
_HEAD_BYTES = 1 << 16
_DEFAULT_OPTIONS = ReadOptions()

# The names that a run writes into its output.
_PLAN = "_raybatch/plan.json"
_SUCCESS = "_SUCCESS"
_RECORDS = re.compile(r"(.*?/(?:_raybatch|\.[^/]+\.raybatch))(?:/|$)")
_PART = re.compile(r"part-\d{6,}\.(parquet|jsonl)")
_FIRST_PARTS = ("part-000000.parquet", "part-000000.jsonl")
_READ_ONLY_PROTOCOLS = ("http://", "https://", "hf://")


def find_files(source: str, options: ReadOptions = _DEFAULT_OPTIONS) -> list[InputFile]:
    """Return an input's files, in the order in which their rows are numbered."""
    return find(source, options)[1]


def find(source: str, options: ReadOptions = _DEFAULT_OPTIONS) -> tuple[Listing, list[InputFile]]:
    """Return an input's listing, and the files in it that hold its rows."""
    with refusing(f"Cannot read the input {source}"):
        location, pin = pin_to_commit(source, options)
        listing = Listing.at(location)
        _refuse_unfinished_output(listing)
        files = table_formats.files_of_a_table(listing, options)
        if files is None:
            _add_underscored_documents(listing, options)
            _refuse_nothing(listing)
            files = dataset_files(listing, options, lambda found: _readable(listing, found, options))
            if not any(file.size for file in files):
                raise NoRows(f"The input has no rows: {source} is empty.")
            files = [file for file in files if file.size or file.kind.is_one_row]
    for file in files:
        file.dialect |= pin
    if not options.is_of_an_earlier_release:
        files[0].dialect[SKIPS_NO_DATA] = True
    _pass_on_options(files, options)
    return listing, files


def _add_underscored_documents(listing: Listing, options: ReadOptions) -> None:
    """Add such files as `_posts/a.md` and a camera's `_DSC0001.jpg`. Only among tables does `_` mean hidden."""

    def is_a_document(name: str) -> bool:
        return bool((kind := format_advice.kind_named(name)) and kind.is_one_row)

    def is_wanted(suffixes: set[str], name: str) -> bool:
        # Beside Markdown, the pages in `_build/` or `_layouts/` are a site's own output and templates.
        is_parsed = (kind := format_advice.kind_named(name)) and kind.is_parsed
        return is_a_document(name) and (not is_parsed or not suffixes or suffix_of(name)[0] in suffixes)

    if listing.hidden and not options.is_of_an_earlier_release:
        has_tables = any(format_advice.kind_named(name) and not is_a_document(name) for name in listing.entries)
        if options.input_format in ("text", "documents", "image") or not has_tables:
            suffixes = {suffix_of(name)[0] for name in listing.entries if is_a_document(name)}
            listing.add_underscored(partial(is_wanted, suffixes))


def _refuse_nothing(listing: Listing) -> None:
    """Refuse an input with no files.

    On S3, a folder with no files does not exist. A mistyped file or bucket is never taken for an empty folder.
    """
    if not listing.entries:
        fs = listing.fs
        is_a_file = listing.root == listing.path and format_advice.format_named(listing.path)
        home = listing.root.partition("/")[0] if storage.is_s3(fs) and not is_a_file else listing.root
        try:
            is_there = storage.stat(fs, home)
        except PermissionError:
            is_there = None
        raise (NoRows if is_there else Refused)(f"The input {listing.source} does not exist, or holds no files.")


def _readable(listing: Listing, found: list[InputFile], options: ReadOptions) -> list[InputFile]:
    """Return the files that are of the input's format. Warn of the others, or refuse them if they may be data."""
    given = options.input_format
    for file in found:
        # Under another format, a web page is a file of no known kind.
        if file.format == "documents" and (options.is_of_an_earlier_release or given not in (None, "documents")):
            file.format = ""
        # Without an extension it may stand for a folder, as on a share that is not mounted.
        is_lost = listing.entries[file.name]["type"] == "lost"
        if is_lost and ((file.format and not _is_readme_or_license(file)) or not posixpath.splitext(file.name)[1]):
            raise Refused(f"Cannot read the input {file.url}: it is a link to something that is not there.")
    found = [file for file in found if not posixpath.basename(file.name).startswith("~$")] or found  # Office's locks
    is_meant = listing.is_one_file or given in ("text", "documents")
    data = [file for file in found if not _is_readme_or_license(file)] or (found if is_meant else [])
    if not any(file.size for file in data):
        raise NoRows(f"The input has no rows: {listing.source} is empty.")
    taken = _of_the_format(data, given) if given else _of_the_likeliest_format(listing, data)
    names = {file.name for file in taken}
    if skipped := [file for file in data if file.name not in names and file.size]:
        if not (given or options.is_of_an_earlier_release):
            _refuse_to_skip_data(listing, taken, skipped, options)
        way = (
            f" --input-format {kind} reads those instead."
            if (kind := format_advice.format_named(skipped[0].name))
            else ""
        )
        log.warning("Skipping %d file(s) of another format, such as %s.%s", len(skipped), skipped[0].name, way)
    if given == "documents" or any(file.format == "text" for file in taken):  # then a README is one more row
        taken = [file for file in found if file.name in names or file.format == "text"]
    return taken


def _refuse_to_skip_data(
    listing: Listing, taken: list[InputFile], skipped: list[InputFile], options: ReadOptions
) -> None:
    data = [file for file in skipped if not file.name.lower().endswith(_NO_DATA)]
    images = [file for file in data if file.format and file.kind.is_one_image]
    if images and (options.image_column or _mention_images(taken, images)):
        data = [file for file in data if not (file.format and file.kind.is_one_image)]
    if data:
        kinds = dict.fromkeys(filter(None, (format_advice.format_named(file.name) for file in (*taken, *data))))
        if "documents" in kinds:  # which takes the text files too
            kinds.pop("text", None)
        flags = " or ".join(f"--input-format {kind}" for kind in kinds)
        raise Refused(
            f"{listing.source} holds files of several formats, such as {taken[0].name} and {data[0].name}. "
            f"Choose the ones to read with {flags}, or with a glob."
        )


def _mention_images(tables: list[InputFile], images: list[InputFile]) -> bool:
    """Return whether the images belong to the rows of these tables, as they do to a `metadata.jsonl`."""
    names = {posixpath.basename(image.name) for image in images}
    for table in tables:
        with table.open() as stream:
            head = stream.read(_HEAD_BYTES).decode(errors="replace")
        is_a_manifest = table.name.lower().endswith(".json") and head.lstrip().startswith("{")
        if not is_a_manifest and not names.isdisjoint(re.split(r"""["',;|/\\\t\r\n]""", head)):
            return True
    return False


def _is_readme_or_license(file: InputFile) -> bool:
    return bool(_README_OR_LICENSE.fullmatch(posixpath.basename(file.name)))


def _of_the_format(files: list[InputFile], given: str) -> list[InputFile]:
    """Return the files whose names show this format, or else those whose names show none, or else all."""
    kind = registry.INPUT_FORMATS[given]
    named = [file for file in files if file.format == kind or (kind, file.format) == ("documents", "text")]
    unnamed = [file for file in files if not file.format or suffix_of(file.name)[0] == ".txt"]
    taken = named or (unnamed if any(file.size for file in unnamed) else files)
    for file in taken:
        file.format = file.format if named else kind
        file.dialect |= {"is_tsv": given == "tsv"} if kind == "csv" else {}
    return taken


def _of_the_likeliest_format(listing: Listing, files: list[InputFile]) -> list[InputFile]:
    """Return the files of the lowest-ranked formats that their names show, or refuse the input."""
    known = [file for file in files if file.format]
    # An empty table does not hide another, but it does hide the images or notes beside it.
    with_rows = [file for file in known if file.size and not file.kind.is_one_row]
    first = min((file.kind.rank for file in with_rows or known), default=0)
    taken = [file for file in known if file.kind.rank == first]
    unknown = [file for file in files if not file.format and file.size]
    if unknown and not any(file.size for file in taken):
        taken = []
    elif taken and all(file.format == "text" for file in taken):
        # Notes often lie beside data, and one .txt may well be a table.
        is_a_lone_txt = listing.is_one_file and ".txt" in taken[0].name.lower()
        taken = [] if is_a_lone_txt or len(unknown) >= len(taken) else taken
    if not taken:
        file = max(unknown or files, key=lambda each: each.size)
        advice = (
            format_advice.advice_on(file) or f" Give --input-format, as one of {', '.join(registry.INPUT_FORMATS)}."
        )
        if any(each.format == "text" for each in files):
            advice += " --input-format text makes one row of each text file."
        raise Refused(f"Cannot tell the format of {file.url} from its name.{advice}")
    return taken


def _pass_on_options(files: list[InputFile], options: ReadOptions) -> None:
    """Put the job's header, sheet and quoting into the dialect of each file whose format takes them."""
    for name in ("header", "sheet", "quoting"):
        if value := getattr(options, name):
            takers = [file for file in files if name in file.kind.options]
            if not takers and name != "quoting":
                raise Refused(f"{name} cannot be honoured with {files[0].url}, which is read as {files[0].format}.")
            for file in takers:
                file.dialect[name] = value


def _refuse_unfinished_output(listing: Listing) -> None:
    """Refuse an input that is, holds or lies in the output of a run that has not finished."""
    if listing.source.startswith(_READ_ONLY_PROTOCOLS):
        return
    for output, folder in sorted(set(_outputs_in(listing))):
        if _was_unfinished(listing, output, folder):
            url = storage.url_of(listing.fs, output)
            raise Refused(
                f"The input {listing.source} would lack rows: the run at {url} is not finished. "
                f"Finish that run first; `raybatch status {url}` says how far it is."
            )


def _outputs_in(listing: Listing) -> Iterator[tuple[str, str]]:
    """Yield the outputs that the input may take rows from, each with the folder of its records."""
    parent, name = posixpath.split(listing.path)
    if listing.is_one_file or not listing.entries:
        if name.lower().endswith(registry.OUTPUT_SUFFIXES):
            yield listing.path, posixpath.join(parent, f".{name}.raybatch")
        if _PART.fullmatch(name):
            yield parent, parent
    records = {found[1] for name in listing.hidden if (found := _RECORDS.match(f"/{name}"))}
    with_files = {posixpath.dirname(name) for name in listing.entries} if records else set()
    for path in records:
        folder, own = posixpath.split(path.removeprefix("/"))
        if storage.is_hidden(folder):
            continue
        if own.startswith("."):
            file = posixpath.join(folder, own.removeprefix(".").removesuffix(".raybatch"))
            if listing.covers(file) and not storage.is_hidden(file):
                yield listing.path_of(file), listing.path_of(posixpath.join(folder, own))
        elif folder in with_files or any(listing.covers(posixpath.join(folder, part)) for part in _FIRST_PARTS):
            yield listing.path_of(folder), listing.path_of(folder)


def _was_unfinished(listing: Listing, output: str, folder: str) -> bool:
    """Return whether a run had begun and not finished when the input was listed, even if it has finished since."""
    fs = listing.fs
    success = posixpath.join(folder, _SUCCESS)
    is_a_listed_folder = output == folder and not listing.is_one_file and bool(listing.entries)
    if is_a_listed_folder and posixpath.relpath(success, listing.root) in listing.hidden:
        return False
    try:
        has_a_plan = storage.stat(fs, posixpath.join(folder, _PLAN))
    except PermissionError:  # the user's rights may end with the input's own files
        return False
    return bool(has_a_plan) and (is_a_listed_folder or not storage.stat(fs, success))
