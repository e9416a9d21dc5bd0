"""A generation server that says what a test tells it to, in any dialect.

A script is a function from a Call to steps. A str is spoken token by token, an End ends the
answer, bytes go out as they are, a number is a pause, an Event is waited for, an Http is the whole
response, and DROP cuts the connection.

The chat route answers once `chat_script` is set, and takes Thought and Invocation steps too. The
embedding route answers once `embed` is set: a function from a body to vectors, or to an Http.
"""

import contextlib
import json
import select
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import dialects
from tests.support.ports import free_port
from tests.support.vocabularies import smol_tokenizer
from worker.engine.lanes.continuation import PROOF_QUESTION

DROP = object()
FOREVER = 120
GREETING = "Hello there, friend."
event = dialects.event


@dataclass(frozen=True)
class End:
    reason: str = "eos"  # Or "length".


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class Invocation:
    name: str
    arguments: str


@dataclass(frozen=True)
class Http:
    status: int
    body: object = field(default_factory=dict)
    headers: dict = field(default_factory=dict)


@dataclass
class Call:
    body: dict
    headers: dict
    prompt: str
    prompt_ids: list
    max_tokens: int
    client_port: int
    was_aborted: bool = False


def always(*steps):
    return lambda call: steps


def in_turn(*replies):
    remaining = list(replies)
    return lambda call: remaining.pop(0)


class ScriptedServer:
    def __init__(self, dialect="tgi", tokenizer=None, tls=None):
        self.dialect = dialects.ALL[dialect]
        self.tokenizer = tokenizer or smol_tokenizer()
        self.pages = {"/health": Http(200)}
        self.pages |= {route: Http(200, page) for route, page in self.dialect.pages.items()}
        self.port = free_port()
        self._tls = tls
        self._connections = set()
        self.reset()
        self.start()
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.port}"

    def reset(self):
        self.script = always(GREETING, End())
        self.chat_script = self.embed = None
        self.trial_script = always("Hi", End())  # For the worker's one-token trials.
        self.proof_script = always(Http(400))  # For its proof that a chat can be continued.
        self.trials = []
        self.calls = []
        self.chats = []
        self.running = []

    def start(self):
        self._http = _Http(("127.0.0.1", self.port), _Handler)
        self._http.owner = self
        if self._tls:
            self._http.socket = self._tls.wrap_socket(self._http.socket, server_side=True)
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        """As a crash does."""
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def pieces(self, text):
        """Each token and its text, which is empty until a character is whole."""
        ids = self.tokenizer.encode(text, add_special_tokens=False).ids
        anchor = self.tokenizer.encode("a", add_special_tokens=False).ids
        waiting = []
        for token_id in ids:
            waiting.append(token_id)
            piece = self.tokenizer.decode(anchor + waiting, skip_special_tokens=False)[1:]
            if not piece.endswith("\ufffd"):
                waiting = []
            yield token_id, "" if waiting else piece


class _Http(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Workers hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.owner = self.server.owner
        self.owner._connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.owner._connections.discard(self.connection)

    def log_message(self, *args):
        pass

    def do_GET(self):
        self._reply(self.owner.pages.get(self.path, Http(404)))

    def do_POST(self):
        owner = self.owner
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._is_chat = self.path == owner.dialect.chat_route
        if self._is_chat:
            call = Call(body, dict(self.headers), "", [], 0, self.client_address[1])
            if body["messages"][0]["content"] == PROOF_QUESTION:
                self._answer(call, owner.proof_script)
                return
            is_trial = owner.chat_script and body["messages"][-1]["content"] == "Hello."
            (owner.trials if is_trial else owner.chats).append(call)
            script = owner.trial_script if is_trial else owner.chat_script
            self._answer(call, script or always(Http(404)))
            return
        if self.path == owner.dialect.embedding_route and owner.embed:
            if not isinstance(reply := owner.embed(body), Http):
                reply = Http(200, owner.dialect(body, owner.tokenizer).embeddings(reply))
            self._reply(reply)
            return
        if self.path != owner.dialect.route or body.get("prompt") == "":  # That only loads a model.
            self.do_GET()
            return
        prompt, max_tokens = owner.dialect.read(body)
        ids = prompt
        if isinstance(prompt, str):
            ids = owner.tokenizer.encode(prompt).ids
        else:
            prompt = owner.tokenizer.decode(ids, skip_special_tokens=False)
        call = Call(body, dict(self.headers), prompt, ids, max_tokens, self.client_address[1])
        is_trial = prompt.endswith("Hello.") and max_tokens == 1
        (owner.trials if is_trial else owner.calls).append(call)
        self._answer(call, owner.trial_script if is_trial else owner.script)

    def _answer(self, call, script):
        owner = self.owner
        running = owner.running
        running.append(call)
        try:
            self._perform(script(call), owner.dialect(call.body, owner.tokenizer))
        except OSError:
            call.was_aborted = self.close_connection = True
        finally:
            running.remove(call)

    def _perform(self, steps, speaker):
        self._is_streaming = False
        for step in steps:
            if step is DROP:
                self.close_connection = True
                return
            match step:
                case Http():
                    self._reply(step)
                    return
                case bytes():
                    self._write(step)
                case Thought():
                    self._write(speaker.frame(speaker.chat_token(step.text, is_reasoning=True)))
                case Invocation():
                    for payload in speaker.chat_call(step.name, step.arguments):
                        self._write(speaker.frame(payload))
                case str() if self._is_chat:
                    for _, piece in self.owner.pieces(step):
                        self._write(speaker.frame(speaker.chat_token(piece)))
                case str():
                    for token_id, piece in self.owner.pieces(step):
                        if payload := speaker.token(token_id, piece):
                            self._write(speaker.frame(payload))
                        if speaker.has_stopped:
                            self._perform_end(speaker, "eos")
                            self._write(b"")
                            return
                case End():
                    self._perform_end(speaker, step.reason)
                case threading.Event():
                    while not step.is_set():
                        self._pause(0.01)
                case _:
                    self._pause(step)
        self._write(b"")

    def _perform_end(self, speaker, reason):
        for payload in (speaker.chat_end if self._is_chat else speaker.end)(reason):
            self._write(payload if isinstance(payload, bytes) else speaker.frame(payload))

    def _pause(self, seconds):
        if select.select([self.connection], [], [], seconds)[0]:
            raise ConnectionAbortedError

    def _write(self, data):
        if not self._is_streaming:
            self._is_streaming = True
            self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        self.wfile.write(f"{len(data):x}\r\n".encode() + data + b"\r\n")

    def _reply(self, reply):
        data = json.dumps(reply.body).encode()
        self._head(reply.status, {"Content-Length": len(data)} | reply.headers)
        self.wfile.write(data)

    def _head(self, status, headers):
        self.send_response(status)
        if self.close_connection:
            self.send_header("Connection", "close")
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
