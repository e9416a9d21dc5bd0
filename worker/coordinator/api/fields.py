"""Reads a request's fields strictly: what could change the answer is honoured or refused."""

import re
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from worker.protocol import codec
from worker.protocol.job import JobError, invalid

S = TypeVar("S", bound=Struct)

MAX_DEPTH = 64

_OBJECT = msgspec.json.Decoder(dict[str, Any])
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_NO_EFFECT = {
    "annotations",
    "metadata",
    "parsed",  # The `openai` package adds it to messages, which clients then send back.
    "private_request",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "trace_id",
    "user",
}
# Unsupported fields pass with these values, which ask for nothing.
_NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "echo": False,
    "ignore_eos": False,
    "logit_bias": {},
    "min_p": 0,
    "modalities": ["text"],
    "num_beams": 1,
    "stop_words_list": [],
    "suffix": "",
}


def decode(body: bytes) -> dict[str, Any]:
    """Raises JobError."""
    try:
        return codec.decode(body, _OBJECT)
    except ValueError as error:
        raise JobError("invalid_request", f"The body must be a JSON object: {error}") from None


def supported(fields: dict[str, Any], shape: type[Struct], prefix: str = "") -> dict[str, Any]:
    """Those of `shape` that are not null. Raises JobError if any other one asks for something."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name in [name for name in given if name not in shape.__struct_fields__]:
        if given.pop(name) != _NEUTRAL.get(name) and name not in _NO_EFFECT:
            raise invalid(prefix + name[:100], "is not supported")
    return given


def convert(fields: dict[str, Any], shape: type[S], prefix: str = "") -> S:
    """Raises JobError, with the path of the field at fault."""
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        problem, at, path = str(error).rpartition(" - at `$.")
        problem, path = (problem, path.rstrip("`")) if at else (path, "")
        if missing := _MISSING.fullmatch(problem):
            raise invalid(prefix + f"{path}.{missing[1]}".lstrip("."), "is required") from None
        raise invalid(prefix + path, f"is not valid: {problem[:200]}") from None


def require_shallow(param: str, value: object) -> None:
    """For free-form JSON, which a worker could not read if it were nested without end."""
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise invalid(param, f"is nested more than {MAX_DEPTH} levels deep")
