"""Starts the processes of one experiment on loopback, and ends them all with it."""

import contextlib
import socket
import tempfile
from pathlib import Path

from tests.load.process import Process, until
from tests.support.templates import HERMES
from tests.support.vocabularies import SMOL_EOS, save_model, smol_tokenizer

MODEL = "model"  # A folder in the processes' working directory, and so the model's name.


class Rig(contextlib.AsyncExitStack):
    """The logs go to `folder`, or else to one that is removed at the end."""

    def __init__(self, folder=None):
        super().__init__()
        self._folder = Path(folder or self.enter_context(tempfile.TemporaryDirectory()))
        save_model(self._folder / MODEL, smol_tokenizer(), HERMES, eos_token=SMOL_EOS)

    async def coordinator(self, name="coordinator", **settings):
        settings = {"COORDINATOR_ADDRESS": "127.0.0.1:0"} | settings
        process = self._process(name, ["worker", "coordinator"], r"Listening on (\S+)\s", settings)
        process.url = (await process.start())[1]
        return process

    async def worker(self, coordinators, servers, name="worker", **settings):
        """`coordinators` and `servers` are lists of anything with a `url`."""
        defaults = {
            "BACKEND_URL": ",".join(coordinator.url for coordinator in coordinators),
            "INFERENCE_SERVER_URL": ",".join(server.url for server in servers),
            "MODEL_ID": MODEL,
            "WORKER_NAME": name,
            "HF_HUB_OFFLINE": 1,
            "XDG_CACHE_HOME": self._folder,
        }
        process = self._process(name, ["worker"], " is serving ", defaults | settings)
        await process.start()
        return process

    async def server(self, name="server", dialect="tgi"):
        """A scripted generation server."""
        port = self._reserve_port()
        arguments = ["tests.load.server", port, dialect, f"{MODEL}/tokenizer.json"]
        process = self._process(name, arguments, "listening", {})
        process.url = f"http://127.0.0.1:{port}"
        await process.start()
        return process

    def _process(self, name, arguments, ready, settings):
        process = Process(name, self._folder, arguments, ready, settings)
        self.callback(process.kill)
        return process

    def _reserve_port(self):
        """Bound but not listening: while the server is dead, its port refuses and stays ours."""
        holder = self.enter_context(socket.socket())
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        return holder.getsockname()[1]


async def joined(coordinator, workers=1):
    """A worker says that it is serving just before the coordinator knows of it."""
    await until(lambda: coordinator.log().count(" joined") >= workers, "the workers to join")
