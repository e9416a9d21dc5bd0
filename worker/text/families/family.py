"""A model family: everything that the worker has to know about what the model writes."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from worker.text.families.block import OVER, Block, Reading

Reader = Callable[[Block], Reading[None]]  # Of the calls inside a block. Raises MalformedError.


class Markers(NamedTuple):
    start: str
    end: str


THINK = Markers("<think>", "</think>")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    """One syntax for tool calls. They stand in a block, from `start` to `end`."""

    name: str
    start: str
    end: str  # Empty if the block runs to the end of the turn.
    reader: Reader
    before_name: str  # A block's text up to its first tool's name,
    after_name: str | None  # and from there to the arguments, if known. They open a forced call.
    inner_markers: tuple[str, ...] = ()
    has_json_arguments: bool = False
    has_text_values: bool = False  # `3` may be a number or a string: the tool's schema decides.
    # Whether the model leaves out the markers. An answer that is only JSON is then a block.
    bare: Literal["never", "sometimes", "usually"] = "never"

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.start, self.end, *self.inner_markers)))

    def read(self, text: str) -> list[Call]:
        """The inside of a whole block that needs no mending. Raises ValueError."""
        block = Block(self.start, self.end)
        block.feed(text + OVER)
        for step in (block.skip_space(), self.reader(block), block.expect(rf"\s*{OVER}")):
            next(step, None)
        if any(call.is_mended for call in block.calls):
            raise ValueError("it needs mending")
        return [Call(call.name, json.loads(call.arguments)) for call in block.calls]

    def opening(self, tool: str | None) -> str:
        """A block up to this tool's arguments, or up to where the model chooses a name."""
        start = ("" if self.bare == "usually" else self.start) + self.before_name
        if tool is None or self.after_name is None:
            return start
        return (start + tool + self.after_name).rstrip(" ")  # A space belongs to the next token.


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
