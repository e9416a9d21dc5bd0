"""A model family: everything that the worker has to know about what the model writes."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class Markers(NamedTuple):
    start: str
    end: str


THINK = Markers("<think>", "</think>")
NAME_AND_CONTENT = {"name": "{name}", "arguments": "{content}"}  # A field's usual `transform`.


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    """One syntax for tool calls. They stand in a block, from `start` to `end`."""

    name: str
    start: str
    end: str  # Empty if the block runs to the end of the turn.
    read: Callable[[str], list[Call]]  # From the text inside a block. Raises ValueError.
    before_name: str  # A block's text up to its first tool's name,
    after_name: str | None  # and from there to the arguments, if known. They open a forced call.
    inner_markers: tuple[str, ...] = ()
    has_json_arguments: bool = False  # So a server's grammar can write them.
    has_text_values: bool = False  # `3` may be a number or a string: the tool's schema decides.
    # Whether the model leaves out the markers. An answer that is only JSON is then a block.
    bare: Literal["never", "sometimes", "usually"] = "never"

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.start, self.end, *self.inner_markers)))

    def opening(self, tool: str | None) -> str:
        """A block up to this tool's arguments, or up to where the model chooses a name."""
        start = ("" if self.bare == "usually" else self.start) + self.before_name
        return start if tool is None or self.after_name is None else start + tool + self.after_name


@dataclass(frozen=True)
class Family:
    """The markers of one model's turn. The default suits a model that shows none."""

    thoughts: tuple[Markers, ...] = (THINK,)  # An answer may start with one. The model's own first.
    answer: Markers | None = None  # Around the answer that follows a thought...
    wraps_every_answer: bool = False  # ...or around any answer.
    calls: CallFormat | None = None
    ends: tuple[str, ...] = ()  # Tokens that end a turn, which the model's files may not list.
    has_channels: bool = False  # The turn is a series of messages with headers, as in gpt-oss.
    found_by: str = "default"

    @property
    def name(self) -> str:
        return self.calls.name if self.calls else "none"

    @property
    def thought(self) -> Markers:
        return self.thoughts[0]

    @property
    def reads_calls(self) -> bool:
        return self.calls is not None

    @functools.cached_property
    def markers(self) -> frozenset[str]:
        """Every string that has a meaning inside a turn."""
        pairs = [*self.thoughts, self.answer or (), self.calls.markers if self.calls else ()]
        return frozenset(marker for pair in pairs for marker in pair if marker)

    def is_inside_turn(self, marker: str) -> bool:
        """Whether a turn may go on after this marker, so that it must not be a stop."""
        return bool(marker) and any(marker in own for own in self.markers)

    def describe(self) -> str:
        start, end = self.thought
        return f"calls: {self.name} ({self.found_by}); reasoning: {start} to {end}"

    def open_thought(self, prompt: str) -> Markers | None:
        """The thought that the prompt ends by opening."""
        ending = prompt[-200:].rstrip()
        return next((pair for pair in self.thoughts if ending.endswith(pair.start)), None)

    def unclosed_thought(self, prefill: str) -> Markers | None:
        """The thought that a prefill starts with, and leaves for the model to finish."""
        pairs = () if self.has_channels else self.thoughts  # Channels are defused in any text.
        return next(
            (t for t in pairs if prefill.startswith(t.start) and t.end not in prefill), None
        )

    def thought_closing(self, thought: Markers) -> str:
        """What the worker writes to end a thought."""
        if self.has_channels and self.answer:  # Left to itself, it might start another thought.
            return f"{thought.end}<|start|>assistant{self.answer.start}"
        return f"\n{thought.end}\n\n" if thought == THINK else thought.end

    def skip_thought(self, prompt: str) -> str:
        """What to append to a prompt so that the model does not think."""
        if (thought := self.open_thought(prompt)) is None:
            return ""
        # A template that puts no line break after the first marker has none around the second.
        return thought.end if prompt.endswith(thought.start) else self.thought_closing(thought)

    def answer_opening(self, prompt: str) -> str:
        """What to append to a prompt so that the answer's own text comes next."""
        start = self.answer.start if self.answer and self.wraps_every_answer else ""
        return self.skip_thought(prompt) + start


def response_reader(field: Mapping[str, Any]) -> Callable[[str], list[Call]]:
    """Reads a block with transformers' ResponseParser, given a response template's field for calls.

    That parser would skip what it does not understand. Here, that makes the block malformed.
    """
    fields = {"calls": {**field, "repeats": True}}
    if field.keys() & {"open", "open_pattern"}:
        fields["rest"] = {"repeats": True, "join": ""}
    spec = {"start_anchor": "unused", "fields": fields}

    def read(block: str) -> list[Call]:
        from transformers.utils.chat_parsing import parse_response  # Slow to import.

        try:
            message = parse_response(block, spec, prefix="")
            found = [call for each in message.get("calls", ()) for call in _listed(each)]
            functions = [call.get("function", call) for call in found]
            calls = [Call(function["name"], function["arguments"]) for function in functions]
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError("not a call") from error
        is_sound = all(type(name) is str and type(values) is dict for name, values in calls)
        if message.get("rest") or not (calls and is_sound):
            raise ValueError("not only calls")
        return calls

    return read


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
