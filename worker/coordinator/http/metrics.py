"""What /metrics shows. A label holds a model's name only if the service knows that model."""

from collections.abc import Callable, Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from worker.coordinator.access.keys import ANONYMOUS
from worker.coordinator.http.record import OUTCOMES, RequestRecord
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.service import ModelStatus

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_GAUGES: dict[str, tuple[str, Callable[[ModelStatus], int]]] = {
    "requests_queued": ("Jobs that wait for a worker", lambda model: model.queued),
    "requests_running": ("Jobs on workers", lambda model: sum(w.running for w in model.workers)),
    "workers": ("Connected workers", lambda model: len(model.workers)),
    "slots": ("Jobs that workers take at once", lambda model: sum(w.slots for w in model.workers)),
}


class CoordinatorMetrics:
    """Counts requests as they end, and reads the gauges from the service at each scrape."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "coordinator_requests", "Ended requests", ["model", "outcome"], registry=registry
        )
        self._tokens = Counter(
            "coordinator_tokens", "Tokens of whole answers", ["model", "kind"], registry=registry
        )
        self._key_requests = Counter(
            "coordinator_key_requests",
            "Ended requests, by the name of their key",
            ["key", "model", "outcome"],
            registry=registry,
        )
        self._key_tokens = Counter(
            "coordinator_key_tokens",
            "Tokens by the name of their key, however the request ended",
            ["key", "model", "kind"],
            registry=registry,
        )
        self._first_token = Histogram(
            "coordinator_first_token_seconds",
            "From a request's arrival to its first token",
            ["model"],
            buckets=_BUCKETS,
            registry=registry,
        )
        # Finding a series by its labels costs more than counting.
        self._series = cache(lambda metric, *labels: metric.labels(*labels))
        self._gauges = {
            Gauge(f"coordinator_{name}", meaning, ["model"], registry=registry): read
            for name, (meaning, read) in _GAUGES.items()
        }

    def count(self, record: RequestRecord) -> None:
        """Of an ended request to a route that runs jobs."""
        stats, key, outcome = record.stats, record.key_name, record.outcome
        model = stats.model if self._scheduler.knows(stats.model) else ""
        self._series(self._key_requests, key, model, outcome).inc()
        if record.key is None:
            return
        self._series(self._requests, model, outcome).inc()
        if stats.first_token_ms is not None:
            self._series(self._first_token, model).observe(stats.first_token_ms / 1000)
        tokens = {"prompt": record.prompt_tokens, "completion": record.completion_tokens}
        for kind, count in tokens.items():
            if stats.usage:
                self._series(self._tokens, model, kind).inc(max(count, 0))
            if record.workers:
                self._series(self._key_tokens, key, model, kind).inc(max(count, 0))

    def render(self, names_keys: bool = False) -> bytes:
        models = self._scheduler.share()
        for gauge, read in self._gauges.items():
            gauge.clear()
            for model in models:
                gauge.labels(model.name).set(read(model))
        for model in models:  # A rate misses the first increase of a series that was never 0.
            self._first_token.labels(model.name)
            for outcome in OUTCOMES:
                self._requests.labels(model.name, outcome)
        return generate_latest(self._registry if names_keys else _WithoutKeyNames(self._registry))


class _WithoutKeyNames(Collector):
    """Requests with a wrong key, or with none where none is needed, name nobody and so remain."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        for metric in self._registry.collect():
            metric.samples = [
                each
                for each in metric.samples
                if each.labels.get("key", "") in ("", ANONYMOUS.name)
            ]
            yield metric
