"""The real daemon as a subprocess, and a scripted coordinator for it to link to."""

import contextlib
import itertools
import json
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from pathlib import Path

import requests
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.support.coordinator import PATIENCE, clean_environment, wait_until
from tests.support.ports import free_port
from tests.support.scripted_server import ScriptedServer
from tests.support.vocabularies import smol_folder
from worker.protocol.replay import Receiver
from worker.protocol.to_worker import PROTOCOL

PLAIN = None  # In place of a version of our protocol: Open-Assistant's.
_ids = itertools.count()


def work(*turns, level=0, sampling=None, **parameters):
    """Open-Assistant's frame. The turns alternate, starting with the user."""
    roles = itertools.cycle(["prompter", "assistant"])
    return {
        "request_type": "work",
        "thread": {"messages": [{"role": next(roles), "content": turn} for turn in turns]},
        "parameters": {"sampling_parameters": sampling or {}, "seed": 1} | parameters,
        "safety_parameters": {"level": level},
    }


def job(question="Hi", **fields):
    messages = [] if "prompt" in fields else [{"role": "user", "content": question}]
    return {"request_type": "job", "job": {"task": "generate", "messages": messages} | fields}


def embed_job(*inputs):
    return {"request_type": "job", "job": {"task": "embed", "inputs": inputs}}


class Daemon:
    def __init__(self, process, folder):
        self.process = process
        self._folder = folder

    @property
    def log(self):
        return (self._folder / "log").read_text()

    @property
    def output(self):
        return (self._folder / "output").read_text()

    def exit_code(self, seconds=PATIENCE):
        return self.process.wait(seconds)


@contextlib.contextmanager
def daemon(*args, grace_seconds=None, **settings):
    """Run `python -m worker` with these variables, in a folder of its own."""
    program = ["-m", "worker"]
    if grace_seconds:  # It is no setting, and too long for a test.
        shorten = f"from worker.protocol import replay; replay.GRACE_SECONDS = {grace_seconds}"
        program = ["-c", f"{shorten}; import runpy; runpy.run_module('worker', None, '__main__')"]
    for_the_hub = {
        name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_"))
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        defaults = {"XDG_CACHE_HOME": folder, "HF_HOME": smol_folder().parents[3]}
        with (folder / "log").open("wb") as log, (folder / "output").open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *program, *args],
                env=clean_environment(**for_the_hub | defaults | settings),
                cwd=folder,
                stdout=output,
                stderr=log,
            )
        running = Daemon(process, folder)
        try:
            yield running
        finally:
            process.kill()
            process.wait()
            print(running.log)  # pytest shows it when the test fails.


class Reply:
    """The frames of one request."""

    def __init__(self, request_id):
        self.id = request_id
        self.frames = []

    def of_type(self, kind):
        return [frame for frame in self.frames if frame["response_type"] == kind]

    @property
    def streamed(self):
        return "".join(frame["text"] for frame in self.of_type("token"))

    @property
    def last(self):
        ends = wait_until(lambda: self.of_type("generated_text") + self.of_type("error"))
        assert ends == self.frames[-1:], "exactly one terminal frame, and nothing after it"
        return ends[0]

    @property
    def text(self):
        assert self.last["response_type"] == "generated_text", self.last
        assert self.last["text"] == self.streamed
        return self.streamed

    @property
    def error(self):
        assert self.last["response_type"] == "error", self.last
        return self.last["error"]

    @property
    def code(self):
        assert self.last["response_type"] == "error", self.last
        return self.last.get("code", "failed")

    @property
    def resume(self):
        """What a coordinator would have the next try go on from."""
        frames = self.of_type("token")
        raw = "".join(frame.get("raw", frame["text"]) for frame in frames)
        return {"raw": raw, "tokens": sum(frame.get("tokens", 1) for frame in frames)}

    def wait_for(self, text):
        wait_until(lambda: self.streamed == text)
        return self


class Session:
    """What a coordinator keeps from one link of a worker to the next."""

    def __init__(self):
        self.id = uuid.uuid4().hex
        self.receiver = Receiver()
        self.replies = {}


class Link:
    """The coordinator's end of one connection."""

    def __init__(self, connection, protocol):
        self.connection, self.protocol = connection, protocol
        self.info = json.loads(connection.recv())
        self.session = Session()
        self.capacities = []
        self.others = []  # Further frames that belong to no request of this session.
        self.closed = threading.Event()
        self.reading = threading.Event()
        self.reading.set()

    def accept(self, earlier_session):
        frame = {"request_type": "accept", "id": f"link-{next(_ids)}", "protocol": self.protocol}
        if earlier_session:
            self.session = earlier_session
            frame["received"] = earlier_session.receiver.received
        self.connection.send(json.dumps(frame | {"session": self.session.id}))

    def send(self, frame):
        reply = Reply(frame.get("id") or f"request-{next(_ids)}")
        reply = self.session.replies.setdefault(reply.id, reply)
        self.connection.send(json.dumps({"id": reply.id} | frame))
        return reply

    def ask(self, question="Hi", **fields):
        """As this kind of coordinator would."""
        return self.send((work if self.protocol is PLAIN else job)(question, **fields))

    def ping(self):
        """Also proves that the worker has read all that was sent before."""
        reply = self.send({"request_type": "ping"})
        return wait_until(lambda: reply.frames)[0]

    def wait_for_slots(self, slots):
        """Returns the latest capacity frame, once it offers so many."""
        return wait_until(lambda: [c for c in self.capacities[-1:] if c["slots"] == slots])[0]

    def drop(self):
        """As a network does: with no closing frame, and losing what has not been read."""
        self.closed.set()
        self.connection.socket.shutdown(socket.SHUT_RDWR)
        self.reading.set()

    def read(self):
        with contextlib.suppress(ConnectionClosed):
            for message in self.connection:
                self.reading.wait()
                if self.closed.is_set():
                    break
                self._take(message)
        self.closed.set()

    def _take(self, message):
        assert isinstance(message, str)
        frames, receiver = json.loads(message), self.session.receiver
        is_plain = self.protocol is PLAIN
        for frame in [frames] if is_plain or isinstance(frames, dict) else frames:
            if reply := self.session.replies.get(frame.get("request_id")):
                reply.frames.append(frame)
            elif frame["response_type"] == "capacity" and not is_plain:
                self.capacities.append(frame)
            else:
                self.others.append(frame)
        if receiver.count(len(message)) and not is_plain:
            frame = {"request_type": "acknowledge", "id": "", "received": receiver.received}
            self.connection.send(json.dumps(frame))


class Bench:
    """A scripted coordinator and generation server, with the daemon between them."""

    def __init__(self, cleanup, dialect="tgi", tokenizer=None, tls=None):
        self._cleanup = cleanup
        self.server = self.add_server(dialect, tokenizer, tls)
        self.links = queue.Queue()
        self.protocol = PROTOCOL  # For the links to come.
        self.sessions = {}
        self.accepting = threading.Event()  # While it is clear, a new link gets no answer.
        self.accepting.set()
        cleanup.callback(self.accepting.set)
        listener = serve(self._accept, "127.0.0.1", 0, ssl=tls, max_size=None, close_timeout=1)
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        cleanup.callback(listener.shutdown)
        self.port = listener.socket.getsockname()[1]
        self._running = cleanup.enter_context(contextlib.ExitStack())
        self.status_port = free_port()
        self.settings = {
            "BACKEND_URL": f"ws{'s' * bool(tls)}://127.0.0.1:{self.port}",
            "INFERENCE_SERVER_URL": self.server.url,
            "STATUS_ADDRESS": f"127.0.0.1:{self.status_port}",
            "MODEL_ID": smol_folder(),
            "MAX_PARALLEL_REQUESTS": 4,
        }

    def add_server(self, *args):
        server = ScriptedServer(*args)
        self._cleanup.callback(server.stop)
        return server

    def launch(self, *args, **settings):
        """Replaces any earlier daemon."""
        self._running.close()
        self.daemon = self._running.enter_context(daemon(*args, **self.settings | settings))
        return self.daemon

    def next_link(self):
        wait_until(lambda: not self.links.empty() or self.daemon.process.poll() is not None, 90)
        self.link = self.links.get_nowait()
        return self.link

    def connect(self, protocol=PROTOCOL, **settings):
        self.protocol = protocol
        self.launch(**settings)
        return self.next_link()

    def status(self, route):
        """The response, or None while nothing listens."""
        with contextlib.suppress(requests.ConnectionError), requests.Session() as session:
            session.trust_env = False
            return session.get(f"http://127.0.0.1:{self.status_port}{route}", timeout=PATIENCE)

    def metric(self, name):
        lines = self.status("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))

    def _accept(self, connection):
        with contextlib.suppress(ConnectionClosed):
            link = Link(connection, self.protocol)
            self.accepting.wait()
            if link.protocol is not PLAIN:
                link.accept(self.sessions.get(link.info.get("session")))
                self.sessions[link.session.id] = link.session
            self.links.put(link)
            link.read()


@contextlib.contextmanager
def bench(*args, **kwargs):
    with contextlib.ExitStack() as cleanup:
        yield Bench(cleanup, *args, **kwargs)
