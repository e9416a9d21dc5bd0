"""JSON schemas: whether a value fits one, and what type a value that was written as text has.

Nothing bounds the cost of `validator` and `typed_arguments`, so answers use them through a Checker.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Protocol

import jsonschema_rs

from worker.text.references import resolve

Schema = dict[str, Any]
Fits = Callable[[Any], bool]

# Only a pattern that looks around or back can backtrack. The others take linear time.
_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000, size_limit=2**22)
_LOCAL_REFERENCE = re.compile(r'"\$ref": "#(/(?:\$defs|definitions)/)?')
_TYPE_OF: dict[type, str] = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TYPE_OF |= {list: "array", dict: "object", type(None): "null"}
_OWN_RULES = {"type", "const", "enum", "pattern", "format", "minLength", "maxLength"}


class Checker(Protocol):
    """One job's work on schemas. What is too costly raises JobError, which names `param`."""

    def problem(self, schema: Schema, param: str) -> str | None:
        """Why the schema cannot be checked."""

    def fits(self, schema: Schema, text: str, param: str) -> bool | None:
        """Whether this JSON fits. None if the schema cannot be checked."""

    def typed(self, schema: Schema, arguments: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments, as `typed_arguments` gives them."""


def validator(schema: Mapping[str, Any]) -> Fits:
    """Raises ValueError, saying why, if the schema cannot be checked."""
    own = {key: rule for key, rule in schema.items() if key != "$schema"}
    if "json-schema.org/draft" in str(schema.get("$schema")):
        own["$schema"] = schema["$schema"]
    try:
        return jsonschema_rs.validator_for(
            own,
            validate_formats=True,
            retriever=_fetch_nothing,
            pattern_options=_PATTERNS,
        ).is_valid
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(str(error).partition("\n")[0][:300]) from None


def _fetch_nothing(uri: str) -> NoReturn:
    raise ValueError("a $ref may only point into its own schema")


def load_json(text: str) -> Any:
    """Raises ValueError. Python reads NaN, but no client's JSON parser has to."""
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def is_json(text: str) -> bool:
    try:
        load_json(text)
    except ValueError:
        return False
    return True


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def typed_arguments(arguments: Mapping[str, Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Give each value that was written as text the type that the tool's schema asks for."""
    objects = _alternatives([parameters], parameters)
    typed = {}
    for key, text in arguments.items():
        rules = [_rule_for(key, schema) for schema in objects]
        options = _alternatives(rules, parameters)
        types = {name for option in options for name in _types(option)}
        typed[key] = _typed(text, types) if options and isinstance(text, str) else text
        if isinstance(text, str) and types > {"string"} and not _takes_text(options, text):
            other = _typed(text, types - {"string"})  # Such as a number, in place of a keyword.
            if any(_fits_alone(option, other) for option in options if _types(option)):
                typed[key] = other
    return typed


def _typed(text: str, types: set[str]) -> Any:
    if "string" in types:  # Kept exactly, even if it looks like a number.
        return None if "null" in types and text in ("null", "None") else text
    try:
        return load_json(text)
    except ValueError:
        pass
    try:  # Templates that print a value, rather than dump it, teach `True` and `['a']`.
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip())
        return load_json(json.dumps(value)) if _TYPE_OF.get(type(value)) in types else text
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _takes_text(options: list[Schema], text: str) -> bool:
    return any("string" in _types(option) and _fits_alone(option, text) for option in options)


def _fits_alone(option: Schema, value: Any) -> bool:
    """By the rules that refer to no other schema."""
    try:
        return validator({key: option[key] for key in option.keys() & _OWN_RULES})(value)
    except ValueError:
        return True


def _rule_for(key: str, schema: Mapping[str, Any]) -> Any:
    named = schema.get("properties")
    if isinstance(named, dict) and key in named:
        return named[key]
    return schema.get("additionalProperties")


def _alternatives(schemas: list[Any], root: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The schemas, and all that they refer to or combine."""
    found: dict[int, dict[str, Any]] = {}
    waiting = list(schemas)
    while waiting:
        if isinstance(node := waiting.pop(), dict) and id(node) not in found:
            found[id(node)] = node
            waiting.append(resolve(node.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(node.get(keyword))
    return list(found.values())


def _types(schema: Mapping[str, Any]) -> list[str]:
    values = [*_listed(schema.get("enum", [])), *([schema["const"]] if "const" in schema else [])]
    return [*map(str, _listed(schema.get("type", []))), *(_TYPE_OF[type(v)] for v in values)]


def _listed(rule: Any) -> list[Any]:
    return rule if isinstance(rule, list) else [rule]


def call_schema(parameters: Mapping[str, dict[str, Any]], arguments_key: str) -> dict[str, Any]:
    """The schema of one call, as a JSON object, to any of these tools."""
    options: list[dict[str, Any]] = []
    definitions: dict[str, Any] = {}
    for name, schema in parameters.items():
        # References start at the document's root, and that is about to move.
        own, arguments = _hoist_definitions(schema, f"t{len(options)}")
        definitions |= own
        properties = {"name": {"const": name}, arguments_key: arguments}
        options.append(
            {
                "type": "object",
                "properties": properties,
                "required": list(properties),
                "additionalProperties": False,
            }
        )
    whole = options[0] if len(options) == 1 else {"anyOf": options}
    return whole | ({"$defs": definitions} if definitions else {})


def _hoist_definitions(schema: dict[str, Any], name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    text = json.dumps(schema)
    points_into_itself = "" in _LOCAL_REFERENCE.findall(text)
    schema = json.loads(
        _LOCAL_REFERENCE.sub(lambda old: f'"$ref": "#/$defs/{name}{"_" if old[1] else ""}', text)
    )
    own = schema.pop("$defs", {}) | schema.pop("definitions", {})
    definitions = {f"{name}_{key}": definition for key, definition in own.items()}
    return definitions | ({name: schema} if points_into_itself else {}), schema
