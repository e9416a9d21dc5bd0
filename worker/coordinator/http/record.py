"""What is kept of one request: its id, its key, where it ran and how it ended."""

import asyncio
import re
import secrets
import time
from dataclasses import dataclass, field

from aiohttp import web
from loguru import logger

from worker.coordinator.access.keys import KeyRules
from worker.coordinator.frontends.frontend import RequestStats
from worker.coordinator.http.errors import HangUpError, cause_of, problem_of
from worker.coordinator.service import FailedRequest, ServiceError
from worker.protocol.job import GenerateJob, Job
from worker.runtime.traces import Span

OUTCOMES = ("ok", "refused", "cancelled", "queue_full", "unavailable", "error")

_OUTCOME_OF_CODE = {
    "client_too_slow": "cancelled",
    "queue_full": "queue_full",
    "unavailable": "unavailable",
}
_SAFE_ID = re.compile(r"[\w.:;,/+=@|{}-]{1,128}", re.ASCII)  # In a header and in a log line.
_CHARACTERS_PER_TOKEN = 4
_LONGEST_QUOTE = 200  # Of a path or a model's name, which a client may make up.


@dataclass(eq=False)
class RequestRecord:
    """Filled in as a request runs. Its log line, metrics and entry in the status come from this."""

    id: str
    key: KeyRules | None = None  # Once it is admitted.
    runs_jobs: bool = False
    stats: RequestStats = field(default_factory=RequestStats)
    workers: dict[str, None] = field(default_factory=dict)  # Their names, in order.
    prompt_tokens: int = 0  # So far, so that an answer that is cut short counts too.
    completion_tokens: int = 0
    error: BaseException | None = None
    span: Span | None = None  # If it runs jobs.

    @property
    def key_name(self) -> str:
        return self.key.name if self.key else ""

    @property
    def has_failed(self) -> bool:
        """A client that hangs up is no failure."""
        return not isinstance(self.error, asyncio.CancelledError | HangUpError | None)

    @property
    def outcome(self) -> str:
        if self.error is None:
            return "ok"
        if not self.has_failed:
            return "cancelled"
        problem = problem_of(self.error)
        return _OUTCOME_OF_CODE.get(problem.code, "refused" if problem.status < 500 else "error")

    def failure(self) -> FailedRequest | None:
        if self.error is None or not self.has_failed:
            return None
        blamed = self.error.worker_name if isinstance(self.error, ServiceError) else None
        return FailedRequest(
            time.time(),
            self.id,
            self.key_name,
            self.stats.model[:_LONGEST_QUOTE],
            blamed or next(reversed(self.workers), None),
            problem_of(self.error).code,
            cause_of(self.error),
        )

    def end_span(self, error_code: str | None) -> None:
        if self.span:
            self.span.describe({"inference.request.id": self.id, "inference.outcome": self.outcome})
            self.span.describe_usage(self.prompt_tokens, self.completion_tokens)
            self.span.end(error_code)

    def log(self, subject: str) -> None:
        stats, failure = self.stats, self.failure()
        fields: dict[str, object] = {"request_id": self.id, "key": self.key_name or None}
        # With spaces, a made-up name could pass for further fields.
        fields["model"] = "_".join(stats.model[:_LONGEST_QUOTE].split()) or None
        if self.workers:
            fields |= {
                "workers": ",".join(self.workers),
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.completion_tokens,
                "wait_ms": stats.wait_ms,
                "first_token_ms": stats.first_token_ms,
            }
        fields |= {"total_ms": stats.elapsed_ms(), "outcome": self.outcome}
        if failure:
            fields |= {"code": failure.code, "cause": failure.cause}
        known = {name: value for name, value in fields.items() if value is not None}
        logger.bind(**known).info("{}", subject[:_LONGEST_QUOTE])


RECORD = web.RequestKey("record", RequestRecord)


def estimate_prompt_tokens(job: Job) -> int:
    """For a worker without a tokenizer, whose server counts only when the answer is whole."""
    if not isinstance(job, GenerateJob):
        return 0
    characters = len(job.prompt or "") + sum(len(message.content) for message in job.messages)
    return characters // _CHARACTERS_PER_TOKEN


def request_id_of(request: web.Request) -> str:
    """The client's own, if it is harmless."""
    offered = request.headers.get("X-Request-Id", "")
    return offered if _SAFE_ID.fullmatch(offered) else secrets.token_hex(12)
