"""A request's trace, from a client through both processes to a server and a collector."""

import contextlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.coordinator import PATIENCE, wait_until
from tests.support.scripted_server import GREETING, End, Http, ScriptedServer, in_turn
from tests.support.stack import Stack
from worker.runtime.traces import context_of

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4711", "00f067aa0ba902b7"
HEADERS = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "a=1", "X-Request-Id": "mine"}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(cleanup, tmp_path):
    def start(**variables):
        server = ScriptedServer("llamacpp")
        cleanup.callback(server.stop)
        stack = Stack(cleanup, server, tmp_path, TEMPLATE, **variables)
        stack.add_worker(**variables)
        return stack

    return start


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()


def spans_in(bodies):
    batches = (
        each
        for body in bodies
        for each in ExportTraceServiceRequest.FromString(body).resource_spans
    )
    return [span for batch in batches for scope in batch.scope_spans for span in scope.spans]


def attributes_of(span):
    return {each.key: each.value.string_value or each.value.int_value for each in span.attributes}


def headers_of(call):
    return {name.lower(): value for name, value in call.headers.items()}


def test_without_a_collector_the_server_gets_the_clients_trace_and_no_id_twice(start):
    stack = start()
    stack.whole(n=2, extra_headers=HEADERS)
    stack.whole()
    first, second, untraced = map(headers_of, stack.server.calls)
    assert first["traceparent"] == second["traceparent"] == HEADERS["traceparent"]
    assert first["tracestate"] == "a=1"
    assert first["x-request-id"] == "mine" and second["x-request-id"].startswith("mine-")
    assert "traceparent" not in untraced and "mine" not in untraced["x-request-id"]


def test_a_background_response_stays_in_the_clients_trace(start):
    stack = start()
    stack.openai.responses.create(
        model=stack.hub.model, input="Hi", background=True, extra_headers=HEADERS
    )
    [call] = wait_until(lambda: stack.server.calls)
    assert headers_of(call)["traceparent"] == HEADERS["traceparent"]


def test_both_processes_export_one_tree_of_spans_without_the_conversation(cleanup, start):
    collector = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Collector))
    collector.bodies = []
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    cleanup.callback(collector.shutdown)
    stack = start(OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.server_port}")
    stack.server.script = in_turn([Http(500, {"error": "Zanzibar broke it"})], [GREETING, End()])
    usage = stack.whole("Zanzibar", extra_headers=HEADERS).usage
    for process in (stack.workers["worker-0"].process, stack.hub.process):
        process.terminate()  # Each exports what it still has.
        assert process.wait(PATIENCE) == 0
    spans = wait_until(lambda: spans_in(collector.bodies))

    def children_of(span_id):
        found = [span for span in spans if span.parent_span_id == span_id]
        return sorted(found, key=lambda span: span.start_time_unix_nano)

    assert {span.trace_id.hex() for span in spans} == {TRACE}
    [request] = children_of(bytes.fromhex(CALLER))
    phases = children_of(request.span_id)
    assert [span.name for span in phases] == ["wait", "attempt", "wait", "attempt"]
    assert attributes_of(phases[1])["error.type"] == "server_error"
    [call] = children_of(phases[3].span_id)
    assert call.span_id.hex() in headers_of(stack.server.calls[-1])["traceparent"]
    for span in (request, call):
        assert span.name == f"chat {stack.hub.model}"
        assert attributes_of(span)["gen_ai.usage.input_tokens"] == usage.prompt_tokens
        assert attributes_of(span)["gen_ai.usage.output_tokens"] == usage.completion_tokens
    assert not any(word in body for body in collector.bodies for word in (b"Zanzibar", b"friend"))


def test_a_collector_that_never_answers_holds_up_no_request_and_no_exit(cleanup, start):
    silent = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    stack = start(
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}",
        OTEL_EXPORTER_OTLP_TIMEOUT=600,
        OTEL_BSP_SCHEDULE_DELAY=10,
    )
    stack.whole()
    silent.settimeout(PATIENCE)
    for _ in range(2):
        cleanup.enter_context(silent.accept()[0])
    assert stack.whole().choices[0].message.content == GREETING
    for process in (stack.workers["worker-0"].process, stack.hub.process):
        process.terminate()
        assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    "parent",
    [
        "",
        "junk",
        f"00-{'0' * 32}-{CALLER}-01",
        f"00-{TRACE}-{CALLER}-01\n",
        f"ff-{TRACE}-{CALLER}-01",
    ],
)
def test_a_malformed_trace_is_not_passed_on(parent):
    assert context_of({"traceparent": parent, "tracestate": "a=1"}) == {}


def test_a_malformed_state_is_dropped_alone():
    assert context_of(HEADERS | {"tracestate": "a=é"}) == {"traceparent": HEADERS["traceparent"]}
