"""Everything in a job that changes an answer, in the form that a run stores and a rerun compares."""

import functools
import json
import re
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from raybatch.column_types import to_json
from raybatch.job.engine_options import FREE_AT_RESUME
from raybatch.runtime.credentials import is_credential, is_secret
from raybatch.user_code import code_digest
from raybatch.user_code.code_digest import hashed, referred_to
from raybatch.user_code.hooks import FileHook

VERSION_KEY, VERSION = "fingerprint version", 2


@dataclass(frozen=True)
class Fingerprint:
    """A run is compared by the rules under which it began, so a stricter version refuses no older run."""

    settings: dict[str, Any]
    code: Mapping[str, Callable[..., Any] | None]  # by the names preprocess, postprocess and predictor
    engine_kwargs: dict[str, Any]

    def current(self) -> dict[str, Any]:
        # Nothing is known of a predictor's settings. With truncate, the context decides what a model reads.
        free = set() if self.code["predictor"] else set(FREE_AT_RESUME)
        free -= {"max_model_len"} if self.settings.get("sampling truncate") else set()
        counted = {name: value for name, value in _without_secrets(self.engine_kwargs).items() if name not in free}
        return self._joined(code_digest.digest, counted) | {VERSION_KEY: VERSION}

    def first_version(self) -> dict[str, Any]:
        counted = {
            name: value
            for name, value in self.engine_kwargs.items()
            if name not in FREE_AT_RESUME and not is_secret(name)
        }
        return self._joined(_first_digest, counted)

    def _joined(self, digest: Callable[[Any], str | None], engine_kwargs: dict[str, Any]) -> dict[str, Any]:
        hooks = {f"hooks ({name})": digest(code) for name, code in self.code.items()}
        engine = {f"engine setting {name}": value for name, value in engine_kwargs.items()}
        return as_stored(self.settings | hooks | engine)


def as_stored(fingerprint: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(to_json(fingerprint)))


def _without_secrets(value: Any) -> Any:
    """A credential changes no answer. A name such as label_key only looks like one, and counts by a short hash."""
    if not isinstance(value, dict):
        return value
    return {
        name: f"[hash {hashed(repr(inner))[:8]}]" if is_secret(name) else _without_secrets(inner)
        for name, inner in value.items()
        if not is_credential(name)
    }


def _first_digest(hook: Callable[..., Any] | None) -> str | None:
    """Stored runs depend on this and on _outline, exactly as they are."""
    if hook is None:
        return None
    return hashed(
        hook.source if isinstance(hook, FileHook) else repr(_outline(hook, getattr(hook, "__module__", ""), ()))
    )


def _outline(value: Any, home: str, path: tuple[int, ...]) -> Any:
    """Leaves out what differs between two runs of the same program: addresses, line numbers and the order of sets."""
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if id(value) in path or len(path) > 12:
        return "..."
    inner = functools.partial(_outline, home=home, path=(*path, id(value)))
    if isinstance(value, list | tuple):
        return [inner(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(each)) for each in value)
    if isinstance(value, dict):
        return [(inner(key), inner(each)) for key, each in value.items()]
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, inner(value.co_consts)
    if isinstance(value, functools.partial):
        return _outline([value.func, value.args, value.keywords], value.func.__module__, (*path, id(value)))
    if isinstance(value, types.MethodType):
        return inner([value.__func__, value.__self__])
    if isinstance(value, types.FunctionType) and value.__module__ == home:
        return inner([value.__code__, value.__defaults__, value.__kwdefaults__, referred_to(value)])
    if isinstance(value, type) and value.__module__ == home:
        return inner({name: each for name, each in vars(value).items() if name[0] != "_" or callable(each)})
    if type(value).__module__ == home:
        return inner([type(value), getattr(value, "__dict__", None)])
    return getattr(value, "__name__", type(value).__name__)
