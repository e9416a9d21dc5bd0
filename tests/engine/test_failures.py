import email.utils
import io
import json
import socketserver
import threading
import time

import pytest
import requests
import urllib3

from worker.engine import failures
from worker.engine.dialects import openai
from worker.engine.dialects.dialect import CompletionRequest
from worker.engine.failures import Kind, ServerError
from worker.runtime import network


def response(status, body="", **headers):
    made = requests.Response()
    made.status_code, made.raw = status, io.BytesIO(body.encode())
    made.headers.update({name.replace("_", "-"): value for name, value in headers.items()})
    return made


@pytest.mark.parametrize(
    "status, body, kind",
    [
        (400, '{"detail": "you said: out of memory"}', Kind.REFUSAL),
        (422, "", Kind.REFUSAL),
        (401, "", Kind.FATAL),
        (404, "", Kind.FATAL),
        (408, "", Kind.TRANSIENT),
        (429, "", Kind.OVERLOAD),
        (502, "<html>", Kind.TRANSIENT),
        (503, '{"error": {"message": "Loading model"}}', Kind.LOADING),
        (503, "", Kind.LOADING),
        (503, '{"message": "The request queue is full."}', Kind.OVERLOAD),
        (503, '{"error": "server busy, please try again."}', Kind.OVERLOAD),
        (503, '{"error": {"message": "no slot available"}}', Kind.OVERLOAD),
        (500, '{"error": "CUDA out of memory"}', Kind.OUT_OF_MEMORY),
    ],
)
def test_http_errors(status, body, kind):
    assert failures.from_response(response(status, body)).kind is kind


@pytest.mark.parametrize(
    "payload, kind",
    [
        ({"error": "odd", "error_type": "validation"}, Kind.REFUSAL),
        ({"error": "busy", "error_type": "overloaded"}, Kind.OVERLOAD),
        ({"error": "boom", "error_type": "generation"}, Kind.TRANSIENT),
        ({"error": {"message": "odd", "code": 400}}, Kind.REFUSAL),
        (
            {"error": {"message": "Context size has been exceeded.", "code": 500}},
            Kind.OUT_OF_MEMORY,
        ),
    ],
)
def test_errors_in_a_stream(payload, kind):
    assert failures.from_event(json.dumps(payload)).kind is kind


def test_an_abort_is_transient():
    with pytest.raises(ServerError) as aborted:
        openai.parse('{"choices": [{"finish_reason": "abort"}]}', CompletionRequest("", [], None))
    assert aborted.value.kind is Kind.TRANSIENT


def test_retry_after_is_read_in_both_forms():
    def delay(value):
        return failures.from_response(response(429, Retry_After=value)).retry_after

    assert (delay("3"), delay("9" * 400)) == (3, 3600)
    assert 3 < delay(email.utils.formatdate(time.time() + 6, usegmt=True)) <= 6
    assert [delay(f"Fri, 25 Dec {year} 07:00:00 GMT") for year in (2015, 2999)] == [0, 3600]
    for nonsense in ("soon", "nan", "Fri, 25 Dec 99999999999 07:00:00 GMT"):
        assert delay(nonsense) == 0


@pytest.mark.parametrize(
    "reply, kind",
    [(b"", Kind.TRANSIENT), (b"HTTP/1.1 400 No\r\n\r\n", Kind.UNREACHABLE)],
    ids=["it hangs up", "it speaks no TLS"],
)
def test_a_stream_whose_tls_handshake_fails(reply, kind, monkeypatch):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(2**16)
            self.request.sendall(reply)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"https://127.0.0.1:{server.server_address[1]}"
        with pytest.raises(urllib3.exceptions.SSLError) as failed:
            network.StreamingRoute(network.http_session(url), url + "/").post(b"{}", 5, True)
    assert failures.from_exception(failed.value).kind is kind
