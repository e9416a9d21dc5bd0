import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from worker.clients.chat import converse
from worker.clients.client import ApiError, Client, ConnectionFailed, GenerationFailed
from worker.runtime import network
from worker.runtime.exits import ConfigError

TOKEN = b'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n'
END = b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n'


class OtherServer(BaseHTTPRequestHandler):
    """Speaks HTTP/1.0, and has no model list."""

    def do_POST(self):
        self.server.request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(self.server.stream)


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), OtherServer) as server:
        server.status = 200
        server.client = Client(f"127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_another_server_gets_none_of_our_fields_and_needs_no_done(server, capsys):
    server.stream = TOKEN + END
    assert converse(server.client, "model", None, "Hello") == 0
    assert capsys.readouterr().out == "Hi\n"
    assert set(server.request) == {"model", "messages", "stream"}


@pytest.mark.parametrize("ending", [b"", b"data: [DONE]\n\n", b"data: <html>\n\n"])
def test_a_stream_without_a_finish_reason_is_an_error(server, ending):
    server.stream = TOKEN + ending
    with pytest.raises(ApiError):
        list(server.client.stream({}))


@pytest.mark.parametrize(
    "event",
    [
        b"data:",
        b": a comment",
        b"event: ping\ndata: 2026-01-01",
        b'data: {"choices": null, "usage": {"prompt_tokens": null, "completion_tokens": null}}',
        b'data: {"choices": [{"index": null, "delta": null}]}',
    ],
)
def test_events_without_text_are_passed_over(server, event):
    server.stream = event + b"\n\n" + TOKEN + END + b"data: [DONE] \n\n"
    chunks = server.client.stream({})
    assert "".join(choice.content for chunk in chunks for choice in chunk.choices) == "Hi"


def test_an_error_event_gives_its_reason(server):
    server.stream = TOKEN + b'event: error\ndata: {"message": "out of memory"}\n\n'
    with pytest.raises(GenerationFailed, match="out of memory"):
        list(server.client.stream({}))


@pytest.mark.parametrize(
    ("body", "kind"),
    [(b"", ConnectionFailed), (b'{"choices": [{}', ConnectionFailed), (b"<html>", ApiError)],
)
def test_a_cut_reply_is_told_from_one_in_another_format(server, body, kind):
    server.stream = body
    with pytest.raises(ApiError) as caught:
        server.client.ask({})
    assert caught.type is kind


@pytest.mark.parametrize(
    "body", [b"[" * 10**5, b'{"detail": "%b"}' % (b"x" * 10**5), b"\xff"], ids=len
)
def test_any_refusal_gives_a_short_message(server, body):
    server.status, server.stream = 400, body
    with pytest.raises(ApiError, match=r"^HTTP 400: .{1,1000}$"):
        server.client.ask({})


def test_a_private_authority_is_trusted_as_by_the_daemon(server, monkeypatch, request):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    connection, address = server.get_request, ("127.0.0.1", 0)
    server.get_request = lambda: (context.wrap_socket(connection()[0], server_side=True), address)
    server.stream = END
    for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(variable, raising=False)
    network.tls_context.cache_clear()
    request.addfinalizer(network.tls_context.cache_clear)
    with authority.cert_pem.tempfile() as path:
        monkeypatch.setenv("SSL_CERT_FILE", path)
        assert list(Client(f"https://127.0.0.1:{server.server_port}").stream({}))


def test_loopback_is_reached_without_the_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", "no-such-scheme://127.0.0.1")
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    server.stream = END
    assert list(server.client.stream({}))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("localhost:1", "http://localhost:1/v1"),
        ("http://localhost/v1/", "http://localhost/v1"),
        ("https://localhost/api/v2/chat/completions", "https://localhost/api/v2"),
    ],
)
def test_urls_work_as_people_type_them(typed, meant):
    assert Client(typed).url == meant


@pytest.mark.parametrize("url", ["", "ftp://localhost", "localhost:port"])
def test_a_bad_url_is_a_configuration_error(url):
    with pytest.raises(ConfigError):
        Client(url)
