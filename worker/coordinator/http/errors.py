"""Every failure as a Problem, and that as a response in the shape of the API that was called."""

import re

from aiohttp import web

from worker.coordinator.frontends import openai_common
from worker.coordinator.frontends.endpoints import ENDPOINTS
from worker.coordinator.frontends.frontend import Problem
from worker.coordinator.service import FailureCode, ServiceError
from worker.coordinator.store.store import StoreError, StoreFullError
from worker.protocol import codec
from worker.protocol.job import JobError

RETRY_AFTER = 1

_STATUS: dict[FailureCode, int] = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "model_not_found": 404,
    "client_too_slow": 408,
    "queue_full": 429,
    "generation_failed": 502,
    "crashes_servers": 502,
    "unavailable": 503,
}
_OVERFLOW = "This model's maximum context length"  # LiteLLM and LangChain look for these words.
_FIELD_PATH = re.compile(r"[\w.\[\]-]{1,100}", re.ASCII)  # A client can call a field anything.
_ERROR_BODY = {path: each.frontend.error_body for each in ENDPOINTS for path in each.paths}


class HangUpError(Exception):
    """The client left or stopped reading, so there is nobody to tell."""


class RefusalError(Exception):
    """The HTTP server's own refusal. Its message quotes nothing of a conversation."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.problem = Problem(status, code, message, param, retry_after)


def problem_of(error: BaseException) -> Problem:
    """What the client is told."""
    match error:
        case RefusalError():
            return error.problem
        case ServiceError(code="context_length_exceeded") if _OVERFLOW not in str(error):
            return Problem(400, error.code, f"{_OVERFLOW} is exceeded: {error}", error.param)
        case ServiceError():
            return Problem(_STATUS[error.code], error.code, str(error), error.param)
        case StoreFullError():
            return Problem(429, "store_full", f"{error}. Cancel or delete some, or wait.")
        case StoreError():
            return Problem(503, "store_unavailable", f"{error}.")
        case JobError():
            return Problem(400, error.code, str(error), error.param)
        case web.HTTPException():
            code = error.reason.lower().replace(" ", "_")
            return Problem(error.status, code, error.text or error.reason)
    return Problem(500, "internal_error", "The coordinator failed. Its log has the details.")


def cause_of(error: BaseException) -> str:
    """What others are told. Unlike the client's message, it never quotes the conversation."""
    if not isinstance(error, ServiceError | JobError):
        return problem_of(error).message
    cause = error.cause if isinstance(error, ServiceError) else "The request was not valid."
    return f"{cause} Field: {error.param}" if _FIELD_PATH.fullmatch(error.param or "") else cause


def error_response(request: web.Request, problem: Problem) -> web.Response:
    """A path that does not exist has the shape of the nearest one above it."""
    above = (
        body for path, body in _ERROR_BODY.items() if f"{request.path}/".startswith(f"{path}/")
    )
    body = next(above, openai_common.error_body)(problem)
    response = web.json_response(body=codec.encode(body), status=problem.status)
    if problem.status in (429, 503):
        response.headers["Retry-After"] = str(problem.retry_after or RETRY_AFTER)
    if problem.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if problem.code in ("crashes_servers", "quota_exceeded"):  # SDKs retry any other 5xx or 429.
        response.headers["x-should-retry"] = "false"
    return response
