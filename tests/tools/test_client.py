import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from worker.exits import ConfigError
from worker.tools.chat import converse
from worker.tools.client import ApiError, Client

TOKEN = b'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n'
END = b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n'


class OtherServer(BaseHTTPRequestHandler):
    """Speaks HTTP/1.0, and has no model list."""

    def do_POST(self):
        self.server.request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.stream)


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), OtherServer) as server:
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
