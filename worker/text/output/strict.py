"""Checks a strict tool's arguments, since no server's grammar covers a call that is optional.

General validators run a schema's regular expressions and follow its links, so one request could
stall the worker. This one takes time in proportion to schema times value, and refuses the rest.
"""

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

from worker.protocol.job import JobError, invalid

_TYPES: dict[str, Callable[[Any], bool]] = {
    "null": lambda value: value is None,
    "boolean": lambda value: type(value) is bool,
    "integer": lambda value: type(value) is int or (type(value) is float and value.is_integer()),
    "number": lambda value: type(value) in (int, float),
    "string": lambda value: type(value) is str,
    "array": lambda value: type(value) is list,
    "object": lambda value: type(value) is dict,
}
# The type that each keyword limits, and its test of a value against the limit.
_LIMITS: dict[str, tuple[str, Callable[[Any, Any], bool]]] = {
    "minimum": ("number", operator.ge),
    "maximum": ("number", operator.le),
    "exclusiveMinimum": ("number", operator.gt),
    "exclusiveMaximum": ("number", operator.lt),
    "multipleOf": ("number", lambda value, step: not Fraction(str(value)) % Fraction(str(step))),
    "minLength": ("string", lambda value, limit: len(value) >= limit),
    "maxLength": ("string", lambda value, limit: len(value) <= limit),
    "minItems": ("array", lambda value, limit: len(value) >= limit),
    "maxItems": ("array", lambda value, limit: len(value) <= limit),
}
_NOTES = {"$schema", "$comment", "$defs", "definitions"}
_NOTES |= {"title", "description", "default", "examples", "deprecated"}


class StrictSchema:
    def __init__(self, schema: Any) -> None:
        """Raises JobError unless every keyword can be checked."""
        self._root = schema
        seen, waiting = set(), [schema]
        while waiting:
            node = waiting.pop()
            if not isinstance(node, dict | bool):
                raise invalid("tools", "has parameters that are not a JSON schema")
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                for keyword, rule in node.items():
                    waiting += self._schemas_in(keyword, rule)

    def allows(self, arguments: dict[str, Any]) -> bool:
        known: dict[tuple[int, int], bool] = {}

        def fits(value: Any, schema: Any) -> bool:
            if isinstance(schema, bool):
                return schema
            if (pair := (id(value), id(schema))) not in known:
                known[pair] = False  # Ends a cycle of references.
                known[pair] = all(obeys(value, schema, *entry) for entry in schema.items())
            return known[pair]

        def obeys(value: Any, schema: dict[str, Any], keyword: str, rule: Any) -> bool:
            match keyword, value:
                case "type", _:
                    return any(_TYPES[name](value) for name in _listed(rule))
                case "const", _:
                    return _same(value, rule)
                case "enum", _:
                    return any(_same(value, option) for option in rule)
                case "anyOf", _:
                    return any(fits(value, option) for option in rule)
                case "allOf", _:
                    return all(fits(value, part) for part in rule)
                case "$ref", _:
                    return fits(value, self._target(rule))
                case "items", list():
                    return all(fits(item, rule) for item in value)
                case "required", dict():
                    return all(name in value for name in rule)
                case "properties", dict():
                    return all(fits(value[name], rule[name]) for name in value if name in rule)
                case "additionalProperties", dict():
                    named = schema.get("properties", {})
                    return all(fits(value[name], rule) for name in value if name not in named)
                case _ if keyword in _LIMITS:
                    kind, is_within = _LIMITS[keyword]
                    return not _TYPES[kind](value) or is_within(value, rule)
            return True

        try:
            return fits(arguments, self._root)
        except RecursionError:
            return False

    def _schemas_in(self, keyword: str, rule: Any) -> list[Any]:
        match keyword, rule:
            case "properties", dict():
                return list(rule.values())
            case "anyOf" | "allOf", list():
                return list(rule)
            case "items" | "additionalProperties", _:
                return [rule]
            case "$ref", str():
                return [self._target(rule)]
            case ("const", _) | ("enum", list()):
                return []
            case "type", _ if all(str(name) in _TYPES for name in _listed(rule)):
                return []
            case "required", list() if all(isinstance(name, str) for name in rule):
                return []
            case "multipleOf", 0:
                pass
            case _ if keyword in _NOTES or (keyword in _LIMITS and _TYPES["number"](rule)):
                return []
        raise _uncheckable(keyword)

    def _target(self, reference: str) -> Any:
        document, *steps = unquote(reference).split("/")
        node: Any = self._root if document == "#" else None
        try:
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                node = node[int(name) if isinstance(node, list) else name]
        except (LookupError, TypeError, ValueError):
            node = None
        if node is None:
            raise _uncheckable("$ref")
        return node


def _listed(rule: Any) -> list[Any]:
    return rule if isinstance(rule, list) else [rule]


def _same(one: Any, other: Any) -> bool:
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _uncheckable(keyword: str) -> JobError:
    problem = f"has a strict function whose {keyword[:100]} cannot be checked"
    return invalid("tools", f"{problem}: force the call, or turn strict off")
