"""What OpenAI's APIs have in common: the list of models, errors and the framing of streams."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct, field

from worker.coordinator.frontends.frontend import Frontend, ParsedRequest, ParseOptions, Problem
from worker.protocol import codec

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ModelCard(Struct):
    id: str
    created: int
    object: Literal["model"] = "model"
    owned_by: str = "workers"


class ModelCardList(Struct):
    data: list[ModelCard]
    object: Literal["list"] = "list"
    # Other servers refuse unknown fields, so a client needs to know before it sends ours.
    extensions: list[str] = field(default_factory=lambda: ["truncate", "priority"])


class ErrorObject(Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorResponse(Struct):
    error: ErrorObject


def error_body(problem: Problem) -> ErrorResponse:
    usual = "server_error" if problem.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(problem.status, usual)
    return ErrorResponse(ErrorObject(problem.message, kind, problem.param, problem.code))


def frontend(parse: Callable[[bytes, ParseOptions], ParsedRequest]) -> Frontend:
    return Frontend(
        lambda body, given: parse(body, ParseOptions(given) if isinstance(given, bool) else given),
        encode_event=lambda chunk: b"data: %b\n\n" % codec.encode(chunk),
        keep_alive=b": keep-alive\n\n",
        end_of_stream=b"data: [DONE]\n\n",
        error_body=error_body,
        error_type=ErrorResponse,
    )
