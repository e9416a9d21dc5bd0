"""What /metrics shows. A label holds a model's name only if a worker has offered that model."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import generate_latest

from worker.coordinator.frontends.frontend import RequestStats
from worker.coordinator.http.errors import HangUpError
from worker.coordinator.service import ModelStatus, Service, ServiceError
from worker.protocol.job import JobError

OUTCOMES = ("ok", "refused", "cancelled", "queue_full", "unavailable", "error")

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_GAUGES: dict[str, tuple[str, Callable[[ModelStatus], int]]] = {
    "requests_queued": ("Jobs that wait for a worker", lambda model: model.queued),
    "requests_running": ("Jobs on workers", lambda model: sum(w.running for w in model.workers)),
    "workers": ("Connected workers", lambda model: len(model.workers)),
    "slots": ("Jobs that workers take at once", lambda model: sum(w.slots for w in model.workers)),
}


class CoordinatorMetrics:
    """Counts requests as they end, and reads the gauges from the service at each scrape."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "coordinator_requests", "Ended requests", ["model", "outcome"], registry=registry
        )
        self._tokens = Counter(
            "coordinator_tokens", "Tokens of whole answers", ["model", "kind"], registry=registry
        )
        self._first_token = Histogram(
            "coordinator_first_token_seconds",
            "From a request's arrival to its first token",
            ["model"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._gauges = {
            Gauge(f"coordinator_{name}", meaning, ["model"], registry=registry): read
            for name, (meaning, read) in _GAUGES.items()
        }

    @contextmanager
    def count_request(self) -> Iterator[RequestStats]:
        """Counts one request, by the way in which the block ends."""
        stats, outcome = RequestStats(), "ok"
        try:
            yield stats
        except BaseException as error:
            outcome = _outcome(error)
            raise
        finally:
            model = stats.model if self._service.knows(stats.model) else ""
            self._requests.labels(model, outcome).inc()
            if stats.first_token_ms is not None:
                self._first_token.labels(model).observe(stats.first_token_ms / 1000)
            if usage := stats.usage:
                self._tokens.labels(model, "prompt").inc(max(usage.prompt_tokens, 0))
                self._tokens.labels(model, "completion").inc(max(usage.completion_tokens, 0))

    def render(self) -> bytes:
        models = self._service.share()
        for gauge, read in self._gauges.items():
            gauge.clear()
            for model in models:
                gauge.labels(model.name).set(read(model))
        for model in models:  # A rate misses the first increase of a series that was never 0.
            self._first_token.labels(model.name)
            for outcome in OUTCOMES:
                self._requests.labels(model.name, outcome)
        return generate_latest(self._registry)


def _outcome(error: BaseException) -> str:
    match error:
        case asyncio.CancelledError() | HangUpError() | ServiceError(code="client_too_slow"):
            return "cancelled"
        case ServiceError(code="queue_full" | "unavailable"):
            return error.code
        case ServiceError(code="generation_failed"):
            return "error"
        case ServiceError() | JobError() | web.HTTPClientError():
            return "refused"
    return "error"
