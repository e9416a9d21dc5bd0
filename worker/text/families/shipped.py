"""Takes markers and calls from the `response_template` that a model ships for transformers."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from worker.text.families.block import OVER, Block, MalformedError, Reading
from worker.text.families.family import Call, CallFormat, Markers
from worker.text.families.literals import as_json

# The plain text that a pattern starts with, after any white space.
_LITERAL_START = re.compile(r"(?:\\s[*+?]|\\n[*?]|\^)*((?:(?:\\\W|[^\\.()\[{|*+?$])(?![*?{]))*)")
_MAX_READINGS = 16  # Of one block. Each reads all of it again.


class ResponseTemplate:
    def __init__(self, spec: Any) -> None:
        """One that transformers cannot load says nothing."""
        self._fields: dict[str, dict[str, Any]] = {}
        if spec:
            from transformers.utils.chat_parsing import ResponseParser  # Slow to import.

            with contextlib.suppress(ValueError, TypeError):
                ResponseParser(spec, prefix="")
                self._fields = spec["fields"]

    def thought(self) -> Markers | None:
        names = ("reasoning_content", "reasoning", "thinking")
        return next(filter(None, map(self._markers, names)), None)

    def answer(self) -> Markers | None:
        return self._markers("content")

    def calls(self) -> CallFormat | None:
        field = self._fields.get("tool_calls", {})
        if not (start := _literal(field, "open")):
            return None
        end = close if isinstance(close := field.get("close"), str) else ""
        arguments = field.get("content_args", {})
        is_text = field.get("content") in ("xml-inline", "kv-lines")
        has_text_values = is_text and "value_parser_by" not in arguments
        if has_text_values:  # The tool's schema knows their types better than a guess does.
            field = field | {"content_args": arguments | {"value_parser": None}}

        def read(block: Block) -> Reading[None]:
            """Only a whole block can be read. A closing marker may be in one of its values."""
            pieces: list[str] = []
            for _ in range(_MAX_READINGS):
                yield from block.copy_to_end(pieces.append)
                if calls := _parse(field, start + "".join(pieces) + end):
                    return _write(block, calls, has_text_values)
                if (yield from block.peek(OVER)):
                    break
                pieces.append((yield from block.character()))
            raise MalformedError("not only calls")

        return CallFormat("shipped", start, end, read, "", None, has_text_values=has_text_values)

    def calls_as_text(self) -> str:
        """The calls' field without its escapes, to look for tokens in."""
        return str(self._fields.get("tool_calls")).replace("\\", "")

    def _markers(self, name: str) -> Markers | None:
        field = self._fields.get(name, {})
        markers = Markers(_literal(field, "open").strip(), _literal(field, "close").strip())
        return markers if all(markers) else None


def _parse(field: Mapping[str, Any], text: str) -> list[Call]:
    """Empty unless it is only calls, though transformers skips what it does not understand."""
    from transformers.utils.chat_parsing import parse_response  # Slow to import.

    fields = {"calls": {**field, "repeats": True}, "rest": {"repeats": True, "join": ""}}
    try:
        message = parse_response(text, {"start_anchor": "unused", "fields": fields}, prefix="")
        groups = (each if isinstance(each, list) else [each] for each in message.get("calls", ()))
        functions = [call.get("function", call) for group in groups for call in group]
        calls = [Call(function["name"], function["arguments"]) for function in functions]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
    is_sound = all(type(name) is str and type(values) is dict for name, values in calls)
    return calls if is_sound and not message.get("rest") else []


def _write(block: Block, calls: list[Call], has_text_values: bool) -> None:
    for name, arguments in calls:
        if has_text_values and (schemas := block.schemas):
            arguments = {key: schemas.typed(name, key, text) for key, text in arguments.items()}
        block.begin(name)
        block.call.write(as_json(arguments))


def _literal(field: Mapping[str, Any], key: str) -> str:
    """The text that the field's `open` or `close` is, or that its pattern starts with."""
    if given := field.get(key):
        return str(given[0] if isinstance(given, list) else given)
    start = _LITERAL_START.match(str(field.get(f"{key}_pattern", "")))
    return re.sub(r"\\(.)", r"\1", start[1]) if start else ""
