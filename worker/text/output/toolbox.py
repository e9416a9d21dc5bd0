"""The tools that one answer may call, and what makes a call acceptable."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from worker.protocol.codec import storable
from worker.protocol.job import invalid
from worker.protocol.to_coordinator import ToolCall
from worker.text.families.family import Call, CallFormat
from worker.text.output import schemas


class Toolbox:
    """A call must name one of these tools. A strict tool's arguments must also fit its schema."""

    def __init__(self, functions: Iterable[dict[str, Any]]) -> None:
        self._functions = {function["name"]: function for function in functions}
        self.names = self._functions.keys()

    @property
    def has_strict_tools(self) -> bool:
        return any(function.get("strict") for function in self._functions.values())

    def require_checkable_schemas(self) -> None:
        """Raises JobError for a strict tool that cannot be checked. Many schemas take a while."""
        for name, function in self._functions.items():
            try:
                if function.get("strict"):
                    schemas.validator(self.parameters(name), checks_formats=True)
            except ValueError as error:
                problem = f"has a strict function whose schema cannot be checked: {error}"
                raise invalid("tools", problem) from None

    def parameters(self, name: str) -> dict[str, Any]:
        """Raises JobError."""
        schema = self._functions[name].get("parameters") or {}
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
        except (ValueError, RecursionError):
            return []
        return list(map(self._typed, calls)) if call_format.has_text_values else calls

    def accept(self, calls: Sequence[Call], first_index: int = 0) -> tuple[ToolCall, ...]:
        """All of the calls, or none if one is not acceptable."""
        accepted = []
        for index, (name, arguments) in enumerate(calls, first_index):
            try:
                encoded = storable(json.dumps(arguments, ensure_ascii=False, allow_nan=False))
                if name not in self.names or not self.fits(name, json.loads(encoded)):
                    return ()
            except (ValueError, RecursionError):
                return ()
            accepted.append(ToolCall(index, name, encoded))
        return tuple(accepted)

    def _typed(self, call: Call) -> Call:
        parameters = self._functions.get(call.name, {}).get("parameters")
        if not isinstance(parameters, dict):
            return call
        return Call(call.name, schemas.typed_arguments(call.arguments, parameters))

    def fits(self, name: str, arguments: Any, as_if_strict: bool = False) -> bool:
        """True also if the schema cannot be checked."""
        is_strict = bool(self._functions[name].get("strict"))
        if is_strict or as_if_strict:
            with contextlib.suppress(ValueError):
                return schemas.validator(self.parameters(name), is_strict)(arguments)
        return True
