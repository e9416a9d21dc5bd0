"""`python -m worker demo`: starts every part on loopback, then chats through them."""

import argparse
import importlib.util
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from rich.console import Console
from rich.text import Text

from worker.clients import chat
from worker.clients.client import ApiError, Client
from worker.clients.demo import variables
from worker.clients.demo.children import Child, Children
from worker.clients.terminal import remark
from worker.runtime.environment import read_variables
from worker.runtime.exits import ExitError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
HOST = "127.0.0.1"
DOWNLOAD_TIMEOUT = 4 * 3600
START_TIMEOUT = 900


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m worker demo",
        description=f"Chats with {DEFAULT_MODEL} through a real coordinator and worker. "
        "MODEL_ID picks another model, and INFERENCE_SERVER_URL a server that already runs.",
    )
    chat.add_conversation_flags(parser)
    parser.set_defaults(temperature=0.2)  # Small models ramble at 1.
    flags = parser.parse_args(args)
    given = read_variables()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    with tempfile.TemporaryDirectory() as data_folder, Children() as children:
        if "INFERENCE_SERVER_URL" in given:
            server_settings = variables.about_the_server(given)
        else:
            model = variables.anchored("MODEL_ID", given.get("MODEL_ID", DEFAULT_MODEL))
            server_settings = _settings_to_serve(model)
        client = _start_coordinator_and_worker(children, server_settings, data_folder)
        code = chat.converse(client, None, flags.system, flags.prompt, flags.temperature)
        children.check()
        if code:
            remark(children.report().lstrip())
        return code


def _settings_to_serve(model: str) -> dict[str, str]:
    """The daemon's, so that it runs the generation server itself."""
    if not importlib.util.find_spec("torch"):
        raise ExitError("The demo needs torch. In the project's folder: pip install '.[local]'")
    if not os.path.isdir(model):
        _download(model)
    port = _free_port()
    command = [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", model]
    command += ["--host", HOST, "--port", str(port)]
    if model == DEFAULT_MODEL:  # Small enough to afford it, and bfloat16 is slow on many CPUs.
        command += ["--dtype", "float32"]
    return {
        "MODEL_ID": model,
        "INFERENCE_SERVER_COMMAND": shlex.join(command),
        "INFERENCE_SERVER_URL": f"http://{HOST}:{port}",
        "INFERENCE_SERVER_API": "transformers",
    }


def _download(model: str) -> None:
    remark(f"Fetching {model}")
    command = ["-m", "worker.clients.demo.download", model]
    with closing(Child("download", command, variables.without_settings(), aloud=True)) as child:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(DOWNLOAD_TIMEOUT)
        if child.process.returncode != 0:
            raise ExitError(f"Could not fetch MODEL_ID {model}.{child.report()}")


def _start_coordinator_and_worker(
    children: Children, server_settings: dict[str, str], data_folder: str
) -> Client:
    address = f"{HOST}:{_free_port()}"
    worker_key, client_key = secrets.token_urlsafe(), secrets.token_urlsafe()
    base, folder = variables.without_settings(), variables.FOLDER_WITHOUT_DOTENV
    coordinator = {
        "COORDINATOR_ADDRESS": address,
        "COORDINATOR_DATA_DIR": data_folder,
        "WORKER_API_KEYS": worker_key,
        "CLIENT_API_KEYS": client_key,
    }
    daemon = server_settings | {"BACKEND_URL": f"ws://{address}", "API_KEY": worker_key}
    children.append(
        Child("coordinator", ["-m", "worker", "coordinator"], base | coordinator, folder)
    )
    children.append(Child("worker", ["-m", "worker"], base | daemon, folder))
    client = Client(address, client_key)
    with _progress("Connecting the worker, and waiting for its model"):
        children.wait_until(lambda: _has_worker(client, children[-1]), START_TIMEOUT)
    remark(f"Status page: http://{address}/#key={client_key}")
    return client


@contextmanager
def _progress(activity: str) -> Iterator[None]:
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status(Text(activity)):
            yield
    else:
        remark(activity)
        yield


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _has_worker(client: Client, worker: Child) -> bool:
    if "The generation server exited" in (report := worker.report()):  # It would try for ever.
        raise ExitError(f"The generation server ended.{report}")
    with suppress(ApiError):
        return bool(client.models().data)
    return False
