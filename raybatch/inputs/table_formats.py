"""Reads Delta tables, and refuses Iceberg and Hudi tables.

The Parquet files of a table format include deleted and replaced rows. Only the table's own log says which count.
"""

import base64
import itertools
import json
import logging
import os
import posixpath
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from fsspec.utils import glob_translate
from numpy.typing import NDArray

from raybatch import storage
from raybatch.column_types import schema_from_text, schema_to_text
from raybatch.datatypes import Fields, Item, without_nulls
from raybatch.errors import NoRows, Refused, describe
from raybatch.inputs import columnar, parquet
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import FileStats, InputFormat, Split
from raybatch.inputs.listing import Listing, ReadOptions, natural_sort_key
from raybatch.inputs.passthrough import Projection
from raybatch.runtime.packages import require_for_files

log = logging.getLogger(__name__)

_DELTA_LOG = "_delta_log"
_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}
_START_AGAIN = "Start again with --overwrite; with --cache DIR, the answers that it has are not paid for twice."

# For each table format, its metadata folder and the suffixes of the files in it.
_MARKERS = {
    "Delta": (_DELTA_LOG, (".json", ".parquet")),
    "Iceberg": ("metadata", (".metadata.json", ".metadata.json.gz")),
    "Hudi": (".hoodie", ("hoodie.properties",)),
}
_TABLE_SUFFIXES = (".parquet", ".orc", ".avro", ".metadata.json")


def _delta_files(listing: Listing, root: str, options: ReadOptions) -> list[InputFile]:
    """Return the files of one version of a Delta table that the listing's folder or glob covers, oldest first.

    The listing becomes one of the table's folder.
    """
    table, url = _open_delta_table(listing.fs, root, options)
    _refuse_unknown_features(table, url)
    schema = _arrow_schema(json.loads(table.schema().to_json()), is_as_stored=False)
    is_mapped = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
    stored = _arrow_schema(json.loads(table.schema().to_json()), is_as_stored=is_mapped)
    common = {"pin": [table.metadata().id, str(table.version())], "schema": schema_to_text(schema)}
    common |= {"stored": schema_to_text(stored)} if is_mapped else {}

    covers = _covering(listing, root)
    prefix = f"{listing.root}/".removeprefix(f"{root}/")
    listing.root = root
    listing.entries = {prefix + name: each for name, each in listing.entries.items()}
    listing.companions += [_DELTA_LOG, *(name for name in listing.entries if name.endswith(".bin"))]
    actions = pa.table(table.get_add_actions())
    actions = actions.drop_columns([name for name in ("null_count", "min", "max") if name in actions.column_names])
    deleted = _deleted_rows(table)
    files = []
    for action in sorted(
        actions.to_pylist(), key=lambda each: (each["modification_time"], natural_sort_key(each["path"]))
    ):
        name = unquote(action["path"])
        if covers(name):
            file = _delta_file(listing, name, table.version(), is_resumed=options.pin()[0] == table.metadata().id)
            file.dialect = common | _file_dialect(action, schema, deleted.get(name), file.url)
            files.append(file)
    if not files and prefix and "=" not in prefix:
        raise Refused(
            f"{listing.source} lies within the Delta table {url}, whose log lists none of its files. Move it."
        )
    if not files:
        raise NoRows(f"The input has no rows: {listing.source} has none at version {table.version()}.", schema)
    begun = options.resumed_files()
    if (
        not is_mapped
        and not deleted
        and {(each.name, each.format) for each in begun} == {(each.name, "parquet") for each in files}
    ):  # a run that began on the table as a plain folder, which gave the right rows
        return listing.files(each.name for each in files)
    return files


def _covering(listing: Listing, root: str) -> Callable[[str], bool]:
    """Return a test of whether the input covers a name from the log. A listing lacks what is hidden or missing."""
    part = posixpath.relpath(listing.path, root)
    matches = re.compile(re.escape(part) if listing.path == listing.root else glob_translate(part)).fullmatch
    return lambda name: part == "." or any(matches(str(each)) for each in (name, *PurePosixPath(name).parents[:-1]))


def _open_delta_table(fs: storage.FileSystem, root: str, options: ReadOptions) -> tuple[Any, str]:
    """Return the table and its URL. A resumed run gets the version at which it began."""
    require_for_files("input", "delta", "deltalake")
    from deltalake import DeltaTable

    url = storage.url_of(fs, root)
    table = DeltaTable(url, storage_options=_s3_options(fs, root) if storage.is_s3(fs) else None)
    latest = table.version()
    (begun_on, begun_at) = options.pin()
    if not begun_at.isdecimal() or int(begun_at) >= latest:
        return table, url
    is_the_same = str(table.metadata().id) == begun_on
    try:
        table.load_as_version(int(begun_at))
    except Exception as error:
        if is_the_same:
            cause = f"This run began at version {begun_at} of {url}, which cannot be read any more"
            raise Refused(f"{cause} ({describe(error, 200)}). {_START_AGAIN}") from None
    if str(table.metadata().id) == begun_on:  # at that version, since some writes give a table a new id
        log.warning("%s is at version %d now. This run keeps version %s, at which it began.", url, latest, begun_at)
    else:
        table.load_as_version(latest)
    return table, url


def _s3_options(fs: storage.FileSystem, root: str) -> dict[str, str]:
    """Return the options for deltalake's own client, which follows no redirect to a bucket's region."""
    options = {"AWS_ALLOW_HTTP": "true", "max_retries": "30", "retry_timeout": "75s"}
    found = {"AWS_ENDPOINT_URL": storage.s3_endpoint(os.environ)}
    found["AWS_REGION"] = storage.bucket_region(fs, root) or os.environ.get("AWS_REGION") or fs.s3.meta.region_name
    if keys := storage.s3_credentials(fs):
        found |= {"AWS_ACCESS_KEY_ID": keys.access_key, "AWS_SECRET_ACCESS_KEY": keys.secret_key}
        found["AWS_SESSION_TOKEN"] = keys.token
    else:
        found["AWS_SKIP_SIGNATURE"] = "true"
    return options | without_nulls(found)


def _refuse_unknown_features(table: Any, url: str) -> None:
    unknown = sorted(set(table.protocol().reader_features or ()) - _FEATURES)
    if table.metadata().configuration.get("delta.columnMapping.mode") == "id":
        unknown.append("column mapping by id")
    if '"variant"' in json.dumps([each["type"] for each in json.loads(table.schema().to_json())["fields"]]):
        unknown.append("a variant column")
    if unknown:
        raise Refused(f"The Delta table {url} uses {' and '.join(unknown)}, which raybatch does not read.")


def _arrow_schema(delta_schema: Fields, is_as_stored: bool) -> pa.Schema:
    """Return a Delta schema as Arrow. Under column mapping, the files store other names, at every depth."""
    from deltalake import Schema

    def plain(part: Fields) -> Fields:
        if "metadata" not in part or "name" not in part:
            return part
        name = part["metadata"]["delta.columnMapping.physicalName"] if is_as_stored else part["name"]
        return part | {"name": name, "metadata": {}, "nullable": True}

    renamed = json.loads(json.dumps(delta_schema), object_hook=plain)
    return pa.schema(Schema.from_json(json.dumps(renamed)).to_arrow())


def _deleted_rows(table: Any) -> dict[str, NDArray[np.bool_]]:
    """Return a mask of the deleted rows for each file, by its name within the table. A mask may end early."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    home = unquote(table.table_uri).rstrip("/") + "/"
    return {
        unquote(path.as_py()).removeprefix(home): ~kept.values.to_numpy(zero_copy_only=False)
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
        for path, kept in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }


def _delta_file(listing: Listing, name: str, version: int, is_resumed: bool) -> InputFile:
    """Return the file that the log lists under this name, or refuse it if it is missing or outside the table."""
    if ":/" in name or name.startswith("/") or ".." in name.split("/"):
        raise Refused(f"The Delta table {listing.url()} is a shallow clone, whose files raybatch does not follow.")
    url = listing.url(name)
    if not (info := listing.entries.get(name) or storage.stat(*storage.locate(url))):
        advice = f" VACUUM may have removed it since this run began. {_START_AGAIN}" if is_resumed else ""
        raise Refused(f"Version {version} of the Delta table lists {url}, which is missing.{advice}")
    listing.entries[name] = info
    return InputFile(url, name, info["size"], storage.etag_of(info), "delta")


def _file_dialect(action: Fields, schema: pa.Schema, deleted: NDArray[np.bool_] | None, url: str) -> Fields:
    """Return a file's partition values and deleted rows, in the form that is stored with the file."""
    found: Fields = {}
    if values := action.get("partition"):
        row = pa.RecordBatch.from_pylist([values], pa.schema(map(schema.field, values)))
        found["partition"] = [list(values), _packed(row.serialize().to_pybytes())]
    count = (action.get("deletion_vector") or {}).get("cardinality") or 0
    if count != (0 if deleted is None else deleted.sum()):
        raise Refused(f"The deletion vector of {url} does not have the {count:,} rows that the table's log counts.")
    return found | ({"deleted": _packed(np.packbits(deleted).tobytes())} if count and deleted is not None else {})


def files_of_a_table(listing: Listing, options: ReadOptions) -> list[InputFile] | None:
    """Return the files of a Delta table, or None for an input that is no table, lies in none and holds none."""
    kind, root = _table_at(listing)
    if not kind:
        if options.input_format == "delta":
            raise Refused(f"{listing.source} is no Delta table: it has no {_DELTA_LOG} folder.")
        return None
    url = storage.url_of(listing.fs, root)
    if kind != "Delta":
        raise Refused(
            f"{url} is an Apache {kind} table, which raybatch does not read. Its Parquet files alone would give "
            "deleted and doubled rows. Export it as Parquet or as a Delta table."
        )
    if not PurePosixPath(listing.root).is_relative_to(root):
        raise Refused(f"{listing.source} holds the Delta table {url}. Give that as the input, or a glob without it.")
    if options.input_format not in (None, "delta"):
        raise Refused(f"{url} is a Delta table, whose files alone may hold deleted rows. Give --input-format delta.")
    if options.split:
        raise Refused(f"split cannot be honoured with the Delta table {url}. Use --where.")
    return _delta_files(listing, root, options)


def _table_at(listing: Listing) -> tuple[str | None, str]:
    """Return the format and the root folder of a table at, above or within the input, if there is one."""
    data = [name for name in listing.entries if name.endswith(_TABLE_SUFFIXES)]
    if listing.is_one_file or (listing.entries and not data) or listing.fs.protocol == "hf":
        return None, ""
    # A table is no partition's folder, and its files lie in partitions or at most one other folder.
    above = [each for each in map(str, PurePosixPath(listing.root).parents) if posixpath.basename(each) not in "."]
    above = [each for each in above if "=" not in posixpath.basename(each)][:2] if data else []
    within = {str(each) for name in data for each in PurePosixPath(name).parents[:-1] if "=" not in each.name}
    folders = [listing.root, *above, *(posixpath.join(listing.root, each) for each in sorted(within))]

    def is_marked(candidate: tuple[str, str]) -> bool:
        own, endings = _MARKERS[candidate[0]]
        try:
            names = storage.list_files(listing.fs, posixpath.join(candidate[1], own), recursive=False)
        except OSError as error:
            if candidate[1] in above and isinstance(error.__context__, PermissionError):
                return False  # the user's rights may end with the input
            raise
        return any(name.endswith(endings) for name in names)

    candidates = [(kind, folder) for folder in folders for kind in _MARKERS]
    with ThreadPoolExecutor(16) as pool:
        marked = [
            candidate for candidate, is_so in zip(candidates, pool.map(is_marked, candidates), strict=True) if is_so
        ]
    return marked[0] if marked else (None, "")


def _packed(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def _unpacked(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def _kept_rows(file: InputFile, count: int) -> NDArray[np.bool_]:
    """Return a mask of the file's stored rows that its deletion vector leaves."""
    return ~np.unpackbits(np.frombuffer(_unpacked(file.dialect["deleted"]), np.uint8), count=count).astype(bool)


def _scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    with parquet.open_input_file(file) as source:
        splits = parquet.row_groups(source)
    if "deleted" in file.dialect:
        starts = [0, *itertools.accumulate(split.rows for split in splits)]
        kept = _kept_rows(file, starts[-1])
        for split, (first, end) in zip(splits, itertools.pairwise(starts), strict=True):
            split.line = first
            split.rows = int(kept[first:end].sum())
    return columnar.stats_of(file, schema_from_text(file.dialect["schema"]), splits)


def _read(file: InputFile, split: Split, projection: Projection | None = None) -> Iterator[Item]:
    """Yield a split of a Delta table's file: its Parquet rows, less the deleted ones, with the table's columns."""
    schema = schema_from_text(file.dialect["schema"])
    with parquet.open_input_file(file) as source:
        batches = parquet.batches_of(file, source, split)
        if not split.selected:
            batches = columnar.coalesced(batches, source.schema_arrow)
        if "deleted" in file.dialect:
            batches = _without_deleted(batches, _kept_rows(file, source.metadata.num_rows)[split.line :])
        if split.selected:
            batches = columnar.coalesced(columnar.selected_rows(batches, split), source.schema_arrow)
        yield from columnar.split_items(
            file, split, _with_table_schema(batches, file, schema.names), schema, projection
        )


def _read_columns(file: InputFile, splits: list[Split], names: Collection[str]) -> Iterator[pa.Table]:
    stored_names = [stored.name for _, stored in _fields(file, names)]
    with parquet.open_input_file(file) as source:
        # The row groups between two splits have only deleted rows.
        batches = parquet.large_batches(file, source, list(range(splits[0].start, splits[-1].start + 1)), stored_names)
        if "deleted" in file.dialect:
            batches = _without_deleted(batches, _kept_rows(file, source.metadata.num_rows)[splits[0].line :])
        yield from _with_table_schema(batches, file, names) if names else batches


def _fields(file: InputFile, names: Collection[str]) -> list[tuple[pa.Field, pa.Field]]:
    """Return each of these columns as the table has it, and as its files store it."""
    schema = schema_from_text(file.dialect["schema"])
    stored = schema_from_text(file.dialect["stored"]) if "stored" in file.dialect else schema
    wanted = set(names)
    return [(field, as_stored) for field, as_stored in zip(schema, stored, strict=True) if field.name in wanted]


def _without_deleted(batches: Iterator[pa.RecordBatch], kept: NDArray[np.bool_]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if len(rest := batch.filter(kept[: len(batch)])):
            yield rest
        kept = kept[len(batch) :]


def _with_table_schema(
    batches: Iterator[pa.RecordBatch], file: InputFile, names: Collection[str]
) -> Iterator[pa.Table]:
    """Yield these columns of a file's batches with the table's names and types.

    A file lacks its partition's columns, and has the others as they were when it was written.
    """
    fields = _fields(file, names)
    schema = pa.schema(field for field, _ in fields)
    constants = {}
    if "partition" in file.dialect:
        keys, row = file.dialect["partition"]
        whole = schema_from_text(file.dialect["schema"])
        values = pa.ipc.read_record_batch(pa.py_buffer(_unpacked(row)), pa.schema(map(whole.field, keys)))
        constants = {key: values[key][0] for key in keys}

    def column(rows: pa.Table, field: pa.Field, as_stored: pa.Field) -> pa.Array:
        if field.name in constants:
            return pa.repeat(constants[field.name], len(rows))
        if as_stored.name not in rows.schema.names:
            return pa.nulls(len(rows), field.type)
        chunks = rows[as_stored.name].cast(as_stored.type).chunks
        return pa.chunked_array([chunk.view(field.type) for chunk in chunks], field.type)

    for rows in map(pa.table, batches):
        if rows.schema == schema and "stored" not in file.dialect and not constants:
            yield rows
        else:
            yield pa.table([column(rows, *each) for each in fields], schema=schema)


DELTA_FORMAT = InputFormat((), _scan, _read, read_projected=_read, read_columns=_read_columns, is_slow_to_scan=False)
