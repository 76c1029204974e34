"""Where a row's image path leads, and whether the row may name it."""

import os
import posixpath

from raybatch import storage
from raybatch.errors import RowError
from raybatch.request.images import WEB
from raybatch.runtime.credentials import scrub_urls


class ImagePaths:
    """Resolves one input's image paths. A table in memory and a processor's dataset have no `input_folder`."""

    def __init__(self, input_folder: str) -> None:
        self._root = input_folder
        self._starts: dict[str, str] = {}  # on a store, where the paths of each folder's rows were found to start

    def resolve(self, image: str | bytes, row_folder: str, is_confined: bool) -> str | bytes:
        """Return the image with an absolute path. A path that `is_confined` must lie below the input's folder.

        A relative path starts at the row's own file, or else at the input's folder, or else in the current one.
        """
        if isinstance(image, bytes) or image.startswith((*WEB, "data:")):
            return image
        path = image.removeprefix("file://")
        found = _join(self._base_folder(path, row_folder, is_confined), path)
        if is_confined and not (self._root and _is_below(found, self._root)):
            raise RowError(
                f"A row's messages cannot name the image {image:.200}, which is not below the input's folder "
                f"({self._root or 'this input has none'}). Give it as a data URL, or in an --image-column."
            )
        if found.startswith(WEB) and scrub_urls(self._root) != self._root:  # an endpoint would get the password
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
                if _is_below(place := _join(start, path), self._root) and storage.is_file(*storage.locate(place)):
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


def _is_below(place: str, folder: str) -> bool:
    """True if a path lies within a folder.

    On a disk, a link counts as what it leads to. fsspec reads what follows :: as another URL.
    """
    if "://" in place or "://" in folder:
        is_plain = "::" not in place and ".." not in place.split("/")
        return "://" in folder and is_plain and place.startswith(posixpath.join(folder, ""))
    return os.path.realpath(place).startswith(os.path.join(os.path.realpath(folder), ""))
