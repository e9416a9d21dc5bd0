"""The client commands start at once, because they load no model code."""

import subprocess
import sys

import pytest

from tests.clients.commands import asking, write_jsonl
from tests.support.coordinator import clean_environment


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "chat --url {url} --api_key key --prompt A",
        "batch --url {url} --data_path in.jsonl --output_path out.jsonl",
        "bench --server {url} --limit 1",
        "bench envelope --help",
        "verify --url {url} --prompt_txt in.jsonl --golden_json golden.json --record",
    ],
)
def test_nothing_heavy_is_imported(server, tmp_path, command):
    write_jsonl(tmp_path / "in.jsonl", [asking("A")])
    args = command.format(url=server.url).split()
    log = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "worker", *args],
        env=clean_environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    ).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    assert imported & {"worker", "transformers", "tokenizers", "matplotlib", "gevent"} == {"worker"}
