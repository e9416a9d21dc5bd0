"""Runs real generation servers on loopback, with models small enough for any CPU."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import requests

from tests.support.ports import free_port
from tests.support.programs import require

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_MODEL_ID = "ibm-granite/granite-4.0-350m"
VISION_MODEL_ID = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDING_MODEL_ID = "sentence-transformers/all-MiniLM-L6-v2"
RERANK_MODEL_ID = "cross-encoder/ms-marco-MiniLM-L6-v2"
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
def llama_server(*extra_args, model=MODEL_ID, port=None):
    """Run llama.cpp's server until the block ends. A vision model gets its image encoder."""
    command = [require("llama-server"), "--threads", THREADS, "--alias", model]
    from tests.support.gguf_model import gguf_path, projector_path  # Imports torch.

    command += ["--model", gguf_path(model)]
    if model == VISION_MODEL_ID:
        command += ["--mmproj", projector_path(model)]
    with _serving_by_flags([*command, *extra_args], port) as server:
        yield server


@contextlib.contextmanager
def llama_router(models, *extra_args):
    """Run llama.cpp's server as a router. `models` has the hub id for each name that it serves."""
    command = [require("llama-server"), "--threads", THREADS, "--offline"]
    from tests.support.gguf_model import gguf_path

    with tempfile.TemporaryDirectory() as folder:
        for name, model in models.items():
            Path(folder, f"{name}.gguf").symlink_to(gguf_path(model))
        # It would also list the models in the developer's own cache.
        with _serving_by_flags(
            [*command, "--models-dir", folder, *extra_args], LLAMA_CACHE=f"{folder}/cache"
        ) as server:
            yield server


@contextlib.contextmanager
def ollama_server(models, modelfiles=None):
    """Run Ollama with a store of its own. `models` has the hub id for each name that it serves."""
    program = require("ollama")
    from tests.support.gguf_model import gguf_path

    address = f"{HOST}:{free_port()}"
    with tempfile.TemporaryDirectory() as home:
        variables = {
            "HOME": home,
            "OLLAMA_MODELS": f"{home}/models",
            "OLLAMA_HOST": address,
            "OLLAMA_NO_CLOUD": "1",
        }
        with _serving([program, "serve"], address, "/api/version", variables) as server:
            for name, model in models.items():
                modelfile = Path(home, "Modelfile")
                base = f"FROM {gguf_path(model)}\nPARAMETER num_thread {THREADS}\n"
                modelfile.write_text(base + (modelfiles or {}).get(name, ""))
                created = subprocess.run(
                    [program, "create", name, "--file", modelfile],
                    env=variables,
                    capture_output=True,
                    text=True,
                    timeout=START_TIMEOUT,
                )
                assert created.returncode == 0, created.stderr
            yield server


@contextlib.contextmanager
def transformers_server(*extra_args):
    """Run `transformers serve` until the block ends."""
    program = Path(sys.executable).with_name("transformers")
    # The model's own bfloat16 is slow on many CPUs, and rounds differently from one to the next.
    command = [program, "serve", MODEL_ID, "--device", "cpu", "--dtype", "float32"]
    with _serving_by_flags([*command, *extra_args]) as server:
        yield server


@contextlib.contextmanager
def mlx_server(model):
    """Run mlx-lm's server until the block ends. It is too slow on a CPU for CI to insist on it."""
    if not (program := shutil.which("mlx_lm.server")):
        pytest.skip("mlx_lm.server is not on PATH: pip install 'mlx[cpu]' mlx-lm")
    with _serving_by_flags([program, "--model", model]) as server:
        yield server


def _serving_by_flags(command, port=None, **variables):
    port = port or free_port()
    flags = ["--host", HOST, "--port", str(port)]
    return _serving([*command, *flags], f"{HOST}:{port}", "/health", variables)


@contextlib.contextmanager
def _serving(command, address, health_route, variables):
    with tempfile.NamedTemporaryFile(prefix="server-", suffix=".log") as log:
        process = subprocess.Popen(
            command,
            env=os.environ | {"OMP_NUM_THREADS": THREADS, "PYTHONUNBUFFERED": "1"} | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            server = RealServer(f"http://{address}", process, Path(log.name))
            _wait_until_healthy(server, health_route)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_until_healthy(server, route):
    deadline = time.monotonic() + START_TIMEOUT
    while not _is_healthy(server.url + route):
        if (code := server.process.poll()) is not None:
            raise RuntimeError(f"The server exited with code {code}:\n{server.log}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"The server was not ready in {START_TIMEOUT} s:\n{server.log}")
        time.sleep(0.1)


def _is_healthy(url):
    try:
        return requests.get(url, timeout=5).ok
    except requests.RequestException:
        return False
