"""Folders whose Parquet files include deleted and replaced rows. Only the table's own records say which count."""

import posixpath
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

from raybatch import storage
from raybatch.errors import Refused
from raybatch.inputs import delta_log
from raybatch.inputs.files import InputFile
from raybatch.inputs.listing import Listing, Reading

# For each kind of table, a folder of its own, and how the name of a file in that ends.
_MARKS = {
    "Delta": (delta_log.LOG, (".json", ".parquet")),
    "Iceberg": ("metadata", (".metadata.json", ".metadata.json.gz")),
    "Hudi": (".hoodie", ("hoodie.properties",)),
}
_OF_A_TABLE = (".parquet", ".orc", ".avro", ".metadata.json")


def files_of_a_table(listing: Listing, reading: Reading) -> list[InputFile] | None:
    """None for an input that is no such table, lies in none and holds none."""
    kind, root = _table_at(listing)
    if not kind:
        if reading.input_format == "delta":
            raise Refused(f"{listing.source} is no Delta table: it has no {delta_log.LOG} folder.")
        return None
    url = storage.url_of(listing.fs, root)
    if kind != "Delta":
        raise Refused(
            f"{url} is an Apache {kind} table, which raybatch does not read. Its Parquet files alone would give "
            "deleted and doubled rows. Export it as Parquet or as a Delta table."
        )
    if not PurePosixPath(listing.root).is_relative_to(root):
        raise Refused(f"{listing.source} holds the Delta table {url}. Give that as the input, or a glob without it.")
    if reading.input_format not in (None, "delta"):
        raise Refused(f"{url} is a Delta table, whose files alone may hold deleted rows. Give --input-format delta.")
    if reading.split:
        raise Refused(f"split cannot be honoured with the Delta table {url}. Use --where.")
    return delta_log.files_of(listing, root, reading)


def _table_at(listing: Listing) -> tuple[str | None, str]:
    data = [name for name in listing.entries if name.endswith(_OF_A_TABLE)]
    if listing.is_one_file or (listing.entries and not data) or listing.fs.protocol == "hf":
        return None, ""
    # A table is no partition's folder, and its files lie in partitions or at most one other folder.
    above = [each for each in map(str, PurePosixPath(listing.root).parents) if posixpath.basename(each) not in "."]
    above = [each for each in above if "=" not in posixpath.basename(each)][:2] if data else []
    within = {str(each) for name in data for each in PurePosixPath(name).parents[:-1] if "=" not in each.name}
    folders = [listing.root, *above, *(posixpath.join(listing.root, each) for each in sorted(within))]

    def is_marked(place: tuple[str, str]) -> bool:
        own, endings = _MARKS[place[0]]
        try:
            names = storage.list_files(listing.fs, posixpath.join(place[1], own), recursive=False)
        except OSError as error:
            if place[1] in above and isinstance(error.__context__, PermissionError):
                return False  # the user's rights may end with the input
            raise
        return any(name.endswith(endings) for name in names)

    places = [(kind, folder) for folder in folders for kind in _MARKS]
    with ThreadPoolExecutor(16) as pool:
        marked = [place for place, is_so in zip(places, pool.map(is_marked, places), strict=True) if is_so]
    return marked[0] if marked else (None, "")
