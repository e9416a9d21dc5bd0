"""An OpenAI-compatible server on loopback, whose replies a test decides."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

MODEL = "fake-model"


class Say(NamedTuple):
    """An answer. Streamed, each word is an event and a token."""

    text: str | None
    finish_reason: str = "stop"
    stop_reason: str | None = None
    message: dict = {}
    has_usage: bool = True


class Refuse(NamedTuple):
    status: int
    reason: str = "refused"
    headers: dict = {}


class HangUp:
    """Ends the connection in the middle of the body."""


def question_of(body):
    return body["prompt"] if "prompt" in body else body["messages"][-1]["content"]


def echo(body):
    return Say(f"Re: {question_of(body)}")


class FakeServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply = echo
        self.bodies = []
        self.listing = {"data": [{"id": MODEL}]}
        self.authorization = None
        self.closing = threading.Event()

    @property
    def questions(self):
        return [question_of(body) for body in self.bodies]

    def script(self, **replies):
        """Give these questions these replies in turn, and echo all else."""

        def reply(body):
            remaining = replies.get(question_of(body).strip())
            return remaining.pop(0) if remaining else echo(body)

        self.reply = reply

    def stall_on(self, question):
        """Never answer this question, and echo all else."""

        def reply(body):
            if question_of(body).strip() == question:
                self.closing.wait()
            return echo(body)

        self.reply = reply


@contextlib.contextmanager
def fake_server():
    with FakeServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):  # Tests kill their clients.
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        self._send(200, json.dumps(self.server.listing))

    def do_POST(self):
        length = int(self.headers.get("Content-Length", 1))
        if len(data := self.rfile.read(length)) < length:
            return
        body = json.loads(data)
        self.server.authorization = self.headers["Authorization"]
        self.server.bodies.append(body)
        match reply := self.server.reply(body):
            case _ if self.path != f"/v1/{'' if 'prompt' in body else 'chat/'}completions":
                self._send(404, "no such route")
            case Refuse(status, reason, headers):
                self._send(status, json.dumps({"error": {"message": reason}}), headers)
            case HangUp():
                self._send(200, "{", {"Content-Length": "100"})
            case Say() if body.get("stream"):
                events = [*map(json.dumps, _events(body, reply)), "[DONE]"]
                self._send(200, "".join(f"data: {event}\n\n" for event in events))
            case Say():
                choice = _choice(body, "message", reply.text, **reply.message)
                ending = {"finish_reason": reply.finish_reason, "stop_reason": reply.stop_reason}
                self._send(200, json.dumps({"choices": [choice | ending]}))

    def _send(self, status, text, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(text.encode())} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())


def _choice(body, key, text, **more):
    return {"text": text} if "prompt" in body else {key: {"content": text} | more}


def _events(body, say):
    words = say.text.split()
    for index, word in enumerate(words):
        yield {"choices": [_choice(body, "delta", " " * bool(index) + word)]}
    yield {"choices": [_choice(body, "delta", "") | {"finish_reason": say.finish_reason}]}
    if say.has_usage:
        prompt_tokens = len(question_of(body).split())
        yield {"usage": {"prompt_tokens": prompt_tokens, "completion_tokens": len(words)}}
