"""A model's own chat template. What it accepts and which markers it uses is found by trying it."""

import contextlib
import re
from _thread import RLock  # Unlike `threading`'s, gevent leaves it a lock for real threads.
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from cachetools import LRUCache, cached

from worker.protocol.job import JobError, invalid
from worker.text.prompt import quirks, repairs, samples
from worker.text.prompt.boundaries import Boundaries
from worker.text.prompt.formats import Chat
from worker.text.prompt.plain_schemas import with_plain_schema
from worker.text.prompt.repairs import Repair

# Renders a chat with some variables, with or without the generation prompt. May raise anything.
Apply = Callable[[Chat, Mapping[str, Any], bool], str]

_SHAPE_CACHE_BYTES = 2**21
_ENTRY_BYTES, _MESSAGE_SHAPE_BYTES = 500, 100


class _Verdict(NamedTuple):
    repairs: Collection[Repair] | None  # None if the template loses text whatever is done.
    size: int  # The bytes of the shape that it is for.


class TemplateFormat:
    """Renders a chat so that all of its text reaches the model, or refuses it.

    Templates drop what they do not expect, and say nothing. So a chat of each new shape is first
    rendered with sample texts, and repaired as little as it takes for every one of them to show.
    """

    name = "template"

    def __init__(self, source: str, apply: Apply, added_tokens: Iterable[str]) -> None:
        """Raises JobError if the template cannot even show a single question."""
        self._apply = apply
        self._quirks = quirks.Quirks(source, lambda *given: _or_empty(apply, *given))
        verdicts: LRUCache[Any, _Verdict] = LRUCache(_SHAPE_CACHE_BYTES, lambda each: each.size)
        self._verdict_on = cached(verdicts, lock=RLock())(self._judge)
        self.shows_whole_schemas = any(
            self._shows(chat, samples.INDIRECT_TOOLS, [samples.ARGUMENT, samples.RESULT])
            for chat in (samples.PLAIN, samples.WITH_SYSTEM)
        )
        self.render(samples.ASKED, {})
        self.shows_earlier_turns = self._shows(
            samples.PLAIN, {}, [samples.QUESTION, samples.ANSWER]
        )
        self.renders_tools = any(
            self._shows(chat, samples.TOOLS, [samples.TOOL])
            for chat in (samples.PLAIN, samples.WITH_SYSTEM)
        )
        self._tools_need_system = not self._shows(samples.ASKED, samples.TOOLS, [samples.TOOL])
        self.named_roles = frozenset(filter(self._shows_name_of, ("system", "user", "assistant")))
        self._thinking_off = quirks.thinking_off(source, self._attempt)

        found = Boundaries(source, self._attempt, added_tokens)
        self.markers, self.role_markers = found.markers, found.role_markers
        self.end_of_turn, self.deleted = found.end_of_turn, found.deleted

    def render(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        if "tools" in variables and self._tools_need_system and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": repairs.BLANK}, *chat]
        needed = self._verdict_on(samples.shape_of(chat), "tools" in variables).repairs
        chat = _repaired(chat, needed or ())
        try:
            prompt = self._render_with_any_tools(chat, variables)
        except Exception as error:  # A template can raise anything.
            problem = f"the model's chat template refuses these messages: {error}"
            raise JobError("invalid_request", problem, "messages") from None
        if needed is None:
            raise invalid("messages", "would not all be shown by the model's chat template")
        return prompt

    def render_as_given(
        self, chat: Chat, variables: Mapping[str, Any], add_generation_prompt: bool = True
    ) -> str:
        """With the fields in the form that the template reads, but unrepaired. Raises anything."""
        return self._apply(self._quirks.adapt(chat), variables, add_generation_prompt)

    def with_own_ids(self, chat: Chat) -> Chat:
        return self._quirks.with_own_ids(chat)

    def effort_variables(self, effort: str) -> Mapping[str, Any]:
        return self._thinking_off if effort == "none" else {"reasoning_effort": effort}

    def _render_with_any_tools(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        if "tools" in variables:
            if not self.shows_whole_schemas:
                variables = {**variables, "tools": [*map(with_plain_schema, variables["tools"])]}
            with contextlib.suppress(Exception):
                return self.render_as_given(chat, variables)
            variables = {**variables, "tools": [*map(quirks.with_descriptions, variables["tools"])]}
        return self.render_as_given(chat, variables)

    def _judge(self, shape: tuple[samples.MessageShape, ...], has_tools: bool) -> _Verdict:
        size = _ENTRY_BYTES + _MESSAGE_SHAPE_BYTES * len(shape)
        return _Verdict(self._find_repairs(shape, has_tools), size)

    def _find_repairs(
        self, shape: tuple[samples.MessageShape, ...], has_tools: bool
    ) -> Collection[Repair] | None:
        chat, texts = samples.chat_of(shape)
        variables = samples.TOOLS if has_tools else {}
        if has_tools:
            texts.append(samples.UNCALLED_TOOL)
        if self._shows(chat, variables, texts):
            return ()
        # Start from all repairs, and do without as many as possible.
        needed, best = set(repairs.ALL), _repaired(chat, repairs.ALL)
        works = self._shows(best, variables, texts)
        for repair in repairs.WORST_FIRST * 2:  # One may only have been needed because of another.
            lighter = _repaired(chat, needed - {repair})
            if lighter == best:
                needed.discard(repair)
            elif self._shows(lighter, variables, texts):
                needed.discard(repair)
                best, works = lighter, True
        return needed if works else None

    def _shows(self, chat: Chat, variables: Mapping[str, Any], texts: Iterable[str]) -> bool:
        prompt = self._attempt(chat, variables)
        return bool(prompt) and set(re.findall(samples.ANY_TEXT, prompt)).issuperset(texts)

    def _shows_name_of(self, role: str) -> bool:
        chat = samples.WITH_SYSTEM if role == "system" else samples.PLAIN
        named = [{**m, "name": samples.NAME} if m["role"] == role else m for m in chat]
        return self._shows(named, {}, [samples.NAME])

    def _attempt(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        return _or_empty(self.render_as_given, chat, variables)


def _or_empty(apply: Apply, chat: Chat, variables: Mapping[str, Any]) -> str:
    try:
        return apply(chat, variables, True)
    except Exception:
        return ""


def _repaired(chat: Chat, needed: Collection[Repair]) -> Chat:
    for repair in repairs.ALL:
        if repair in needed:
            chat = repair(chat)
    return chat
