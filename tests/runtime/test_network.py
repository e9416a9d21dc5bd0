import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from worker.runtime import network


class Echo(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append((self.path, dict(self.headers), self.connection))
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def echoed(route, body, keep_alive=True):
    with route.post(body, 5, keep_alive) as response:
        assert response.headers["content-length"] == str(len(body))
        return response.content


def test_a_route_sends_the_sessions_headers_over_one_connection(server):
    session = network.http_session(server.url)
    session.auth = ("user", "secret")
    route = network.StreamingRoute(session, server.url + "/v1/completions?a=1")
    assert [echoed(route, b"first", True), echoed(route, b"2", False)] == [b"first", b"2"]
    (path, first, connection), (_, second, reused) = server.seen
    assert path == "/v1/completions?a=1" and reused is connection
    assert first["Authorization"] == second["Authorization"] == "Basic dXNlcjpzZWNyZXQ="
    assert (first["Connection"], second["Connection"]) == ("keep-alive", "close")


def test_a_connection_that_the_server_has_closed_is_not_used_again(server):
    route = network.StreamingRoute(network.http_session(server.url), server.url + "/")
    echoed(route, b"first")
    server.seen[0][2].shutdown(socket.SHUT_RDWR)
    assert echoed(route, b"second") == b"second"


def test_a_route_goes_through_the_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    url = "http://generation.invalid:8000"
    echoed(network.StreamingRoute(network.http_session(url), url + "/generate"), b"{}")
    assert server.seen[0][0] == url + "/generate"
