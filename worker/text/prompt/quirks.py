"""How a template wants a message's fields. Each quirk is found by trying the template."""

import hashlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Literal

from worker.text.prompt import samples
from worker.text.prompt.formats import Chat

# Renders a chat with some variables. Empty if the template raises.
Attempt = Callable[[Chat, Mapping[str, Any]], str]

_ABOUT_THINKING = re.compile(r"\b\w*(?:think|thought|reason|plan|analysis)\w*", re.ASCII)
_NEGATION = re.compile(r"(?:\b|_)(?:no|non|disable|skip|without)_?(?:think|thought|reason)")
# A template that expects a string may print a list of parts as it is.
_PRINTED_PART = re.compile(r"""\[\{(['"])type\1: \1(?:text|thinking|reasoning)\1""")
_WORDS_FOR_OFF = ("off", "none", "disabled", "no_think", "nothink", "non-thinking", "chat")
_EFFORT = "reasoning_effort"
_ID_SHAPES = [(prefix, n) for prefix in ("", "call_") for n in (9, 24, *range(6, 41))]


class Quirks:
    """Puts a chat's fields into the form that one template reads."""

    def __init__(self, source: str, attempt: Attempt) -> None:
        self._attempt = attempt
        self._roles_with_parts: set[str] = set()
        self._id_shape: tuple[str, int] | None = None
        self._numbering: Literal["chat", "turn"] | None = None  # What Kimi's ids count through.
        self._needs_text_arguments = self._takes_text_arguments = False
        self._reasoning_field: str | None = None
        self._reasoning_part: str | None = None
        # Each search uses what those before it found.
        self._find_roles_with_parts()
        self._find_form_of_calls()
        self._find_numbering_of_calls()
        self._find_place_of_reasoning(source)

    def adapt(self, chat: Chat) -> Chat:
        return [
            self._adapted(m) if len(m) > 2 or self._roles_with_parts else m  # More than plain text.
            for m in self.with_own_ids(chat)
        ]

    def with_own_ids(self, chat: Chat) -> Chat:
        if self._numbering:
            chat = _with_numbered_ids(chat, restarts=self._numbering == "turn")
        return [_with_shaped_ids(m, *self._id_shape) for m in chat] if self._id_shape else chat

    def _adapted(self, original: Mapping[str, Any]) -> dict[str, Any]:
        message = dict(original)
        if message["role"] in self._roles_with_parts and isinstance(message.get("content"), str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_calls" in message:
            message["tool_calls"] = list(map(self._adapted_call, message["tool_calls"]))
        if self._reasoning_field and "reasoning_content" in message:
            message[self._reasoning_field] = message["reasoning_content"]
        if (kind := self._reasoning_part) and message.get("reasoning_content"):
            said = [{"type": "text", "text": original["content"]}] if original["content"] else []
            message["content"] = [{"type": kind, kind: message["reasoning_content"]}, *said]
        return message

    def _adapted_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str):
            arguments = arguments if self._takes_text_arguments else {"arguments": arguments}
        elif self._needs_text_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _shows(self, chat: Chat, text: str) -> bool:
        has_calls = any("tool_calls" in message for message in chat)
        prompt = self._attempt(self.adapt(chat), samples.TOOLS if has_calls else {})
        return text in prompt and not _PRINTED_PART.search(prompt)

    def _find_roles_with_parts(self) -> None:
        for role, chat, text in (
            ("user", samples.ASKED, samples.QUESTION),
            ("assistant", samples.PLAIN, samples.ANSWER),
            ("system", samples.WITH_SYSTEM, samples.SYSTEM),
            ("tool", samples.tool_loop(), samples.RESULT),
        ):
            if not self._shows(chat, text):
                self._roles_with_parts.add(role)
                if not self._shows(chat, text):
                    self._roles_with_parts.remove(role)

    def _find_form_of_calls(self) -> None:
        loop = samples.tool_loop(call_id="an id-from_elsewhere" * 3)
        for as_text, id_shape in itertools.product((False, True), (None, *_ID_SHAPES)):
            self._needs_text_arguments, self._id_shape = as_text, id_shape
            if self._shows(loop, samples.ARGUMENT):
                break
        else:
            self._needs_text_arguments, self._id_shape = False, None
        self._takes_text_arguments = True
        broken = samples.tool_loop(arguments="{" + samples.ARGUMENT)
        self._takes_text_arguments = self._shows(broken, "{" + samples.ARGUMENT)

    def _find_numbering_of_calls(self) -> None:
        """Kimi knows a call as `functions.NAME:INDEX`. Most of its templates print only the id."""
        chat = [*samples.tool_loop(), *samples.tool_loop()]
        first, second = (f"<|tool_call_begin|>functions.{samples.TOOL}:{n}" for n in (0, 1))
        self._numbering = "chat"
        if not self._shows(chat, second):
            self._numbering = "turn" if self._shows(chat, first) else None

    def _find_place_of_reasoning(self, source: str) -> None:
        thought = {"reasoning_content": samples.THOUGHT}
        answered = [*samples.ASKED, {"role": "assistant", "content": samples.ANSWER, **thought}]
        chats = answered, samples.tool_loop(samples.CALL_ID, None, **thought)
        for self._reasoning_field in (None, *sorted(set(_ABOUT_THINKING.findall(source)))):
            if any(self._shows(chat, samples.THOUGHT) for chat in chats):
                return
        self._reasoning_field = None
        for self._reasoning_part in ("thinking", "reasoning"):
            if self._shows(answered, samples.THOUGHT) and self._shows(answered, samples.ANSWER):
                return
        self._reasoning_part = None


def thinking_off(source: str, attempt: Attempt) -> dict[str, Any]:
    """The variables that make the model think as little as it can."""
    words = [word for word in _WORDS_FOR_OFF if f"'{word}'" in source or f'"{word}"' in source]

    def asked(name: str, value: object) -> str:
        return attempt(samples.ASKED, {name: value})

    def only_prints(name: str, value: object) -> bool:
        other = asked(name, samples.NAME)
        return samples.NAME in other and other.replace(samples.NAME, str(value)) == asked(
            name, value
        )

    off: dict[str, Any] = {}
    for name in sorted(set(_ABOUT_THINKING.findall(source))):
        negated = bool(_NEGATION.search(name))
        modes = [("on", word) for word in words]
        # A switch, then a mode, then a budget.
        for yes, no in modes if name == _EFFORT else [(not negated, negated), *modes, (512, 0)]:
            thinking, silent = asked(name, yes), asked(name, no)
            is_control = silent not in ("", thinking) and not only_prints(name, no)
            if is_control and (thinking or isinstance(no, str)):
                off[name] = no
                break
    if asked(_EFFORT, "none"):
        is_unknown_word = not off and only_prints(_EFFORT, "none") and "none" not in words
        off.setdefault(_EFFORT, "low" if is_unknown_word else "none")
    return off


def with_descriptions(tool: dict[str, Any]) -> dict[str, Any]:
    """Fills in what OpenAI's API lets a client leave out, and some templates cannot do without."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    parameters = function.get("parameters", {})
    if isinstance(parameters, dict):
        parameters = _described({"type": "object", "properties": {}, "required": []} | parameters)
    function |= {"description": function.get("description", ""), "parameters": parameters}
    return {"type": "function", **tool, "function": function}


def _described(schema: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(properties := schema.get("properties"), dict):
        return schema
    described = {
        name: _described({"description": ""} | each) if isinstance(each, dict) else each
        for name, each in properties.items()
    }
    return schema | {"properties": described}


def _with_numbered_ids(chat: Chat, restarts: bool) -> Chat:
    numbered: list[Mapping[str, Any]] = []
    new_ids: dict[object, list[str]] = defaultdict(list)  # A client may give two calls one id.
    numbers = itertools.count()
    for message in chat:
        if "tool_calls" in message:
            numbers = itertools.count() if restarts else numbers
            new_ids.clear()
            calls = []
            for call in message["tool_calls"]:
                calls.append(call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"})
                new_ids[call.get("id")].append(calls[-1]["id"])
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and (waiting := new_ids[message.get("tool_call_id")]):
            message = {**message, "tool_call_id": waiting.pop(0)}
        numbered.append(message)
    return numbered


def _with_shaped_ids(message: Mapping[str, Any], prefix: str, length: int) -> Mapping[str, Any]:
    if message["role"] == "tool":
        return {**message, "tool_call_id": _shaped_id(message.get("tool_call_id"), prefix, length)}
    if "tool_calls" not in message:
        return message
    calls = [c | {"id": _shaped_id(c.get("id"), prefix, length)} for c in message["tool_calls"]]
    return {**message, "tool_calls": calls}


def _shaped_id(call_id: object, prefix: str, length: int) -> str:
    """The same id always gives the same, so a result finds its call and a prefix stays cached."""
    if re.fullmatch(rf"{prefix}[A-Za-z0-9]{{{length}}}", text := str(call_id)):
        return text
    return prefix + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:length]
