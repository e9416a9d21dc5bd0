"""Every failure as a Problem, and that as a response in the shape of the API that was called."""

from aiohttp import web

from worker.coordinator.frontends import openai_common
from worker.coordinator.frontends.endpoints import ENDPOINTS
from worker.coordinator.frontends.frontend import Problem
from worker.coordinator.service import FailureCode, ServiceError
from worker.protocol import codec
from worker.protocol.job import JobError
from worker.runtime.logs import log_bug

RETRY_AFTER = 1

_STATUS: dict[FailureCode, int] = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "model_not_found": 404,
    "client_too_slow": 408,
    "queue_full": 429,
    "generation_failed": 502,
    "unavailable": 503,
}
_ERROR_BODY = {path: each.frontend.error_body for each in ENDPOINTS for path in each.paths}


class HangUpError(Exception):
    """The client left or stopped reading, so there is nobody to tell."""


def problem_of(error: Exception) -> Problem:
    """Logs the error if it is a bug."""
    match error:
        case ServiceError():
            return Problem(_STATUS[error.code], error.code, str(error), error.param)
        case JobError():
            return Problem(400, error.code, str(error), error.param)
        case web.HTTPException():
            code = error.reason.lower().replace(" ", "_")
            return Problem(error.status, code, error.text or error.reason)
    log_bug("A request failed", error)
    return Problem(500, "internal_error", "The coordinator failed. Its log has the details.")


def error_response(request: web.Request, problem: Problem) -> web.Response:
    body = _ERROR_BODY.get(request.path, openai_common.error_body)(problem)
    response = web.json_response(body=codec.encode(body), status=problem.status)
    if problem.status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_AFTER)
    if problem.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
