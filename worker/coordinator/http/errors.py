"""Every failure, in the shape that OpenAI's clients read."""

from typing import NamedTuple

from aiohttp import web

from worker.coordinator.frontends.completions.responses import Error, ErrorDetails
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
_TYPE = {401: "authentication_error", 429: "rate_limit_error"}


class HangUpError(Exception):
    """The client left or stopped reading, so there is nobody to tell."""


class Problem(NamedTuple):
    status: int
    code: str
    message: str
    param: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "Problem":
        """Logs the error if it is a bug."""
        match error:
            case ServiceError():
                return cls(_STATUS[error.code], error.code, str(error), error.param)
            case JobError():
                return cls(400, error.code, str(error), error.param)
            case web.HTTPException():
                code = error.reason.lower().replace(" ", "_")
                return cls(error.status, code, error.text or error.reason)
        log_bug("A request failed", error)
        return cls(500, "internal_error", "The coordinator failed. Its log has the details.")

    def body(self) -> Error:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = ErrorDetails(self.message, _TYPE.get(self.status, kind), self.param, self.code)
        return Error(details)

    def response(self) -> web.Response:
        response = web.json_response(body=codec.encode(self.body()), status=self.status)
        if self.status in (429, 503):
            response.headers["Retry-After"] = str(RETRY_AFTER)
        if self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response
