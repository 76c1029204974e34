"""Selects the files of the working folder that are sent to the cluster."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from raybatch.errors import Refused

log = logging.getLogger(__name__)

LARGE_FILE_BYTES = 10 << 20
_MAX_FILES = 100_000
_NEVER = (".git", "__pycache__", "node_modules", ".ipynb_checkpoints")
_SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".onnx", ".gguf")


def travelling_files(root: Path, include: Sequence[str], exclude: Sequence[str]) -> dict[str, Path]:
    """Return the files to send, by their names within `root`.

    Both lists hold .gitignore patterns, and `include` wins.
    """
    if not root.is_dir():
        raise Refused(f"The working folder {root} does not exist.")
    included, excluded = GitIgnoreSpec.from_lines(include), GitIgnoreSpec.from_lines(exclude)
    ignore_files: list[tuple[Path, GitIgnoreSpec]] = []
    files = {}
    left_out = []
    seen = 0
    for current, folders, names in os.walk(root, onerror=_warn_unlisted):
        folder = Path(current)
        folders[:] = sorted(name for name in folders if _should_enter(folder / name, root, include, excluded))
        if ".gitignore" in names:
            lines = (folder / ".gitignore").read_text("utf-8-sig", errors="replace").splitlines()
            ignore_files.append((folder, GitIgnoreSpec.from_lines(lines)))
        if (seen := seen + len(names)) > _MAX_FILES:
            raise Refused(f"{root} holds more than {_MAX_FILES:,} files. Choose another --working-dir, or --exclude.")
        for path in (folder / name for name in sorted(names) if (folder / name).is_file()):
            name = path.relative_to(root).as_posix()
            if included.match_file(name):
                files[name] = path
            elif excluded.match_file(name) or "/." in f"/{name}" or path.suffix == ".ipynb":
                continue  # hidden files hold secrets, and notebooks hold outputs
            elif path.suffix == ".py" or not (_is_large_or_weights(path) or _is_ignored(path, ignore_files)):
                files[name] = path
            else:
                left_out.append(name)
    for pattern in include:
        if not any(GitIgnoreSpec.from_lines([pattern]).match_files(files)):
            raise Refused(f"--include '{pattern}' matches no file in {root}.")
    if left_out:
        more = f" and {len(left_out) - 5:,} more" if left_out[5:] else ""
        log.warning(
            "Large or git-ignored, and left behind unless you --include them: %s%s.", ", ".join(left_out[:5]), more
        )
    return files


def _warn_unlisted(error: OSError) -> None:
    log.warning("%s cannot be listed (%s), so its files do not travel.", error.filename, error.strerror)


def _should_enter(folder: Path, root: Path, include: Sequence[str], excluded: GitIgnoreSpec) -> bool:
    if folder.name in _NEVER or any(os.path.exists(folder / sign) for sign in _SIGNS_OF_AN_ENVIRONMENT):
        return False
    if folder.name.startswith("."):
        return any(folder.name in pattern for pattern in include)
    return bool(include) or not excluded.match_file(f"{folder.relative_to(root).as_posix()}/")


def _is_large_or_weights(path: Path) -> bool:
    return path.suffix.lower() in _WEIGHTS or path.stat().st_size > LARGE_FILE_BYTES


def _is_ignored(path: Path, ignore_files: list[tuple[Path, GitIgnoreSpec]]) -> bool:
    return any(path.is_relative_to(base) and spec.match_file(path.relative_to(base)) for base, spec in ignore_files)
