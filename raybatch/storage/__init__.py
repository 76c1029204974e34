"""Files on a disk or an object store. Every call to a store goes through here, and so through one retry policy."""

from raybatch.storage.listing import glob, is_hidden, list_files
from raybatch.storage.locations import is_local, locate, url_of
from raybatch.storage.outages import (
    Outage,
    at_first_contact,
    hurry,
    outlasting_outages,
)
from raybatch.storage.reading import download, info, is_file, look, read, stamp_of
from raybatch.storage.writing import (
    TEMPORARY_PREFIX,
    copy_in,
    create,
    rejects_conditions,
    remove,
    rename_empty,
    replace,
    replacing,
    swap,
    upload,
)

__all__ = [
    "TEMPORARY_PREFIX",
    "Outage",
    "at_first_contact",
    "copy_in",
    "create",
    "download",
    "glob",
    "hurry",
    "info",
    "is_file",
    "is_hidden",
    "is_local",
    "list_files",
    "locate",
    "look",
    "outlasting_outages",
    "read",
    "rejects_conditions",
    "remove",
    "rename_empty",
    "replace",
    "replacing",
    "stamp_of",
    "swap",
    "upload",
    "url_of",
]
