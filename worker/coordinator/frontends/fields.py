"""Reads a request's fields strictly: what could change the answer is honoured or refused."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from worker.protocol import codec
from worker.protocol.job import JobError, invalid

S = TypeVar("S", bound=Struct)
Positive = Annotated[int, Meta(gt=0)]
NonNegative = Annotated[int, Meta(ge=0)]

_OBJECT = msgspec.json.Decoder(dict[str, Any])
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_NO_EFFECT = {
    "annotations",
    "cache_control",
    "metadata",
    "parsed",  # The `openai` package adds it to messages, which clients then send back.
    "prediction",  # It only makes an answer faster.
    "private_request",
    "prompt_cache_options",
    "prompt_cache_retention",
    "provider_specific_fields",  # LiteLLM adds it to messages.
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
    "verbosity": "medium",
}


def note(description: str) -> Meta:
    """For the OpenAPI document."""
    return Meta(description=description)


def decode(body: bytes) -> dict[str, Any]:
    """Raises JobError."""
    try:
        return codec.decode(body, _OBJECT)
    except ValueError as error:
        raise JobError("invalid_request", f"The body must be a JSON object: {error}") from None


def supported(fields: dict[str, Any], shape: type[Struct], prefix: str = "") -> dict[str, Any]:
    """Those of `shape` that are not null. Raises JobError if any other one asks for something."""
    given = {name: _plain(value) for name, value in fields.items() if value is not None}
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


def _plain(value: Any) -> Any:
    """JSON has one kind of number, so some clients write 100.0 for a count."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value
