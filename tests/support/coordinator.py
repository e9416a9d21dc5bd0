"""The real coordinator as a subprocess, and workers that a test scripts frame by frame.

with coordinator() as hub:
    worker = hub.worker()
    answer = hub.ask_later("Hi")
    worker.take().answer("Hel", "lo")
    assert answer.result().choices[0].message.content == "Hello"
"""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import requests
import websocket
from prometheus_client.parser import text_string_to_metric_families
from websocket import ABNF

from worker import __version__
from worker.protocol.to_worker import PROTOCOL

ROOT = Path(__file__).parents[2]
MODEL = "test-model"
WORKER_KEY = "worker-secret"
CLIENT_KEY = "client-secret"
PATIENCE = 30
LENGTHS = {"max_input_length": 128, "max_total_length": 256}


def wait_until(condition, timeout=PATIENCE):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def clean_environment(**variables):
    """For running `python -m worker` from any folder, free of the developer's own settings."""
    kept = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    given = {name: str(value) for name, value in variables.items()}
    return kept | {"PYTHONPATH": str(ROOT)} | given


@contextlib.contextmanager
def coordinator(**settings):
    """Run a coordinator with these variables until the block ends. It picks its own port."""
    defaults = {
        "COORDINATOR_ADDRESS": "127.0.0.1:0",
        "WORKER_API_KEYS": WORKER_KEY,
        "CLIENT_API_KEYS": CLIENT_KEY,
        "COORDINATOR_STARTUP_GRACE": 0,
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        log_path = Path(folder, "log")
        defaults["COORDINATOR_DATA_DIR"] = Path(folder, "data")
        process = subprocess.Popen(
            [sys.executable, "-m", "worker", "coordinator"],
            env=clean_environment(**defaults | settings),
            cwd=folder,
            stderr=cleanup.enter_context(log_path.open("wb")),
        )
        try:
            yield Coordinator(process, log_path, cleanup)
        finally:
            process.kill()
            process.wait()


class Coordinator:
    """`model` is the name that its shortcuts use. Change it to start afresh on one process."""

    def __init__(self, process, log_path, cleanup):
        self.process = process
        self.model = MODEL
        self.employer = self  # The coordinator that its fake workers connect to.
        self.folder = log_path.parent  # Where it runs.
        self._log_path = log_path
        self._cleanup = cleanup
        self._threads = cleanup.enter_context(ThreadPoolExecutor(32))
        self.url = wait_until(self._find_url)
        self.address = self.url.partition("://")[2]
        self.backend_url = self.url.replace("http", "ws", 1)
        self.http = cleanup.enter_context(requests.Session())
        self.http.trust_env = False
        self.http.headers["Authorization"] = f"Bearer {CLIENT_KEY}"

    @property
    def log(self):
        return self._log_path.read_text()

    @cached_property
    def openai(self):
        import openai  # Takes a second, which not every test needs to spend.

        client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=CLIENT_KEY,
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        return self._cleanup.enter_context(client)

    def get(self, route):
        return self.http.get(self.url + route, timeout=PATIENCE)

    def models(self):
        return [model["id"] for model in self.get("/v1/models").json()["data"]]

    def workers(self, model=None):
        """Their names, as the status page has them."""
        models = self.get("/status").json()["models"]
        own = (each for each in models if each["name"] == (model or self.model))
        return sorted(worker["name"] for each in own for worker in each["workers"])

    def metric(self, name, **labels):
        """Of `model`, unless the labels name another. None if there is no such series."""
        wanted = (name, {"model": self.model} | labels)
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return next((s.value for s in samples if (s.name, s.labels) == wanted), None)

    def ask_later(self, question="Hi", **fields):
        """A future of the `openai` client's completion, or stream."""
        request = {"model": self.model, "messages": [{"role": "user", "content": question}]}
        return self.later(self.openai.chat.completions.create, **request | fields)

    def ask_without_reading(self, **fields):
        """The open connection of a chat request."""
        connection = http.client.HTTPConnection(self.address, timeout=PATIENCE)
        body = {"model": self.model, "messages": [{"role": "user", "content": "Hi"}]} | fields
        headers = {"Authorization": f"Bearer {CLIENT_KEY}"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        return connection

    def later(self, function, *args, **kwargs):
        return self._threads.submit(function, *args, **kwargs)

    def link(self, key=WORKER_KEY, version="1"):
        """A worker's websocket on which nothing has been said yet."""
        link = FakeWorker(self.employer.backend_url, key, version)
        self._cleanup.callback(link.vanish)
        return link

    def worker(self, name="fake", slots=1, plain=False, key=WORKER_KEY, **features):
        """A registered worker. A plain one speaks only Open-Assistant's protocol."""
        worker = self.link(key)
        if plain:
            worker.send(**self.plain_info(slots))
            worker.settle()
        else:
            worker.register(self.info(name, slots, **features))
        if self.employer is not self:
            wait_until(lambda: self.workers() == self.employer.workers(self.model))
        return worker

    def plain_info(self, slots=1):
        config = {"model_id": self.model} | LENGTHS
        return {
            "config": {"model_config": config, "max_parallel_requests": slots},
            "hardware_info": {},
        }

    def info(self, name="fake", slots=1, **features):
        """The first frame of a new worker process."""
        return self.plain_info(slots) | {
            "name": name,
            "protocol": PROTOCOL,
            "version": __version__,
            "identity": uuid.uuid4().hex,
            "features": LENGTHS | features,
        }

    def reconnect(self, worker, holding=()):
        """A new link that goes on with the worker's session, and with these assignments."""
        link = self.link(worker.key)
        link.register(worker.info | {"session": worker.accepted["session"]})
        for work in holding:
            work.worker = link
        ids = [work.id for work in holding]
        link.send(response_type="resumed", link_id=link.accepted["id"], request_ids=ids)
        return link

    def _find_url(self):
        assert self.process.poll() is None, self.log
        match = re.search(r"Listening on (https?://[^\s\"]+)[\n\"]", self.log)
        return match and match[1]


class FakeWorker:
    """It answers websocket pings only while it waits in `receive`."""

    def __init__(self, backend_url, key, version):
        self.socket = websocket.create_connection(
            f"{backend_url}/workers/work",
            header={"X-API-Key": key, "X-Protocol-Version": version},
            timeout=PATIENCE,
            http_no_proxy=["*"],
        )
        self.key = key
        self.acknowledged = 0
        self.leaving = None
        self._early = []

    def register(self, info):
        self.send(**info)
        self.info, self.accepted = info, self.receive("accept")

    def send(self, **frame):
        self.socket.send(json.dumps(frame))

    def receive(self, *request_types):
        frame = json.loads(self._early.pop(0) if self._early else self._next_frame()[1])
        assert frame["request_type"] in request_types, frame
        return frame

    def take(self):
        return Assignment(self, self.receive("job", "work"))

    def settle(self):
        """Return once the coordinator has acted on every frame so far. Gives the unread count."""
        for _ in range(2):  # A reply that the first ping overtook comes before the second pong.
            self.socket.ping()
            while (frame := self._next_frame())[0] == ABNF.OPCODE_TEXT:
                self._early.append(frame[1])
        return len(self._early)

    def is_dismissed(self):
        """Wait for the next frame, and tell whether it ended the link."""
        try:
            return self._next_frame()[0] == ABNF.OPCODE_CLOSE
        except (websocket.WebSocketConnectionClosedException, ConnectionError):
            return True

    def vanish(self):
        """As if killed, or cut off. Its session waits for it."""
        self.socket.shutdown()

    def leave(self):
        """With a closing frame, which ends its session too."""
        self.socket.close()

    def _next_frame(self):
        deadline = time.monotonic() + PATIENCE  # Pings alone would keep the socket's timeout away.
        while True:
            opcode, data = self.socket.recv_data(control_frame=True)
            if opcode == ABNF.OPCODE_TEXT and data.startswith(b'{"request_type":"acknowledge"'):
                self.acknowledged = json.loads(data)["received"]
            elif opcode == ABNF.OPCODE_TEXT and data.startswith(b'{"request_type":"leaving"'):
                self.leaving = json.loads(data)
            elif opcode != ABNF.OPCODE_PING:
                return opcode, data
            assert time.monotonic() < deadline, "no frame came"


class Assignment:
    """One request on a fake worker. Its methods chain."""

    def __init__(self, worker, frame):
        self.worker = worker
        self.frame = frame
        self.id = frame["id"]
        self.job = frame.get("job")
        self._text = ""

    def send(self, response_type, **fields):
        self.worker.send(response_type=response_type, request_id=self.id, **fields)
        return self

    def start(self, **fields):
        return self.send("started", **{"prompt_tokens": 5} | fields)

    def token(self, text, **fields):
        self._text += text
        return self.send("token", text=text, token_id=-1, log_prob=None, **fields)

    def finish(self, **fields):
        defaults = {"text": self._text, "finish_reason": "eos_token"}
        return self.send("generated_text", **defaults | fields)

    def fail(self, code="server_error", error="it broke", **fields):
        return self.send("error", code=code, error=error, **fields)

    def answer(self, *texts):
        if self.job is not None:
            self.start()
        for text in texts:
            self.token(text)
        return self.finish()
