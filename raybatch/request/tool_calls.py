"""Tool calls: checking them and, on the local engines, forcing one and finding them in an answer's text."""

import json
import re
import uuid

from raybatch.datatypes import Answer, Request, Row
from raybatch.errors import RowError
from raybatch.request import constraints

SETTINGS = ("tool_choice", "parallel_tool_calls")
PLAIN_PARSERS = ("hermes", "llama3_json", "granite", "granite4")  # vLLM's names for what `extract` reads
_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def normalise_tools(tools: object) -> list[Row]:
    """Check tool definitions, and return them in the chat route's shape. The responses route's has no inner object."""
    if not isinstance(tools, list):
        raise RowError("tools must be a list of function definitions.")
    found = []
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        is_function = isinstance(function, dict) and tool.get("type", "function") == "function"
        if not (function and is_function and isinstance(function.get("name"), str)):
            raise RowError(f"Only functions with a name can be tools, not {tool!r:.80}.")
        kept = {name: value for name, value in function.items() if name != "type" and value is not None}
        found.append({"type": "function", "function": kept})
    return found


def new_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def is_forced(request: Request) -> bool:
    """True if tool_choice demands a tool call."""
    return request.sampling.get("tool_choice", "auto") not in ("auto", "none")


def check_answer(answer: Answer, request: Request) -> None:
    """Raise RowError if a server has ignored tool_choice, or the parameters of a strict function."""
    called = [call["name"] for call in answer.tool_calls or ()]
    if is_forced(request) and not called and answer.finish_reason != "length":
        raise RowError("The answer has no tool call, and tool_choice asks for one.")
    match request.sampling.get("tool_choice"):
        case {"function": {"name": name}} | {"name": name} if set(called) - {name}:
            raise RowError(f"The answer calls another tool than {name}, which tool_choice asks for.")
    functions = (tool["function"] for tool in request.template_kwargs.get("tools", ()))
    strict = {each["name"]: each["parameters"] for each in functions if each.get("strict") and "parameters" in each}
    for call in answer.tool_calls or ():
        if call["name"] in strict:
            constraints.parse({"json": json.dumps(strict[call["name"]])}, call["arguments"], answer.finish_reason)


def sampling_for(request: Request) -> Row:
    """Return the request's sampling settings, with a forced call turned into a constraint."""
    params = {name: value for name, value in request.sampling.items() if name not in SETTINGS}
    if not is_forced(request):
        return params
    functions = [tool["function"] for tool in request.template_kwargs.get("tools", ())]
    match choice := request.sampling["tool_choice"]:
        case {"function": {"name": name}} | {"name": name}:
            functions = [function for function in functions if function["name"] == name]
        case _ if choice != "required":
            raise RowError("tool_choice must be none, auto, required or one function.")
    if not functions:
        raise RowError("tool_choice asks for a function that tools does not define.")
    if "structured_outputs" in params:
        raise RowError("A forced tool call and a constrained answer cannot both be honoured.")
    calls = []
    for index, function in enumerate(functions):
        given = function.get("parameters") or {"type": "object", "additionalProperties": False}
        arguments = constraints.relocate_schema(given, f"#/anyOf/{index}/properties/arguments")
        properties = {"name": {"const": function["name"]}, "arguments": arguments}
        calls.append({"type": "object", "properties": properties, "required": list(properties)})
    return params | {"structured_outputs": constraints.normalise({"json": {"anyOf": calls}})}


def extract(answer: Answer, request: Request) -> Answer:
    """Find an answer's tool calls without one of vLLM's parsers.

    It reads <tool_call> tags, or bare JSON, which is also what a forced call is.
    """
    names = [tool["function"]["name"] for tool in request.template_kwargs.get("tools", ())]
    if not names or request.sampling.get("tool_choice") == "none":
        return answer
    tagged = _TAGGED.findall(answer.text)
    try:
        values = [json.loads(text) for text in tagged or [answer.text.strip().removeprefix("<|tool_call|>")]]
    except (ValueError, RecursionError):
        return answer
    calls = [call for value in values for call in (value if isinstance(value, list) else [value])]
    if not (calls and all(isinstance(call, dict) and call.get("name") in names for call in calls)):
        return answer
    made = [
        {
            "id": new_id(),
            "name": call["name"],
            "arguments": json.dumps(call.get("arguments", call.get("parameters", {}))),
        }
        for call in calls
    ]
    return with_calls(answer, request, made, _TAGGED.sub("", answer.text) if tagged else "")


def with_calls(answer: Answer, request: Request, calls: list[Row], other_text: str) -> Answer:
    """Give an answer these tool calls, and the text that lay around them. Return the answer."""
    answer.tool_calls = calls[:1] if request.sampling.get("parallel_tool_calls") is False else calls
    answer.text = other_text.strip()
    answer.finish_reason = "tool_calls" if answer.finish_reason == "stop" else answer.finish_reason
    return answer
