"""The real daemon as a subprocess, and a scripted coordinator for it to link to."""

import contextlib
import itertools
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import requests
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.support.coordinator import PATIENCE, clean_environment, wait_until
from tests.support.ports import free_port
from tests.support.scripted_server import ScriptedServer
from tests.support.vocabularies import smol_folder

EXTENSIONS = ["job", "cancel", "capacity", "usage", "resume"]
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
    return {"request_type": "job", "job": {"messages": messages} | fields}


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
def daemon(*args, **settings):
    """Run `python -m worker` with these variables, in a folder of its own."""
    for_the_hub = {
        name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_"))
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        defaults = {"XDG_CACHE_HOME": folder, "HF_HOME": smol_folder().parents[3]}
        with (folder / "log").open("wb") as log, (folder / "output").open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "worker", *args],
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

    def wait_for(self, text):
        wait_until(lambda: self.streamed == text)
        return self


class Link:
    """The coordinator's end of one connection."""

    def __init__(self, connection):
        self.connection = connection
        self.info = json.loads(connection.recv())
        self.others = []  # Frames that belong to no request sent on this link.
        self.closed = threading.Event()
        self.reading = threading.Event()
        self.reading.set()
        self.lets_retries_proceed = True
        self._replies = {}

    def send(self, frame):
        reply = Reply(frame.get("id") or f"request-{next(_ids)}")
        self._replies.setdefault(reply.id, reply)
        self.connection.send(json.dumps({"id": reply.id} | frame))
        return self._replies[reply.id]

    def ask(self, *turns, **options):
        return self.send(work(*turns or ["Hi"], **options))

    def accept_extensions(self):
        self.send({"request_type": "accept", "capabilities": EXTENSIONS})
        return self

    def accept_features(self):
        self.send({"request_type": "accept", "capabilities": [*EXTENSIONS, "features"]})
        return self

    def ping(self):
        """Also proves that the worker has read all that was sent before."""
        reply = self.send({"request_type": "ping"})
        return wait_until(lambda: reply.frames)[0]

    def read(self):
        with contextlib.suppress(ConnectionClosed):
            for message in self.connection:
                assert isinstance(message, str)
                frame = json.loads(message)
                reply = self._replies.get(frame.get("request_id"))
                (reply.frames if reply else self.others).append(frame)
                if frame.get("is_ready") and self.lets_retries_proceed:
                    self.send({"request_type": "proceed", "id": reply.id})
                self.reading.wait()
        self.closed.set()


class Bench:
    """A scripted coordinator and generation server, with the daemon between them."""

    def __init__(self, cleanup, dialect="tgi", tokenizer=None, tls=None):
        self._cleanup = cleanup
        self.server = self.add_server(dialect, tokenizer, tls)
        self.links = queue.Queue()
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

    def connect(self, **settings):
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
        link = Link(connection)
        self.links.put(link)
        link.read()


@contextlib.contextmanager
def bench(*args, **kwargs):
    with contextlib.ExitStack() as cleanup:
        yield Bench(cleanup, *args, **kwargs)
