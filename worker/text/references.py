"""References within a JSON schema."""

from typing import Any
from urllib.parse import unquote


def resolve(reference: object, root: Any) -> Any:
    """What a `$ref` points to within its own schema, or None."""
    document, *steps = unquote(str(reference)).split("/")
    node = root if document == "#" else None
    for step in steps:
        name = step.replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(name) if isinstance(node, dict) else None
    return node
