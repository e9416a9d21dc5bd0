"""Tool definitions and earlier calls, in the shape that chat templates and grammars take."""

import json
from typing import Any

from worker.protocol.job import Job, invalid


def tool_names(job: Job) -> list[str]:
    """The tools that the model may call. Raises JobError."""
    names = [_function(tool, "tools")["name"] for tool in job.tools]
    if job.tool_name is not None and job.tool_name not in names:
        raise invalid("tool_choice", "names a function that is not in tools")
    if job.tool_choice == "required" and not names:
        raise invalid("tool_choice", "requires tools")
    return [] if job.tool_choice == "none" else names


def with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's API carries arguments as a JSON string; templates expect an object."""
    function = _function(call, "tool_calls")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise invalid("tool_calls", "has arguments that are not JSON") from None
    return call | {"function": function | {"arguments": arguments}}


def call_schema(job: Job, arguments_key: str) -> dict[str, Any]:
    """The JSON schema of the one call that a forced `tool_choice` asks for."""
    functions = [_function(tool, "tools") for tool in job.tools]
    options: list[dict[str, Any]] = []
    definitions: dict[str, Any] = {}
    for function in functions:
        if job.tool_name in (None, function["name"]):
            name = function["name"]
            parameters = function.get("parameters") or {"type": "object"}
            # References start at the document's root, and that is about to move.
            own, parameters = _hoist_definitions(parameters, prefix=f"t{len(options)}_")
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


def _hoist_definitions(schema: Any, prefix: str) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(schema, dict):
        raise invalid("tools", "has parameters that are not a JSON schema")
    text = json.dumps(schema)
    for section in ("$defs", "definitions"):
        text = text.replace(f'"$ref": "#/{section}/', f'"$ref": "#/$defs/{prefix}')
    schema = json.loads(text)
    definitions = schema.pop("$defs", {}) | schema.pop("definitions", {})
    return {prefix + name: definition for name, definition in definitions.items()}, schema


def _function(entry: dict[str, Any], param: str) -> dict[str, Any]:
    function = entry.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise invalid(param, "needs a function with a name in each entry")
    return function
