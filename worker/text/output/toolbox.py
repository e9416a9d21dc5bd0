"""The tools that one answer may call, and what makes a call acceptable."""

from collections.abc import Collection, Iterable
from typing import Any

from worker.protocol.job import GenerateJob, invalid
from worker.text.output.schemas import Checker, load_json


class Toolbox:
    """A strict tool's arguments must fit its schema. A forced call's too, and its name as well."""

    def __init__(
        self,
        functions: Iterable[dict[str, Any]],
        checker: Checker,
        is_forced: bool = False,
        is_single: bool = False,
    ) -> None:
        self._checker = checker
        self._functions = {function["name"]: function for function in functions}
        self.names = self._functions.keys()
        self.is_forced, self.is_single = is_forced, is_single

    @classmethod
    def of(cls, job: GenerateJob, checker: Checker) -> "Toolbox":
        """Raises JobError for a strict tool that cannot be checked, or too costly a schema."""
        functions = [tool["function"] for tool in job.tools if job.tool_choice != "none"]
        offered = (function for function in functions if job.tool_name in (None, function["name"]))
        toolbox = cls(offered, checker, job.tool_choice == "required", job.tool_name is not None)
        for name in filter(toolbox.is_checked, toolbox.names):
            problem = checker.problem(toolbox.parameters(name), "tools")
            if problem and toolbox.is_strict(name):
                problem = f"has a strict function whose schema cannot be checked: {problem}"
                raise invalid("tools", problem)
        return toolbox

    def allows(self, name: str) -> bool:
        """An unknown tool too, so that the client can tell the model that there is none."""
        return name in self.names or (bool(self.names) and not self.is_forced)

    def is_strict(self, name: str) -> bool:
        return bool(self._functions.get(name, {}).get("strict"))

    def is_checked(self, name: str) -> bool:
        return self.is_forced or self.is_strict(name) or not self.names

    def problem(self, name: str, arguments: str) -> str | None:
        if not self.allows(name):
            return "a call of a tool that it may not use"
        try:
            is_object = isinstance(load_json(arguments), dict)
        except ValueError:
            is_object = False
        if not is_object:
            return "a call whose arguments are not a JSON object"
        if not self.is_checked(name):
            return None
        # Where a forced call's schema cannot be checked, any object has to do.
        fits = self._checker.fits(self.parameters(name), arguments, "tools") is not False
        return None if fits else "a call that does not fit its schema"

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

    def keys_of(self, tool: str) -> Collection[str]:
        properties = self._declared(tool).get("properties")
        return properties.keys() if isinstance(properties, dict) else ()

    def typed(self, tool: str, key: str, text: str) -> Any:
        """A value that was written as text, with the type that the tool's schema gives it."""
        schema = self._declared(tool)
        return self._checker.typed(schema, {key: text})[key] if schema else text

    def _declared(self, tool: str) -> dict[str, Any]:
        parameters = self._functions.get(tool, {}).get("parameters")
        return parameters if isinstance(parameters, dict) else {}
