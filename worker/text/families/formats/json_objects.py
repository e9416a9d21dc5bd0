"""Each call is one JSON object: `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`."""

import json
import re
from typing import Any

from worker.text.families.family import Call, CallFormat

_SEPARATOR = re.compile(r"[\s;,]*")
_LABELS = {"name", "tool_name", "type", "id", "tool_call_id"}


def read(block: str) -> list[Call]:
    """Takes a list of objects, or objects one after the other."""
    block, at, calls = block.strip(), 0, list[Call]()
    while at < len(block) or not calls:
        value, at = json.JSONDecoder().raw_decode(block, at)
        calls += map(_call, value if isinstance(value, list) else [value])
        at = separator.end() if (separator := _SEPARATOR.match(block, at)) else at
    return calls


def _read_keyed(block: str) -> list[Call]:
    """Takes `[{"f": {"x": 1}}]`."""
    entries = json.loads(block)
    if not (entries and isinstance(entries, list) and all(type(e) is dict for e in entries)):
        raise ValueError("not a list of objects")
    return [_call({"name": name, "arguments": e[name]}) for e in entries for name in e]


def _call(value: Any) -> Call:
    if not isinstance(value, dict):
        raise ValueError("not an object")
    name, keys = value.get("name", value.get("tool_name")), value.keys() - _LABELS
    if keys not in (set(), {"arguments"}, {"parameters"}):
        raise ValueError("it says more than a call does")
    arguments = value[keys.pop()] if keys else {}
    if isinstance(arguments, str):  # As in OpenAI's API, which some models have learnt from.
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a name with arguments")
    return Call(name, arguments)


def _format(name: str, start: str, end: str, lead: str, key: str, **more: Any) -> CallFormat:
    return CallFormat(
        name, start, end, read, lead, f'", "{key}": ', has_json_arguments=True, **more
    )


_COHERE_LEAD = '[\n    {"tool_call_id": "0", "tool_name": "'
_APERTUS = "<|tools_prefix|>", "<|tools_suffix|>"

FORMATS = [
    _format("hermes", "<tool_call>", "</tool_call>", '\n{"name": "', "arguments", bare="sometimes"),
    _format("llama3", "<|python_tag|>", "", '{"name": "', "parameters", bare="usually"),
    _format("mistral-list", "[TOOL_CALLS]", "", '[{"name": "', "arguments"),
    _format("granite3", "<|tool_call|>", "", '[{"name": "', "arguments", bare="sometimes"),
    _format("nemotron", "<TOOLCALL>", "</TOOLCALL>", '[{"name": "', "arguments"),
    _format("cohere", "<|START_ACTION|>", "<|END_ACTION|>", _COHERE_LEAD, "parameters"),
    CallFormat("apertus", *_APERTUS, _read_keyed, '[{"', '": ', has_json_arguments=True),
]
