"""Passes a request's trace context on, and exports spans if the OTEL_* variables ask for that.

OpenTelemetry is imported only then. No span may hold conversation text.
"""

import os
import re
import secrets
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

from cachetools import LRUCache
from loguru import logger

from worker import __version__
from worker.protocol.job import EmbedJob, GenerateJob, Job

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

TraceContext = dict[str, str]  # W3C's headers.
Attributes = Mapping[str, str | int | list[str] | None]

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_HEADER_VALUE = re.compile(r"[!-~][ -~]{0,511}")
_FLUSH_SECONDS = 1

_provider: "TracerProvider | None" = None
_served: ContextVar[tuple[str, TraceContext] | None] = ContextVar("served", default=None)
_sent_ids = LRUCache[str, bool](4096)


def configure(service_name: str) -> None:
    global _provider
    exporter, protocol = _variable("TRACES_EXPORTER"), _otlp_variable("PROTOCOL")
    is_off = exporter == "none" or _variable("SDK_DISABLED") == "true"
    if is_off or not (exporter or _otlp_variable("ENDPOINT")):
        return
    if exporter not in ("", "otlp") or protocol not in ("", "http/protobuf"):
        logger.warning("No spans are exported: OTEL_* must ask for otlp over http/protobuf")
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        logger.warning("No spans are exported: install this package with its extra `otel`")
        return
    ours = Resource.create({"service.name": service_name, "service.version": __version__})
    resource = ours.merge(OTELResourceDetector().detect())
    _provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))


def flush() -> None:
    """Before the exit. The SDK alone would wait long for a dead collector."""
    if _provider:
        flushing = threading.Thread(target=_provider.force_flush, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def context_of(headers: Mapping[str, str]) -> TraceContext:
    """What is malformed is dropped, as W3C asks."""
    parent, state = headers.get("traceparent", ""), headers.get("tracestate", "")
    if not _TRACEPARENT.fullmatch(parent):
        return {}
    if not _HEADER_VALUE.fullmatch(state):
        return {"traceparent": parent}
    return {"traceparent": parent, "tracestate": state}


class Span:
    """`context` is for its children. Where nothing is exported, that is its parent's."""

    def __init__(
        self,
        name: str,
        parent: TraceContext,
        kind: Literal["SERVER", "INTERNAL", "CLIENT"] = "INTERNAL",
    ) -> None:
        self.context = parent
        self._span: trace.Span | None = None
        if _provider:
            from opentelemetry.trace import SpanKind, set_span_in_context
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            w3c, self.context = TraceContextTextMapPropagator(), {}
            tracer = _provider.get_tracer("worker")
            self._span = tracer.start_span(name, w3c.extract(parent), SpanKind[kind])
            w3c.inject(self.context, set_span_in_context(self._span))

    def describe(self, attributes: Attributes) -> None:
        if self._span:
            self._span.set_attributes({k: v for k, v in attributes.items() if v is not None})

    def describe_call(self, job: Job | None, model: str) -> None:
        """In the GenAI conventions, which also name the span. None: Open-Assistant's chat."""
        if self._span:
            operation = _operation_of(job)
            self._span.update_name(f"{operation} {model}")
            self.describe({"gen_ai.operation.name": operation, "gen_ai.request.model": model})
            self.describe({"gen_ai.provider.name": "inference-worker"})

    def describe_usage(self, prompt_tokens: int, completion_tokens: int) -> None:
        self.describe({"gen_ai.usage.input_tokens": prompt_tokens})
        self.describe({"gen_ai.usage.output_tokens": completion_tokens})

    def end(self, error_code: str | None = None) -> None:
        if self._span:
            from opentelemetry.trace import StatusCode

            if error_code:
                self._span.set_attribute("error.type", error_code)
                self._span.set_status(StatusCode.ERROR)
            self._span.end()
            self._span = None


def serve(request_id: str | None, context: TraceContext) -> None:
    """From now on, this greenlet's calls to a generation server are made for that request."""
    if request_id and _HEADER_VALUE.fullmatch(request_id):
        _served.set((request_id, context))


def outgoing_headers() -> dict[str, str]:
    """For one call to a generation server."""
    if not (served := _served.get()):
        return {}
    request_id, context = served
    # vLLM names its own request after this header, so two choices or tries must not share one.
    is_repeat, _sent_ids[request_id] = request_id in _sent_ids, True
    suffix = f"-{secrets.token_hex(4)}" if is_repeat else ""
    return context | {"X-Request-Id": request_id + suffix}


def _operation_of(job: Job | None) -> str:
    match job:
        case GenerateJob(is_raw=True):
            return "text_completion"
        case GenerateJob() | None:
            return "chat"
        case EmbedJob():
            return "embeddings"
    return str(job.__struct_config__.tag)


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _otlp_variable(name: str) -> str:
    return _variable(f"EXPORTER_OTLP_TRACES_{name}") or _variable(f"EXPORTER_OTLP_{name}")
