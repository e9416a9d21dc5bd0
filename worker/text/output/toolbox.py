"""The tools that one answer may call, and what makes a call acceptable."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from worker.protocol.codec import storable
from worker.protocol.job import invalid
from worker.protocol.to_coordinator import ToolCall
from worker.text.families.family import Call, CallFormat
from worker.text.output.schemas import Checker


class Toolbox:
    """A call must name one of these tools. A strict tool's arguments must also fit its schema."""

    def __init__(self, functions: Iterable[dict[str, Any]], checker: Checker) -> None:
        self._checker = checker
        self._functions = {function["name"]: function for function in functions}
        self.names = self._functions.keys()

    def require_checkable_schemas(self, is_forced: bool) -> None:
        """Raises JobError for a strict tool that cannot be checked, or too costly a schema."""
        for name, function in self._functions.items():
            if not (function.get("strict") or is_forced):
                continue
            problem = self._checker.problem(self.parameters(name), "tools")
            if problem and function.get("strict"):
                problem = f"has a strict function whose schema cannot be checked: {problem}"
                raise invalid("tools", problem)

    def parameters(self, name: str) -> dict[str, Any]:
        """Raises JobError."""
        function = self._functions[name]
        schema = function.get("parameters") or {}
        if not schema and (misplaced := function.keys() & {"input_schema", "schema", "properties"}):
            raise invalid("tools", f"has a function with {min(misplaced)} in place of parameters")
        if not isinstance(schema, dict) or not all(
            isinstance(schema.get(section, {}), dict) for section in ("$defs", "definitions")
        ):
            raise invalid("tools", "has parameters that are not a JSON schema")
        # Without a type, a grammar would allow arguments that are no object.
        is_combined = schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}
        return schema if is_combined else {"type": "object"} | schema

    def read(self, block: str, call_format: CallFormat) -> list[Call]:
        """The calls in a block, with their values typed. Empty if it is malformed."""
        try:
            calls = call_format.read(block)
            return list(map(self._typed, calls)) if call_format.has_text_values else calls
        except (ValueError, RecursionError):
            return []

    def accept(self, calls: Sequence[Call], first_index: int = 0) -> tuple[ToolCall, ...]:
        """All of the calls, or none if one is not acceptable."""
        accepted = []
        for index, (name, arguments) in enumerate(calls, first_index):
            try:
                encoded = storable(json.dumps(arguments, ensure_ascii=False, allow_nan=False))
            except (ValueError, RecursionError):
                return ()
            if name not in self.names or not self.fits(name, encoded):
                return ()
            accepted.append(ToolCall(index, name, encoded))
        return tuple(accepted)

    def _typed(self, call: Call) -> Call:
        parameters = self._functions.get(call.name, {}).get("parameters")
        if not isinstance(parameters, dict):
            return call
        return Call(call.name, self._checker.typed(parameters, call.arguments))

    def fits(self, name: str, arguments: str, is_forced: bool = False) -> bool:
        """A forced call is held to its schema as a strict one is, if the schema can be checked."""
        if not (self._functions[name].get("strict") or is_forced):
            return True
        return self._checker.fits(self.parameters(name), arguments, "tools") is not False
