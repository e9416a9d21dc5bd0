import time
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from tests.clients.fake_server import fake_server
from worker import cli
from worker.clients import client


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def server():
    with fake_server() as server:
        yield server


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, noted instead of slept."""
    waits = []
    clock = SimpleNamespace(sleep=waits.append, monotonic=time.monotonic)
    monkeypatch.setattr(client, "time", clock)
    return waits


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, waits):
    """Runs `python -m worker ARGS` within this process, in the test's own folder."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        try:
            code = cli.main(list(map(str, args)))
        except SystemExit as exit_:
            code = exit_.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def batch_command(server):
    files = ["--data_path", "in.jsonl", "--output_path", "out.jsonl"]
    return ["batch", *files, "--url", server.url, "--num_threads", 1]


@pytest.fixture
def batch(run, batch_command):
    return lambda *flags: run(*batch_command, *flags)
