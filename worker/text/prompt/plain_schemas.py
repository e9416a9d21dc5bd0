"""Tools' schemas for a template that writes out each parameter by its `type`.

Such a template follows no `$ref` and no `anyOf`, which is how pydantic spells a nested model and
an optional field. The model would see a parameter of no type.
"""

import json
from typing import Any

from worker.text.references import resolve

_MAX_INLINED = 1000  # For one tool. References to references can double a schema at each step.
_MAX_DEPTH = 32
_MAX_CHOICES_CHARACTERS = 8192  # Choices within choices double their escapes.


def with_plain_schema(tool: dict[str, Any], keeps_choices: bool = False) -> dict[str, Any]:
    """A schema that is plain already stays as it is, key order and all."""
    parameters = tool["function"].get("parameters")
    if not isinstance(parameters, dict):
        return tool
    plain = _Inliner(parameters, keeps_choices).plain(parameters, (id(parameters),))
    return tool | {"function": tool["function"] | {"parameters": plain}}


class _Inliner:
    def __init__(self, root: dict[str, Any], keeps_choices: bool) -> None:
        self._root, self._keeps_choices = root, keeps_choices
        self._inlined = 0

    def plain(self, schema: Any, within: tuple[int, ...]) -> Any:
        """`within` has the ids of the schemas around this one."""
        if not isinstance(schema, dict):
            return schema
        within, own = (*within, id(schema)), dict(schema)
        if isinstance(properties := own.get("properties"), dict):
            own["properties"] = {name: self.plain(p, within) for name, p in properties.items()}
        if "items" in own:
            own["items"] = self.plain(own["items"], within)
        if isinstance(target := resolve(own.get("$ref"), self._root), dict):
            del own["$ref"]
            own = _merged(self._inline(target, within), own)
        if isinstance(own.get("allOf"), list):
            for part in own.pop("allOf"):
                own = _merged(self.plain(part, within), own)
        for keyword in ("anyOf", "oneOf"):
            if isinstance(own.get(keyword), list):
                options = [self.plain(option, within) for option in own.pop(keyword)]
                if self._keeps_choices:
                    own[keyword] = options
                else:
                    own = _with_options(own, [each for each in options if isinstance(each, dict)])
        if self._keeps_choices:
            return own
        if "const" in own:
            own.setdefault("enum", [own["const"]])
        if isinstance(types := own.get("type"), list) and len(types) == 2 and "null" in types:
            own |= {"type": types[1] if types[0] == "null" else types[0], "nullable": True}
        return own

    def _inline(self, target: dict[str, Any], within: tuple[int, ...]) -> Any:
        self._inlined += 1
        if id(target) in within or len(within) > _MAX_DEPTH or self._inlined > _MAX_INLINED:
            return {"type": target.get("type", "object")}
        return self.plain(target, within)


def _merged(base: Any, own: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(base, dict):
        return own
    merged = base | own
    for key in ("properties", "required"):
        match base.get(key), own.get(key):
            case dict(first), dict(second):
                merged[key] = first | second
            case list(names), list(more):
                merged[key] = names + more
    return merged


def _with_options(own: dict[str, Any], options: list[dict[str, Any]]) -> dict[str, Any]:
    others = [option for option in options if option.get("type") != "null"]
    if len(others) < len(options):
        own = own | {"nullable": True}
    if len(others) < 2:
        return _merged(others[0], own) if others else own
    # The description is the one place that every template shows in full.
    choices = f"One of: {json.dumps(others, ensure_ascii=False)}"[:_MAX_CHOICES_CHARACTERS]
    return own | {"description": f"{own.get('description', '')} {choices}".lstrip()}
