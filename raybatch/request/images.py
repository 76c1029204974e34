"""Finds, reads and decodes a row's image from a path, a URL or bytes. A bad image is its row's error."""

import base64
import io
import os
import posixpath
import time
import urllib.request
from contextlib import suppress
from typing import TYPE_CHECKING

from raybatch import storage
from raybatch.column_types import as_text
from raybatch.errors import JobFailed, RowError, describe
from raybatch.runtime.credentials import scrub_urls

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 32 << 20
MAX_PIXELS = 50_000_000
WEB_SCHEMES = ("http://", "https://")
_FETCH_SECONDS = 30
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_PLAIN_MODES = ("RGB", "L", "P", "1", "CMYK")


def reference(value: object) -> str | bytes:
    """Return a cell's image as a path, a URL or bytes.

    Hugging Face's datasets keep an image as a struct of its bytes and its path.
    """
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("url") or value.get("path")
    if isinstance(value, bytes) and isinstance(text := as_text(value), str) and _looks_like_a_path(text):
        value = text
    if not (isinstance(value, str | bytes) and value):
        raise RowError("The row has no image: it must be a path, a URL or bytes.")
    return value


def _looks_like_a_path(text: str) -> bool:
    """True if a value in a column of plain binary looks like a path or a URL."""
    return text.isprintable() and ("/" in text or "." in text)


def load(source: str | bytes) -> "Image":
    """Return the image at a path or a URL, or in these bytes, decoded to RGB."""
    return _decode(read(source), source)


def as_url(source: str | bytes) -> str:
    """Return a URL that another server can take, and that shows its model the image as a viewer would."""
    if isinstance(source, str) and source.startswith(WEB_SCHEMES):
        return source
    if isinstance(source, str) and source.startswith("data:"):
        with suppress(RowError):  # the server may know more formats
            return as_url(read(source))
        return source
    image = _decode(data := read(source), source)
    if not (kind := image.info["type"]):
        image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        kind = "image/png"
        data = buffer.getvalue()
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def read(source: str | bytes, follow_redirects: bool = True) -> bytes:
    """Return an image's bytes. An outage of its store fails the job, and any other failure its row."""
    try:
        if isinstance(source, bytes):
            data = source
        elif source.startswith("data:"):
            data = base64.b64decode(source.partition(",")[2])
        elif source.startswith(WEB_SCHEMES):
            data = _fetch(source, follow_redirects)
        else:
            fs, path = storage.locate(source)
            data = storage.read(fs, path, 0, MAX_BYTES + 1)
    except storage.Outage as error:  # which is no fault of the row
        raise JobFailed(f"Cannot read {_describe_source(source)}: {error}") from None
    except Exception as error:
        raise RowError(f"Cannot read {_describe_source(source)}: {describe(error, 200)}") from None
    if len(data) > MAX_BYTES:
        raise RowError(f"Cannot use {_describe_source(source)}: it is larger than the limit of {MAX_BYTES >> 20} MiB.")
    return bytes(data)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Makes a redirect an error."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None


def _fetch(url: str, follow_redirects: bool) -> bytes:
    opener = urllib.request.build_opener(*() if follow_redirects else [_NoRedirects])
    data = bytearray()
    deadline = time.monotonic() + _FETCH_SECONDS
    with opener.open(url, timeout=_FETCH_SECONDS) as reply:
        while len(data) <= MAX_BYTES and (chunk := reply.read1(1 << 20)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took more than {_FETCH_SECONDS} s")
            data += chunk
    return bytes(data)


def _decode(data: bytes, source: str | bytes) -> "Image":
    """Return an image in RGB. Its `info` has the MIME type under which the bytes can be sent on unchanged, if any."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        opened = Image.open(io.BytesIO(data), formats=_FORMATS)
        if opened.width * opened.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image = _to_rgb(ImageOps.exif_transpose(opened))
    except Image.DecompressionBombError:
        raise RowError(
            f"Cannot use {_describe_source(source)}: it has more than the limit of {MAX_PIXELS:,} pixels."
        ) from None
    except Exception as error:
        cause = f"it is none of {', '.join(_FORMATS)}" if isinstance(error, UnidentifiedImageError) else describe(error)
        raise RowError(f"Cannot read {_describe_source(source)}: {cause}.") from None
    is_plain = opened.format not in ("BMP", "TIFF") and opened.mode in _PLAIN_MODES and not opened.has_transparency_data
    image.info = {"type": opened.get_format_mimetype() if is_plain else None}  # in which its bytes can be sent on
    return image


def _to_rgb(image: "Image") -> "Image":
    """Convert an image to RGB as a viewer shows it.

    Pillow's own conversion drops transparency, which leaves black, and clips 16 bits to white.
    """
    import numpy as np
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32))
        tops = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535, values.max())
        full = next(top for top in tops if top >= values.max())
        is_clear = values == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, (values * (255 / full)).round().clip(0, 255)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _describe_source(source: str | bytes) -> str:
    is_named = isinstance(source, str) and not source.startswith("data:")
    return f"the image {str(source).partition('?')[0]:.200}" if is_named else "the image"  # a query may hold a key


class ImagePathResolver:
    """Resolves one input's image paths. A table in memory and a processor's dataset have no `input_folder`."""

    def __init__(self, input_folder: str) -> None:
        self._root = input_folder
        self._starts: dict[str, str] = {}  # on a store, where the paths of each folder's rows were found to start

    def resolve(self, image: str | bytes, row_folder: str, is_confined: bool) -> str | bytes:
        """Return the image with an absolute path. A path that `is_confined` must lie below the input's folder.

        A relative path starts at the row's own file, or else at the input's folder, or else in the current one.
        """
        if isinstance(image, bytes) or image.startswith((*WEB_SCHEMES, "data:")):
            return image
        path = image.removeprefix("file://")
        found = _join(self._base_folder(path, row_folder, is_confined), path)
        if is_confined and not (self._root and _is_below(found, self._root)):
            raise RowError(
                f"A row's messages cannot name the image {image:.200}, which is not below the input's folder "
                f"({self._root or 'this input has none'}). Give it as a data URL, or in an --image-column."
            )
        if found.startswith(WEB_SCHEMES) and scrub_urls(self._root) != self._root:  # an endpoint would get the password
            raise RowError(f"The image {image:.200} needs a whole URL, since that of the input holds a password.")
        return found

    def _base_folder(self, path: str, row_folder: str, is_confined: bool) -> str:
        """Return the folder at which a row's relative path starts."""
        own = posixpath.join(self._root, row_folder)
        if "://" not in self._root:
            starts = (own, self._root) if is_confined else (own, self._root, "")
            return next((start for start in starts if os.path.exists(_join(start, path))), own)
        if not row_folder or os.path.isabs(path) or "://" in path:
            return own
        if row_folder not in self._starts:  # a look at a store is too slow for every row
            for start in (own, self._root):
                candidate = _join(start, path)
                if _is_below(candidate, self._root) and storage.is_file(*storage.locate(candidate)):
                    self._starts[row_folder] = start
                    break
        return self._starts.get(row_folder, own)


def _join(start: str, path: str) -> str:
    if "://" in path:
        return path
    scheme, mark, folder = start.partition("://")
    if os.path.isabs(path) or not mark:
        return os.path.abspath(os.path.join(start, path))
    host, _, folder = folder.partition("/")
    return f"{scheme}://{host}{posixpath.normpath(posixpath.join('/', folder, path))}"


def _is_below(candidate: str, folder: str) -> bool:
    """True if a path lies within a folder.

    On a disk, a link counts as what it leads to. fsspec reads what follows :: as another URL.
    """
    if "://" in candidate or "://" in folder:
        is_plain = "::" not in candidate and ".." not in candidate.split("/")
        return "://" in folder and is_plain and candidate.startswith(posixpath.join(folder, ""))
    return os.path.realpath(candidate).startswith(os.path.join(os.path.realpath(folder), ""))
