"""Turns the fields of a job or of other options into command-line flags, and the parsed flags back into fields."""

import argparse
import dataclasses
import json
import sys
import types
import typing
from typing import Any, NoReturn

from pydantic import BaseModel

import raybatch
from raybatch.datatypes import Fields
from raybatch.errors import suggest
from raybatch.job import fields
from raybatch.runtime.credentials import scrub

# A field goes where it is named, or else with the smallest group that has it.
_SECTIONS: dict[str, tuple[str | type[BaseModel], ...]] = {
    "A first job": ("output", "model", "prompt", "max_tokens", "temperature", "limit", "concurrency"),
    "Prompts and answers": ("system", "json_schema", "repair", "choices", "scores", "seed", fields.RequestFields),
    "Reading the input": (fields.InputFields,),
    "Choosing rows and columns": (fields.RowFields, "sample"),
    "The output, resuming and errors": ("retry_failed", "overwrite", "cache", fields.OutputFields),
    "The model and its engine": ("task", "engine", fields.ModelFields, "served_model_name"),
    "GPUs and speed": (fields.PoolFields, fields.OrderFields),
    "A hosted endpoint": (fields.ProcessorFields,),
    "Cost": ("gpu_hour_price", "token_prices", "max_cost"),
    "Labels at a lower cost": (fields.AgreementFields,),
    "Your own code": (fields.CodeFields,),
    "Several steps": ("steps", fields.StepFields),
    "Others": (fields.Job,),
}


def sections_of(group: type[BaseModel]) -> dict[str, str | None]:
    """Return each field's heading, in the order of --help. Only a job has enough flags for headings."""
    if group is not fields.Job:
        return dict.fromkeys(sorted(group.model_fields, key=lambda name: not group.model_fields[name].is_required()))
    headings = {member: title for title, members in _SECTIONS.items() for member in members}
    kinds = sorted((each for each in headings if not isinstance(each, str)), key=lambda kind: len(kind.model_fields))

    def member_for(name: str) -> str | type[BaseModel]:
        return name if name in headings else next(kind for kind in kinds if name in kind.model_fields)

    in_order = sorted(group.model_fields, key=lambda name: list(headings).index(member_for(name)))
    return {name: headings[member_for(name)] for name in in_order}


_METAVARS = {
    **dict.fromkeys(("json_schema", "tools", "hooks", "predictor", "html", "pod_template"), "FILE"),
    **dict.fromkeys(("cache", "data_dir", "working_dir", "input_root"), "DIR"),
    **{"output": "OUTPUT", "model": "MODEL", "proxy_model": "MODEL", "endpoint": "URL"},
}


class Parser(argparse.ArgumentParser):
    """An argument parser that says what is wrong in one line, with the nearest known flag."""

    remainder_field: str | None = None  # the field that gets the words after "--"

    def __init__(self, **options: Any) -> None:
        self.flags: list[str] = []
        self.sections: dict[str, Any] = {}  # of --help, in the order of their first flags
        options["allow_abbrev"] = False
        super().__init__(**options)

    def add_argument(self, *names: str, section: str | None = None, **options: Any) -> argparse.Action:
        self.flags += [name for name in names if name.startswith("--")]
        if section is None:
            return super().add_argument(*names, **options)
        if section not in self.sections:
            self.sections[section] = self.add_argument_group(section)
        return self.sections[section].add_argument(*names, **options)  # type: ignore[no-any-return]

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if self.remainder_field and "--" in words else len(words)
        parsed, unknown = super().parse_known_args(words[:end], namespace)
        if self.remainder_field and words[end + 1 :]:
            setattr(parsed, self.remainder_field, words[end + 1 :])
        if unknown:
            self.error(f"unknown argument {unknown[0]}.{suggest(unknown[0].partition('=')[0], self.flags)}")
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {scrub(message)}\nSee '{self.prog} --help'.\n")


def add_flags(parser: Parser, fields: type[BaseModel], is_listed: bool = True) -> None:
    """Add a flag for each field that has a description. Unless `is_listed`, --help leaves them out.

    Only the flags that are given appear in the parsed arguments, so that they alone override a job file.
    """
    for name, section in sections_of(fields).items():
        field = fields.model_fields[name]
        if name == "input" or not field.description or f"--{name.replace('_', '-')}" in parser.flags:
            continue
        is_union = typing.get_origin(field.annotation) in (types.UnionType, typing.Union)
        kind = typing.get_args(field.annotation)[0] if is_union else field.annotation
        options: Fields = {"metavar": "N" if kind in (int, float) else _METAVARS.get(name, "TEXT")}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction if field.default else "store_true"}
        elif typing.get_origin(kind) is typing.Literal:
            options = {"choices": typing.get_args(kind)}
        elif typing.get_origin(kind) is dict:
            options = {"type": json_object, "metavar": "JSON"}
        elif typing.get_origin(kind) is list:
            options["action"] = "append"
        default = f" Default: {field.default}." if field.default and not field.is_required() else ""
        repeats = " May be repeated." if options.get("action") == "append" else ""
        flags = ["-o", "--output"] if name == "output" else [f"--{name.replace('_', '-')}"]
        text = field.description + repeats + default if is_listed else argparse.SUPPRESS
        parser.add_argument(*flags, default=argparse.SUPPRESS, help=text, section=section, **options)


def add_cluster_flags(parser: Parser) -> None:
    """Add the flags that say how to reach a cluster."""
    parser.add_argument("--address", metavar="URL", help="A Ray dashboard. The token, if any, is RAYBATCH_TOKEN.")
    parser.add_argument("--ca-cert", metavar="FILE", help="The certificate of the CA that signed the dashboard's.")
    parser.add_argument("--insecure", action="store_true", help="Do not verify the dashboard's certificate.")
    parser.add_argument("--namespace", metavar="NAME", help="A Kubernetes namespace, for a cluster for each job.")


def client_of(arguments: argparse.Namespace) -> "raybatch.Client":
    """Return a client for the cluster that those flags name."""
    names = ("address", "ca_cert", "insecure", "namespace")
    return raybatch.Client(**{name: getattr(arguments, name) for name in names})


def given_fields(arguments: argparse.Namespace, *kinds: type[BaseModel]) -> Fields:
    """Return the parsed arguments that are fields of these models."""
    return {name: value for name, value in vars(arguments).items() if any(name in kind.model_fields for kind in kinds)}


def json_object(text: str) -> Any:
    """Parse a flag's value as a JSON object."""
    try:
        return dict(**json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it must be JSON, as in '{{\"name\": 1}}' ({error})") from None


def print_json(record: Any) -> None:
    print(json.dumps(record, indent=2, default=dataclasses.asdict))
