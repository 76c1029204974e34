"""Files on a disk or an object store. Every call to a store goes through here, and so through one retry policy."""

from raybatch.storage.filesystems import (
    FileSystem,
    Outage,
    bucket_region,
    is_local,
    is_s3,
    job_retries,
    locate,
    s3_credentials,
    s3_endpoint,
    shorten_retries,
    startup_retries,
    url_of,
    with_retries,
)
from raybatch.storage.reading import (
    FileInfo,
    RangeReader,
    download,
    etag_of,
    glob,
    info,
    is_file,
    is_hidden,
    list_files,
    read,
    stat,
)
from raybatch.storage.writing import (
    TEMPORARY_PREFIX,
    compare_and_swap,
    copy_in,
    create,
    rejects_conditions,
    remove,
    remove_folder,
    rename_empty,
    replace,
    replacing,
    upload,
)
