"""Takes markers and calls from the `response_template` that a model ships for transformers."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from worker.text.families.family import Call, CallFormat, Markers, response_reader

# The plain text that a pattern starts with, after any white space.
_LITERAL_START = re.compile(r"(?:\\s[*+?]|\\n[*?]|\^)*((?:(?:\\\W|[^\\.()\[{|*+?$])(?![*?{]))*)")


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
        read_whole = response_reader(field)

        def read(block: str) -> list[Call]:
            return read_whole(start + block + end)

        return CallFormat("shipped", start, end, read, "", None, has_text_values=has_text_values)

    def calls_as_text(self) -> str:
        """The calls' field without its escapes, to look for tokens in."""
        return str(self._fields.get("tool_calls")).replace("\\", "")

    def _markers(self, name: str) -> Markers | None:
        field = self._fields.get(name, {})
        markers = Markers(_literal(field, "open").strip(), _literal(field, "close").strip())
        return markers if all(markers) else None


def _literal(field: Mapping[str, Any], key: str) -> str:
    """The text that the field's `open` or `close` is, or that its pattern starts with."""
    if given := field.get(key):
        return str(given[0] if isinstance(given, list) else given)
    start = _LITERAL_START.match(str(field.get(f"{key}_pattern", "")))
    return re.sub(r"\\(.)", r"\1", start[1]) if start else ""
