"""Finds tool calls in an answer: Hermes and Qwen's tags, and Llama 3's bare JSON.

A call is released only when it is complete, because a malformed one has to come back as text.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from worker.protocol.codec import storable
from worker.protocol.to_coordinator import ToolCall
from worker.text.output.stop_matcher import StopMatcher
from worker.text.output.strict import StrictSchema
from worker.text.tags import END_TOOL_CALL, PYTHON_TAG, TOOL_CALL

_BETWEEN_BARE_CALLS = re.compile(r"[\s;,]+")
_OPEN_STRING = r'"(?:[^"\\\x00-\x1f]|\\.)*+'
_UP_TO_AN_OPEN_STRING = re.compile(rf'(?:[^"]|{_OPEN_STRING}")*+{_OPEN_STRING}')
_LABELS = {"name", "type", "id"}


class ToolCallParser:
    def __init__(
        self, names: Collection[str], strict: Mapping[str, StrictSchema] | None = None
    ) -> None:
        self._names = names
        self._strict = strict or {}
        self._calls: list[ToolCall] = []
        self._released = 0
        self._opening: list[str] | None = []  # The answer, while it may be bare JSON.
        self._start = ""  # Its first characters after any white space.
        self._is_bare = False
        self._tag = StopMatcher([TOOL_CALL])
        self._body: list[str] | None = None  # The text after an opening tag.
        self._quoted_tag_at = 0  # In `_body`, the last closing tag that was inside a string.
        self._space: list[str] = []  # Dropped if it turns out to stand beside a call.
        self._follows_call = False

    def feed(self, text: str) -> tuple[str, tuple[ToolCall, ...]]:
        """Return more text and more calls."""
        if not text:
            return "", ()
        if self._opening is not None:
            self._opening.append(text)
            if self._may_be_bare(text):
                return "", ()
            text, self._opening = "".join(self._opening), None
        return self._tagged(text), self._new_calls()

    def flush(self) -> tuple[str, tuple[ToolCall, ...]]:
        text = ""
        if self._opening is not None:
            opening, self._opening = "".join(self._opening), None
            if self._take_bare_calls(opening):
                return "", self._new_calls()
            text = self._tagged(opening)
        if self._body is not None:  # Models often end their turn without the closing tag.
            text += self._close("".join(self._body) + self._tag.flush(), "")
        else:
            text += self._prose(self._tag.flush())
        return text + ("" if self._follows_call else "".join(self._space)), self._new_calls()

    def _may_be_bare(self, text: str) -> bool:
        if self._is_bare:
            return True
        self._start = (self._start + text).lstrip()
        self._is_bare = self._start.startswith(("{", PYTHON_TAG))
        return self._is_bare or PYTHON_TAG.startswith(self._start)

    def _take_bare_calls(self, text: str) -> bool:
        text = text.strip().removeprefix(PYTHON_TAG).lstrip()
        values, at = [], 0
        while at < len(text):
            try:
                value, at = json.JSONDecoder().raw_decode(text, at)
            except (ValueError, RecursionError):
                return False
            values.append(value)
            if between := _BETWEEN_BARE_CALLS.match(text, at):
                at = between.end()
        return self._take(values)

    def _tagged(self, text: str) -> str:
        released = []
        while text:
            before, tag, text = self._tag.feed(text), self._tag.matched, self._tag.rest
            if self._body is None:
                released.append(self._prose(before))
                if tag:
                    self._body, self._quoted_tag_at = [], 0
            else:
                self._body.append(before)
                if tag and self._is_inside_a_string(self._body):
                    self._quoted_tag_at = len(self._body)
                    self._body.append(tag)
                elif tag:
                    released.append(self._close("".join(self._body), tag))
            if tag:
                self._tag = StopMatcher([TOOL_CALL if self._body is None else END_TOOL_CALL])
        return "".join(released)

    def _is_inside_a_string(self, body: list[str]) -> bool:
        unread = "".join(body[self._quoted_tag_at :])
        if self._quoted_tag_at:
            return bool(_UP_TO_AN_OPEN_STRING.fullmatch('"' + unread))
        return _ends_inside_a_string(unread)

    def _prose(self, text: str) -> str:
        if not (prose := text.rstrip()):
            self._space.append(text)
            return ""
        space, self._space = "".join(self._space), [text[len(prose) :]]
        self._follows_call = False
        return space + prose

    def _close(self, body: str, closing_tag: str) -> str:
        self._body = None
        try:
            is_call = self._take([json.loads(body)])
        except (ValueError, RecursionError):
            is_call = False
        if not is_call:
            return self._prose(TOOL_CALL + body + closing_tag)
        self._space, self._follows_call = [], True
        return ""

    def _take(self, values: list[Any]) -> bool:
        """Record the values if every one is a call to a known tool."""
        calls = []
        for index, value in enumerate(values, len(self._calls)):
            if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
                return False
            if name not in self._names or (arguments := _arguments(value)) is None:
                return False
            try:
                encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            except ValueError:  # Python reads NaN, but no client's JSON parser has to.
                return False
            if name in self._strict and not self._strict[name].allows(arguments):
                return False
            calls.append(ToolCall(index, name, storable(encoded)))
        self._calls += calls
        return bool(calls)

    def _new_calls(self) -> tuple[ToolCall, ...]:
        calls, self._released = tuple(self._calls[self._released :]), len(self._calls)
        return calls


def _arguments(call: dict[str, Any]) -> dict[str, Any] | None:
    """None unless they are an object, and all that the call says."""
    keys = call.keys() - _LABELS
    if keys not in (set(), {"arguments"}, {"parameters"}):
        return None
    arguments = call[keys.pop()] if keys else {}
    if isinstance(arguments, str):  # As in OpenAI's API, which some models have learnt from.
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return None
    return arguments if isinstance(arguments, dict) else None


def _ends_inside_a_string(body: str) -> bool:
    try:
        json.loads(body)
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated string")
    except (ValueError, RecursionError):
        pass
    return False
