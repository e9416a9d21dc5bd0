"""The interface of a prompt format, and the two fixed formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from worker.protocol.job import invalid

Chat = Sequence[Mapping[str, Any]]  # Messages as chat templates take them, already defused.


class Format(Protocol):
    """How a model wants a conversation written out."""

    name: str
    markers: frozenset[str]  # Every string that has a meaning in this format.
    role_markers: frozenset[str]  # Those that open a turn.
    end_of_turn: str
    deleted: frozenset[str]  # What it takes out of a message's text.
    renders_tools: bool
    shows_earlier_turns: bool
    named_roles: frozenset[str]  # The roles whose `name` it shows.

    def render(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        """The prompt, up to where the answer starts. Raises JobError."""

    def effort_variables(self, effort: str) -> Mapping[str, Any]:
        """The variables that ask for this much reasoning."""


@dataclass
class FixedFormat:
    name: str
    openers: Mapping[str, str]
    role_markers: frozenset[str]
    end_of_turn: str
    separator: str = ""
    renders_tools = False
    shows_earlier_turns = True
    named_roles = deleted = frozenset[str]()

    def __post_init__(self) -> None:
        self.markers = self.role_markers | {self.end_of_turn}

    def render(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        if variables:
            raise invalid("chat_template_kwargs", f"has no effect on the {self.name} format")
        closer = self.end_of_turn + self.separator
        turns = (self.openers[message["role"]] + message["content"] + closer for message in chat)
        return "".join(turns) + self.openers["assistant"]

    def effort_variables(self, effort: str) -> Mapping[str, Any]:
        return {}


def oasst(eos: str) -> FixedFormat:
    openers = {"system": "<|system|>", "user": "<|prompter|>", "assistant": "<|assistant|>"}
    return FixedFormat("oasst", openers, frozenset(openers.values()), eos)


def chatml() -> FixedFormat:
    openers = {role: f"<|im_start|>{role}\n" for role in ("system", "user", "assistant")}
    return FixedFormat("chatml", openers, frozenset({"<|im_start|>"}), "<|im_end|>", "\n")
