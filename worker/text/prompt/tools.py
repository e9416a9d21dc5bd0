"""Tool definitions and earlier calls, in the shape that chat templates and grammars take."""

import contextlib
import json
import re
from typing import Any

import msgspec

from worker.protocol import codec
from worker.protocol.job import Job, invalid, require_shallow

_ANY_JSON = msgspec.json.Decoder()
_LOCAL_REFERENCE = re.compile(r'"\$ref": "#(/(?:\$defs|definitions)/)?')


def tool_names(job: Job) -> list[str]:
    """The tools that the model may call. Raises JobError."""
    names = [_function(tool, "tools")["name"] for tool in job.tools]
    if job.tool_name is not None and job.tool_name not in names:
        raise invalid("tool_choice", "names a function that is not in tools")
    if job.tool_choice == "required" and not names:
        raise invalid("tool_choice", "requires tools")
    return [] if job.tool_choice == "none" else names


def strict_parameters(job: Job) -> dict[str, Any]:
    """By tool, the schemas that calls must fit though the server will not see to it."""
    functions = [_function(tool, "tools") for tool in job.tools if job.tool_choice == "auto"]
    return {f["name"]: _parameters(f) for f in functions if f.get("strict")}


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


def call_schema(job: Job, arguments_key: str) -> dict[str, Any]:
    """The JSON schema of the one call that a forced `tool_choice` asks for."""
    functions = [_function(tool, "tools") for tool in job.tools]
    options: list[dict[str, Any]] = []
    definitions: dict[str, Any] = {}
    for function in functions:
        if job.tool_name in (None, function["name"]):
            name = function["name"]
            # References start at the document's root, and that is about to move.
            own, parameters = _hoist_definitions(_parameters(function), f"t{len(options)}")
            definitions |= own
            properties = {"name": {"const": name}, arguments_key: parameters}
            options.append(
                {
                    "type": "object",
                    "properties": properties,
                    "required": list(properties),
                    "additionalProperties": False,
                }
            )
    schema = options[0] if len(options) == 1 else {"anyOf": options}
    return schema | ({"$defs": definitions} if definitions else {})


def _parameters(function: dict[str, Any]) -> dict[str, Any]:
    schema = function.get("parameters") or {}
    if not isinstance(schema, dict) or not all(
        isinstance(schema.get(section, {}), dict) for section in ("$defs", "definitions")
    ):
        raise invalid("tools", "has parameters that are not a JSON schema")
    # Without a type, a grammar would allow arguments that are no object.
    return (
        schema
        if schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}
        else {"type": "object"} | schema
    )


def _hoist_definitions(schema: dict[str, Any], name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    text = json.dumps(schema)
    points_into_itself = "" in _LOCAL_REFERENCE.findall(text)
    schema = json.loads(
        _LOCAL_REFERENCE.sub(lambda old: f'"$ref": "#/$defs/{name}{"_" if old[1] else ""}', text)
    )
    own = schema.pop("$defs", {}) | schema.pop("definitions", {})
    definitions = {f"{name}_{key}": definition for key, definition in own.items()}
    return definitions | ({name: schema} if points_into_itself else {}), schema


def _function(entry: dict[str, Any], param: str) -> dict[str, Any]:
    function = entry.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise invalid(param, "needs a function with a name in each entry")
    return function
