"""Finds which messages a chat template passes on to the model, without importing a tokenizer."""

from collections.abc import Sequence
from typing import NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from raybatch.records import Row


class _Rejected(Exception):
    """The template has called raise_exception."""


def _reject(message: str) -> NoReturn:
    raise _Rejected(message)


def shows_every_message(template: str, roles: Sequence[str], switches: Row) -> bool | None:
    """Return whether a template prints each message of a chat with these roles.

    Returns None if it takes transformers to tell.
    """
    chat = [{"role": role, "content": f"message-{index}"} for index, role in enumerate(roles)]
    known = {"bos_token": "", "eos_token": "", "raise_exception": _reject, "strftime_now": str}
    try:
        compiled = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"]).from_string(template)
        text = compiled.render(known | switches, messages=chat, add_generation_prompt=True)
    except _Rejected:
        return False
    except Exception:
        return None
    return all(message["content"] in text for message in chat)
