"""The lines of a batch file, and those of its output."""

from typing import Any

from raybatch.errors import RowError, blaming_the_row
from raybatch.openai_format import calls
from raybatch.openai_format.replies import new_id
from raybatch.records import Request, Row

_KEYS = ("custom_id", "method", "url", "body", "model", "extra_body", "metadata", "id")


def is_line(row: Row) -> bool:
    return "custom_id" in row and "body" in row and ("url" in row or isinstance(row["body"], dict))


def route_of(line: Row) -> str:
    return "/" + str(line.get("url")).lstrip("/")


def id_of(line: Row) -> str | None:
    """As text, so that 7 and "7" count as the same."""
    given = line.get("custom_id")
    return str(given) if isinstance(given, str | int) and not isinstance(given, bool) and given != "" else None


def checked_route(line: Row) -> str:
    if id_of(line) is None:
        raise RowError("custom_id must be a text or a whole number.")
    if str(line.get("method", "POST")).upper() != "POST":
        raise RowError(f"The method must be POST, not {line['method']!r:.40}.")
    if (route := route_of(line)) not in calls.ROUTES:
        raise RowError(f"The url {line.get('url')!r:.100} is not one of {', '.join(calls.ROUTES)}.")
    return route


def parse(line: Row, model_names: tuple[str, ...], defaults: Request) -> calls.Call:
    if beside := [name for name, value in line.items() if name not in _KEYS and value is not None]:
        raise RowError(f"{beside[0]!r:.60} cannot be honoured beside the body. A parameter goes within it.")
    body = line.get("body")
    if isinstance(body, dict):
        if None not in (named := (line.get("model"), body.get("model"))) and named[0] != named[1]:
            raise RowError("The line names one model beside its body, and another within it.")
        with blaming_the_row("extra_body must be a JSON object"):
            extra = (line.get("extra_body") or {}) | (body.get("extra_body") or {})
        body = body | {"model": body.get("model") or line.get("model"), "extra_body": extra}
    call = calls.parse(route_of(line), body, model_names, defaults)
    if len(call.requests) > 1:
        raise RowError("A list of prompts cannot be honoured in a batch: give each prompt its own line.")
    return call


def answered(custom_id: Any, body: Row) -> Row:
    response = {"status_code": 200, "request_id": new_id("req_"), "body": body}
    return {"id": new_id("batch_req_"), "custom_id": custom_id, "response": response, "error": None}


def failed(custom_id: Any, message: str, code: str = "invalid_request_error") -> Row:
    error = {"code": code, "message": message}
    return {"id": new_id("batch_req_"), "custom_id": custom_id, "response": None, "error": error}
