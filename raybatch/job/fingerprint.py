"""Everything in a job that changes an answer, in the form that a run stores and a rerun compares."""

import functools
import json
import re
import types
from collections.abc import Mapping

from raybatch.column_types import to_json
from raybatch.job.endpoints import deployment_of
from raybatch.job.fields import Job
from raybatch.job.resources import FREE_AT_RESUME
from raybatch.records import Fields, without_nulls
from raybatch.runtime.credentials import is_credential, is_secret
from raybatch.user_code import code_digest
from raybatch.user_code.code_digest import hashed, referred_to
from raybatch.user_code.hooks import Code, FileHook

VERSION_KEY, VERSION = "fingerprint version", 2
# Run format 1 stores these even at their defaults. Any other field is left out there, so a new one refuses no old run.
_ALWAYS_STORED = ("task", "prompt", "system", "pooling", "image_column", "seed")


def fingerprint(job: Job, indirect: Fields, code: Mapping[str, Code | None], is_first_version: bool = False) -> Fields:
    """`indirect` holds what the fields of that kind stand for, and `code` the hooks and the predictor.

    A run is compared by the rules under which it began, so a stricter version refuses no older run.
    """
    if is_first_version:
        digest, free = _first_digest, FREE_AT_RESUME
        engine_kwargs = {name: value for name, value in job.engine_settings.items() if not is_secret(name)}
    else:
        digest, free = code_digest.digest, FREE_AT_RESUME
        engine_kwargs = without_secrets(job.engine_settings)
        if job.predictor:  # of whose settings nothing is known
            free = frozenset()
        elif indirect.get("sampling truncate"):  # then the context decides what the model reads
            free -= {"max_model_len"}
    found = {name: getattr(job, name) for name in _ALWAYS_STORED} | job.given("direct") | indirect
    found |= {f"hooks ({name})": digest(each) for name, each in code.items()}
    found |= {f"engine setting {name}": value for name, value in engine_kwargs.items() if name not in free}
    found |= without_nulls({"Azure deployment": deployment_of(job.endpoint)})
    found |= {} if is_first_version else {VERSION_KEY: VERSION}
    return dict(json.loads(to_json(found)))


def without_secrets(settings: Fields) -> Fields:
    """A credential changes no answer. A name such as label_key only looks like one, and counts by a short hash."""
    kept = {name: value for name, value in settings.items() if not is_credential(name)}
    for name, value in kept.items():
        if is_secret(name):
            kept[name] = f"[hash {hashed(repr(value))[:8]}]"
        elif isinstance(value, dict):
            kept[name] = without_secrets(value)
    return kept


def _first_digest(hook: Code | None) -> str | None:
    """Stored runs depend on this and on _first_essence, exactly as they are."""
    if hook is None:
        return None
    home = getattr(hook, "__module__", "")
    return hashed(hook.source if isinstance(hook, FileHook) else repr(_first_essence(hook, home, ())))


def _first_essence(value: object, home: str, path: tuple[int, ...]) -> object:
    """Leaves out what differs between two runs of the same program: addresses, line numbers and the order of sets."""
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if id(value) in path or len(path) > 12:
        return "..."
    inner = functools.partial(_first_essence, home=home, path=(*path, id(value)))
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
        return _first_essence([value.func, value.args, value.keywords], value.func.__module__, (*path, id(value)))
    if isinstance(value, types.MethodType):
        return inner([value.__func__, value.__self__])
    if isinstance(value, types.FunctionType) and value.__module__ == home:
        return inner([value.__code__, value.__defaults__, value.__kwdefaults__, referred_to(value)])
    if isinstance(value, type) and value.__module__ == home:
        return inner({name: each for name, each in vars(value).items() if name[0] != "_" or callable(each)})
    if type(value).__module__ == home:
        return inner([type(value), getattr(value, "__dict__", None)])
    return getattr(value, "__name__", type(value).__name__)
