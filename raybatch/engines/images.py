"""An image from a path, a URL or bytes. Whatever is wrong with one is its row's error."""

import base64
import io
import time
import urllib.request
from typing import TYPE_CHECKING, Any

from raybatch import storage
from raybatch.errors import RowError, describe

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 32 << 20
MAX_PIXELS = 50_000_000
WEB = ("http://", "https://")
_FETCH_SECONDS = 30
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


def reference(value: Any) -> str | bytes:
    """Hugging Face's datasets keep an image as a struct of its bytes and its path."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("url") or value.get("path")
    if not (isinstance(value, str | bytes) and value):
        raise RowError("The row has no image: it must be a path, a URL or bytes.")
    return value


def load(source: str | bytes) -> "Image":
    return _decoded(read(source), source)


def as_url(source: str | bytes) -> str:
    """What another server can take."""
    if isinstance(source, str) and source.startswith((*WEB, "data:")):
        return source
    data = read(source)
    kind = _decoded(data, source).info["type"]
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def read(source: str | bytes, follow_redirects: bool = True) -> bytes:
    try:
        if isinstance(source, bytes):
            data = source
        elif source.startswith("data:"):
            data = base64.b64decode(source.partition(",")[2])
        elif source.startswith(WEB):
            data = _fetch(source, follow_redirects)
        else:
            fs, path = storage.locate(source)
            data = fs.cat_file(path, start=0, end=MAX_BYTES + 1)
    except Exception as error:
        raise RowError(f"Cannot read {_name(source)}: {describe(error, 200)}") from None
    if len(data) > MAX_BYTES:
        raise RowError(f"Cannot use {_name(source)}: it is larger than the limit of {MAX_BYTES >> 20} MiB.")
    return bytes(data)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any, **options: Any) -> None:
        return None


def _fetch(url: str, follow_redirects: bool) -> bytes:
    opener = urllib.request.build_opener(*() if follow_redirects else [_NoRedirects])
    data, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
    with opener.open(url, timeout=_FETCH_SECONDS) as reply:
        while len(data) <= MAX_BYTES and (chunk := reply.read1(1 << 20)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took more than {_FETCH_SECONDS} s")
            data += chunk
    return bytes(data)


def _decoded(data: bytes, source: str | bytes) -> "Image":
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        opened = Image.open(io.BytesIO(data), formats=_FORMATS)
        if opened.width * opened.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(opened).convert("RGB")
    except Image.DecompressionBombError:
        raise RowError(f"Cannot use {_name(source)}: it has more than the limit of {MAX_PIXELS:,} pixels.") from None
    except Exception as error:
        cause = f"it is none of {', '.join(_FORMATS)}" if isinstance(error, UnidentifiedImageError) else describe(error)
        raise RowError(f"Cannot read {_name(source)}: {cause}.") from None
    image.info["type"] = opened.get_format_mimetype()
    return image


def _name(source: str | bytes) -> str:
    is_named = isinstance(source, str) and not source.startswith("data:")
    return f"the image {str(source).partition('?')[0]:.200}" if is_named else "the image"  # a query may hold a key
