"""Answers that have to take a shape: JSON that fits a schema, a forced call, or either of the two.

Each has a list of approaches. The first constrains the model as little as it can, because a grammar
that fights the model's habits makes it ramble. The last is a grammar around the whole answer.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from worker.protocol.to_coordinator import ToolCall
from worker.text.families.family import Call, CallFormat, Family
from worker.text.families.formats import json_objects
from worker.text.output import schemas
from worker.text.output.tool_calls import ToolCallParser
from worker.text.output.toolbox import Toolbox


class Approach(NamedTuple):
    """One way to ask the model."""

    opening: str = ""  # Appended to the rendered prompt.
    schema: dict[str, Any] | None = None  # For the server's grammar.


class Draft(NamedTuple):
    """A finished answer, before or after its shape is checked."""

    text: str
    calls: tuple[ToolCall, ...] = ()
    is_cut: bool = False  # The model did not end it itself.


class JsonFormat:
    """What `response_format` asks for. A server may take it and ignore it, so this checks."""

    def __init__(self, schema: schemas.Schema, checker: schemas.Checker) -> None:
        """Raises JobError for a schema that is too costly."""
        self.schema, self._checker = schema, checker
        self._is_checkable = checker.problem(schema, "response_format") is None

    def fits(self, text: str, by_grammar: bool = True) -> bool:
        if self._is_checkable:
            return bool(self._checker.fits(self.schema, text, "response_format"))
        return by_grammar and schemas.is_json(text)  # Only the grammar can vouch for it.


class Constraint(Protocol):
    param: str  # The request's field that asks for it.
    is_streamed: bool  # What a grammar writes can go to the client as it comes.

    def approaches(self, prompt: str) -> Sequence[Approach]:
        """In the order to try them. Raises JobError."""

    def fulfil(self, output: Draft, approach: Approach, by_grammar: bool) -> Draft | None:
        """What to deliver for a finished answer; None if it does not have the shape."""


class JsonAnswer:
    """`response_format`. With tools, the model is first left free to call one."""

    param = "response_format"
    is_streamed = True

    def __init__(
        self, schema: schemas.Schema, checker: schemas.Checker, family: Family, has_tools: bool
    ) -> None:
        """Raises JobError for a schema that is too costly."""
        self._format = JsonFormat(schema, checker)
        self._schema, self._family, self._has_tools = schema, family, has_tools

    def approaches(self, prompt: str) -> Sequence[Approach]:
        constrained = Approach(self._family.answer_opening(prompt), self._schema)
        return [Approach(), constrained] if self._has_tools else [constrained]

    def fulfil(self, output: Draft, approach: Approach, by_grammar: bool) -> Draft | None:
        if output.calls:
            return Draft("", output.calls)
        return output if self._format.fits(output.text, by_grammar) else None


class ForcedCall:
    """A `tool_choice` that asks for a call. The prompt opens it in the model's own syntax."""

    param = "tool_choice"
    is_streamed = False

    def __init__(self, toolbox: Toolbox, family: Family, call_format: CallFormat) -> None:
        self._toolbox, self._family, self._format = toolbox, family, call_format
        self._parameters = {name: toolbox.parameters(name) for name in toolbox.names}
        self._only_tool = next(iter(toolbox.names)) if len(toolbox.names) == 1 else None

    def approaches(self, prompt: str) -> Sequence[Approach]:
        calls, tool = self._format, self._only_tool
        no_thought = self._family.skip_thought(prompt)
        arguments = self._parameters[tool] if tool and calls.has_json_arguments else None
        lead, is_object, _ = calls.opening(None).partition("{")
        return [
            Approach(no_thought + calls.opening(tool), arguments),
            Approach(
                no_thought + lead if is_object else self._family.answer_opening(prompt),
                self._whole_call,
            ),
        ]

    @functools.cached_property
    def _whole_call(self) -> dict[str, Any]:
        key = "parameters" if "parameters" in (self._format.after_name or "") else "arguments"
        return schemas.call_schema(self._parameters, key)

    def fulfil(self, output: Draft, approach: Approach, by_grammar: bool) -> Draft | None:
        calls = self._toolbox.accept(self._from_json(output.text, approach))
        if not calls:
            parser = ToolCallParser(self._format, self._toolbox)
            block = self._format.opening(self._only_tool) + output.text
            calls = parser.feed(block)[1] + parser.flush(output.is_cut)[1]
        if not calls:
            return None
        call = calls[0]  # A forced answer is exactly one call, with or without a grammar.
        fits = self._toolbox.fits(call.name, call.arguments, is_forced=True)
        return Draft("", (call,)) if fits else None

    def _from_json(self, text: str, approach: Approach) -> list[Call]:
        """What a grammar writes: a whole call, or the arguments of the one that was opened."""
        try:
            value, end = json.JSONDecoder().raw_decode(text := text.lstrip())
            if isinstance(value, dict) and self._is_whole_call(value):
                return json_objects.read(text[:end])
        except (ValueError, RecursionError):
            return []
        tool = self._only_tool
        if tool and isinstance(value, dict) and approach.schema is self._parameters[tool]:
            return [Call(tool, value)]
        return []

    def _is_whole_call(self, value: dict[str, Any]) -> bool:
        has_arguments = value.keys() in ({"name", "arguments"}, {"name", "parameters"})
        return has_arguments and str(value["name"]) in self._toolbox.names
