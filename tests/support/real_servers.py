"""Runs real generation servers on loopback, with a model small enough for any CPU."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import requests

from tests.support.programs import require

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST = "127.0.0.1"
START_TIMEOUT = 600  # The first start downloads the model.
# Threads that spin while they wait for each other crawl when other tests take their cores.
THREADS = "1"


@dataclass(frozen=True)
class RealServer:
    url: str
    process: subprocess.Popen
    log_path: Path

    @property
    def log(self):
        """All that the server has printed so far."""
        return self.log_path.read_text(errors="replace")


@contextlib.contextmanager
def llama_server(*extra_args):
    """Run llama.cpp's server until the block ends."""
    program = require("llama-server")
    from tests.support.gguf_model import gguf_path

    model = ["--model", gguf_path(MODEL_ID), "--alias", MODEL_ID]
    with _serving([program, *model, "--threads", THREADS], extra_args) as server:
        yield server


@contextlib.contextmanager
def transformers_server(*extra_args):
    """Run `transformers serve` until the block ends."""
    program = Path(sys.executable).with_name("transformers")
    # The model's own bfloat16 is slow on many CPUs, and rounds differently from one to the next.
    command = [program, "serve", MODEL_ID, "--device", "cpu", "--dtype", "float32"]
    with _serving(command, extra_args) as server:
        yield server


@contextlib.contextmanager
def _serving(command, extra_args):
    port = _free_port()
    with tempfile.NamedTemporaryFile(prefix="server-", suffix=".log") as log:
        process = subprocess.Popen(
            [*command, "--host", HOST, "--port", str(port), *extra_args],
            env=os.environ | {"OMP_NUM_THREADS": THREADS, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            server = RealServer(f"http://{HOST}:{port}", process, Path(log.name))
            _wait_until_healthy(server)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _wait_until_healthy(server):
    deadline = time.monotonic() + START_TIMEOUT
    while not _is_healthy(server):
        if (code := server.process.poll()) is not None:
            raise RuntimeError(f"The server exited with code {code}:\n{server.log}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"The server was not ready in {START_TIMEOUT} s:\n{server.log}")
        time.sleep(0.1)


def _is_healthy(server):
    try:
        return requests.get(f"{server.url}/health", timeout=5).ok
    except requests.RequestException:
        return False
