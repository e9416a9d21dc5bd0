"""Each call is one JSON object: `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`."""

from collections.abc import Callable
from typing import Any

from worker.text.families.block import SPACE, Block, MalformedError, Reading
from worker.text.families.family import CallFormat, Reader
from worker.text.families.literals import Literals

_KEY = rf"""["'](name|tool_name|arguments|parameters|type|id|tool_call_id)["']{SPACE}:"""


def _reader(member: Callable[[Block], Reading[None]]) -> Reader:
    """Takes a list of objects, or objects one after the other."""

    def read(block: Block) -> Reading[None]:
        is_list = yield from block.take(rf"\[{SPACE}(?=\{{)")
        while True:
            block.begin()
            yield from block.expect(r"\{")
            yield from _members(block, member)
            if not (yield from block.take(r"[\s;,]{0,256}(?=\{)")):
                break
        if is_list and not (yield from block.take(rf"{SPACE},?{SPACE}\]")):
            block.mend()

    return read


def _members(block: Block, member: Callable[[Block], Reading[None]]) -> Reading[None]:
    while True:
        yield from block.skip_space()
        yield from member(block)
        yield from block.skip_space()
        if not (yield from block.take(",")):
            break
    if not (yield from block.take(r"\}")):
        yield from block.expect(f"(?={block.end})")
        block.mend()
    if not block.call.name:
        raise MalformedError("no name")
    if not block.call.length:
        block.call.write("{}")


def _labelled_member(block: Block) -> Reading[None]:
    key, literals = (yield from block.expect(_KEY))[1], Literals(block)
    yield from block.skip_space()
    if key in ("name", "tool_name") and not block.call.name:
        block.name((yield from literals.text()))
    elif key not in ("arguments", "parameters"):
        yield from literals.value(len)
    elif (yield from block.peek('"')):  # As in OpenAI's API, which some models have learnt from.
        block.call.write((yield from literals.text()))
    else:
        yield from literals.value(block.call.write)


def _keyed_member(block: Block) -> Reading[None]:
    """Takes `"f": {"x": 1}`."""
    if block.call.name:
        block.begin()
    block.name((yield from Literals(block).text()))
    yield from block.expect(f"{SPACE}:")
    yield from Literals(block).value(block.call.write)


read = _reader(_labelled_member)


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
    CallFormat("apertus", *_APERTUS, _reader(_keyed_member), '[{"', '": ', has_json_arguments=True),
]
