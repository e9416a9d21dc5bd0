"""Prometheus metrics. All are updated per request, never per token."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from worker.engine.attempt.pipeline import JobStats

OUTCOMES = ("ok", "refused", "error", "cancelled", "returned", "aborted")

_FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120)
_PER_TOKEN_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1)


class WorkerMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        requests = self._counter("requests", "Requests that ended", "outcome")
        self._requests = {outcome: requests.labels(outcome) for outcome in OUTCOMES}
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens in")
        self._completion_tokens = self._counter("completion_tokens", "Tokens out")
        self._truncations = self._counter("truncations", "Prompts that were cut to fit")
        self._safety_actions = self._counter("safety_actions", "Prompts given an instruction")
        self._retries = self._counter("retries", "Attempts repeated without new output")
        self._continuations = self._counter("continuations", "Interrupted answers continued")
        self._mended_calls = self._counter("mended_calls", "Tool calls whose syntax was mended")
        self._retried_calls = self._counter("retried_calls", "Tool calls that were written again")
        self._broken_calls = self._counter("broken_calls", "Bad tool calls delivered as written")
        self.reconnects = self._counter("reconnects", "Tries to get the link back")
        self.first_token = self._histogram(
            "time_to_first_token", "From a request's arrival", _FIRST_TOKEN_BUCKETS
        )
        self.per_token = self._histogram(
            "time_per_token", "Each answer's mean after its first token", _PER_TOKEN_BUCKETS
        )
        self.slots_used = self._gauge("slots_used", "Requests running")
        self.slots_total = self._gauge("slots_total", "Slots advertised")
        self.slots_usable = self._gauge("slots_usable", "Slots left by overload and dead servers")
        self.requests_held = self._gauge("requests_held", "Requests waiting for a slot")
        self.healthy_servers = self._gauge("healthy_servers", "Healthy generation servers")
        self.ready = self._gauge("ready", "1 when /readyz answers 200")

    def count(self, outcome: str, stats: JobStats) -> None:
        for counter, amount in (
            (self._requests[outcome], 1),
            (self._prompt_tokens, stats.prompt_tokens),
            (self._completion_tokens, stats.completion_tokens),
            (self._truncations, stats.truncated),
            (self._safety_actions, stats.safety_label is not None),
            (self._retries, stats.retries),
            (self._continuations, stats.continuations),
            (self._mended_calls, stats.mended_calls),
            (self._retried_calls, stats.retried_calls),
            (self._broken_calls, stats.broken_calls),
        ):
            if amount > 0:  # Each takes a lock.
                counter.inc(amount)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"worker_{name}_total", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"worker_{name}", meaning, registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"worker_{name}_seconds", meaning, buckets=buckets, registry=self.registry)
