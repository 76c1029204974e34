"""The public interface, as plain data. As a program, it adds what is new to tests/stored/interface.json."""

import argparse
import dataclasses
import inspect
import json
import re
from pathlib import Path
from unittest import mock

import raybatch
from raybatch import cli, submit
from raybatch.evaluation.options import CompareOptions, EvalOptions
from raybatch.job.fields import Job, ProcessorFields
from raybatch.remote.options import ClusterSpec, SubmitOptions
from raybatch.server import app
from raybatch.server.options import ServeOptions
from raybatch.sizing.options import Assumptions

PINNED = Path(__file__).parents[1] / "stored/interface.json"
KEYWORDS = {
    "run": [Job],
    "plan": [Assumptions],
    "build_processor": [ProcessorFields],
    "evaluate": [EvalOptions],
    "compare": [CompareOptions],
    "Client.submit": [SubmitOptions, ClusterSpec],
    "Client.serve": [ServeOptions],
}


def _function(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self" and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            default = " required" if each.default is each.empty else f"={each.default!r}"
            yield f"{name}({each.name}{default}{'' if each.kind is each.KEYWORD_ONLY else f', at {place}'})"
    for kind in KEYWORDS.get(name, ()):
        for key, field in kind.model_fields.items():
            yield f"{name}({key}{' required' if field.is_required() else f'={field.default!r}'})"


def _python():
    for name in raybatch.__all__:
        value = None if name == "vLLMEngineProcessorConfig" else getattr(raybatch, name)  # which is Ray's
        yield from _function(name, value) if inspect.isfunction(value) or name == "Client" else [name]
        if inspect.isclass(value):
            fields = [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            for member in (each for each in (*fields, *vars(value)) if each[0] != "_"):
                inner = getattr(value, member, None)
                yield from _function(f"{name}.{member}", inner) if inspect.isfunction(inner) else [f"{name}.{member}"]


def commands(parser):
    yield parser
    for action in parser._actions:
        for inner in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
            yield from commands(inner)


def all_commands():
    return [*commands(cli.build_parser()), submit.build_parser()]


def _flags():
    for parser in all_commands():
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                yield from (f"{parser.prog} {flag} {choice}".strip() for choice in action.choices or [""])


def _routes():
    built = app.build_app(ServeOptions(model="m", data_dir="d"), *[mock.Mock()] * 3, (None, ""))
    return (f"{method.upper()} {path}" for path, methods in built.openapi()["paths"].items() for method in methods)


def current():
    return {"python": set(_python()), "flags": set(_flags()), "routes": set(_routes())}


def kept_by(names):
    """What these promise. An argument that has become optional still takes every call that it took."""
    return names | {re.sub(r"=.*?(, at \d+)?\)$", r" required\1)", name) for name in names}


if __name__ == "__main__":
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    both = {kind: sorted(names | set(pinned.get(kind, ()))) for kind, names in current().items()}
    PINNED.write_text(json.dumps(both, indent=1) + "\n")
