"""Tool definitions and earlier calls, in the shape that chat templates take."""

import contextlib
import json
from typing import Any

import msgspec

from worker.protocol import codec
from worker.protocol.job import GenerateJob, invalid, require_shallow

_ANY_JSON = msgspec.json.Decoder()

IGNORED_TOOLS = "are ignored by this model's prompt format"


def tool_names(job: GenerateJob) -> list[str]:
    """The tools that the model may call. Raises JobError."""
    names = [_function(tool, "tools")["name"] for tool in job.tools]
    if job.tool_name is not None and job.tool_name not in names:
        raise invalid("tool_choice", "names a function that is not in tools")
    if job.tool_choice == "required" and not names:
        raise invalid("tool_choice", "requires tools")
    return [] if job.tool_choice == "none" else names


def with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's API carries arguments as a JSON string; templates expect an object.

    Anything else stays text: a model may have written it, and its client has to send it back.
    """
    function = _function(call, "tool_calls")
    if not isinstance(call.get("id"), str | None):
        raise invalid("tool_calls", "has an id that is not a string")
    arguments = given = function.get("arguments") or {}
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            arguments = codec.decode(given.strip() or "{}", _ANY_JSON)
    require_shallow("tool_calls", arguments)
    if not isinstance(arguments, dict):
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    return call | {"function": function | {"arguments": arguments}}


def _function(entry: dict[str, Any], param: str) -> dict[str, Any]:
    function = entry.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise invalid(param, "needs a function with a name in each entry")
    return function
