"""Starts the processes of one experiment on loopback, and ends them all with it."""

import contextlib
import shlex
import socket
import sys
import tempfile
from pathlib import Path

from benchmarks.process import Process, until
from tests.support.programs import require
from tests.support.templates import HERMES
from tests.support.vocabularies import SMOL_EOS, save_model, smol_tokenizer

MODEL = "model"  # A folder in the processes' working directory, and so the model's name.

_PYTHON = (sys.executable, "-m")


class Rig(contextlib.AsyncExitStack):
    """The logs go to `folder`, or else to one that is removed at the end."""

    def __init__(self, folder=None):
        super().__init__()
        self.folder = Path(folder or self.enter_context(tempfile.TemporaryDirectory()))
        save_model(self.folder / MODEL, smol_tokenizer(), HERMES, eos_token=SMOL_EOS)

    async def coordinator(self, name="coordinator", **settings):
        address = f"127.0.0.1:{self._reserve_port()}"
        settings["COORDINATOR_ADDRESS"] = address
        settings.setdefault("COORDINATOR_DATA_DIR", self.folder / f"{name}.data")
        command = [*_PYTHON, "worker", "coordinator"]
        return await self._start(name, command, "Listening on ", settings, f"http://{address}")

    async def service(self, redis, **settings):
        """Two coordinators that share `redis`. If that is None, one on its own."""
        if redis is None:
            return [await self.coordinator(**settings)]
        settings["REDIS_URL"] = redis.url
        return [await self.coordinator(f"coordinator-{n}", **settings) for n in (1, 2)]

    async def redis(self, is_persistent=False):
        port = self._reserve_port()
        command = [require("valkey-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
        command += ["--appendonly", "yes", "--appendfsync", "always"] if is_persistent else []
        url = f"redis://127.0.0.1:{port}"
        return await self._start("redis", command, "Ready to accept", {}, url)

    async def worker(self, coordinators, servers, name="worker", ready=" is serving ", **settings):
        """`coordinators` and `servers` are lists of anything with a `url`."""
        defaults = {
            "BACKEND_URL": ",".join(coordinator.url for coordinator in coordinators),
            "INFERENCE_SERVER_URL": ",".join(server.url for server in servers),
            "MODEL_ID": MODEL,
            "WORKER_NAME": name,
            "HF_HUB_OFFLINE": 1,
            "XDG_CACHE_HOME": self.folder,
        }
        return await self._start(name, [*_PYTHON, "worker"], ready, defaults | settings)

    async def server(self, name="server", dialect="tgi", slots=10_000):
        """A scripted generation server. Calls beyond its slots wait."""
        port = self._reserve_port()
        command = _stub_command(name, port, dialect, slots)
        return await self._start(name, command, "listening", {}, f"http://127.0.0.1:{port}")

    def settings_to_run_server(self, name, dialect="vllm", slots=10_000):
        """For a worker that runs such a server itself."""
        port = self._reserve_port()
        command = shlex.join(map(str, _stub_command(name, port, dialect, slots)))
        return {"INFERENCE_SERVER_COMMAND": command, "INFERENCE_SERVER_URL": f"127.0.0.1:{port}"}

    async def swapping_server(self, name, models, load_seconds, token_seconds=0.005):
        """A scripted Ollama with room for one of its models."""
        port = self._reserve_port()
        pace = load_seconds, token_seconds
        command = [*_PYTHON, "tests.support.swapping_server", port, *pace, *models]
        return await self._start(name, command, "listening", {}, f"http://127.0.0.1:{port}")

    async def _start(self, name, command, ready, settings, url=None):
        process = Process(name, self.folder, command, ready, settings)
        process.url = url
        self.callback(process.kill)
        await process.start()
        return process

    def _reserve_port(self):
        """Bound but not listening: while the server is dead, its port refuses and stays ours."""
        holder = self.enter_context(socket.socket())
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return holder.getsockname()[1]


def _stub_command(name, port, dialect, slots):
    tokenizer = f"{MODEL}/tokenizer.json"
    return [*_PYTHON, "benchmarks.stub_server", name, port, dialect, tokenizer, slots]


async def joined(coordinators, workers=1):
    """A worker says that it is serving just before the coordinator knows of it."""
    await until(
        lambda: sum(each.log().count(" joined") for each in coordinators) >= workers,
        "the workers to join",
    )
