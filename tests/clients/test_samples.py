"""Files as earlier releases wrote them, which every release must read. Add samples; edit none."""

import shutil
from pathlib import Path

import pytest

from tests.clients.commands import ids_in, read_jsonl
from worker.clients.bench.measurements import read_measurements
from worker.runtime import golden
from worker.runtime.golden import Case

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture(autouse=True)
def copies(tmp_path):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)


def resume(batch, output, *flags):
    files = "--data_path", "conversations.jsonl", "--output_path", output
    return batch(*files, "--log_empty_conversations", *flags)


def test_an_unfinished_batch_is_resumed(batch, server):
    assert resume(batch, "chats.jsonl").code == 0
    assert read_jsonl("chats.jsonl")[:3] == read_jsonl(SAMPLES / "chats.jsonl")
    assert (server.questions, ids_in("chats.jsonl")) == (["Busy"], [0, 1, 2, 4])
    assert read_jsonl("chats.jsonl.failures") == read_jsonl(SAMPLES / "chats.jsonl.failures")[:1]


def test_a_finished_batch_stays_as_it_is(batch):
    assert "--chat changed" in resume(batch, "texts.jsonl").err
    said = resume(batch, "texts.jsonl", "--chat", "false").err
    assert said.startswith("4 of 5 conversations are written. Rejected: 1")
    assert Path("texts.jsonl").read_bytes() == (SAMPLES / "texts.jsonl").read_bytes()


def test_every_field_of_a_benchmark_is_read():
    rows = read_measurements(SAMPLES / "rows.jsonl")
    for row, stored in zip(rows, read_jsonl(SAMPLES / "rows.jsonl"), strict=True):
        assert {name: getattr(row, name) for name in stored} == stored
    assert [row.is_answered for row in rows].count(True) == 3


def test_a_sweep_is_resumed(run, server):
    command = f"bench --server {server.url} --out rows.jsonl --prompt-tokens 8 --limit 2".split()
    assert "--max-tokens changed" in run(*command, "--concurrency", "1,2").err
    assert run(*command, "--concurrency", "1,2", "--max-tokens", 3).code == 0
    assert (len(server.bodies), len(read_jsonl("rows.jsonl"))) == (1, 4)


def test_a_golden_file_is_read():
    assert golden.read_recorded(SAMPLES / "golden.json") == [
        Case("What is the capital of France?\n", "The capital of France is Paris.", 4096),
        Case("What is the capital of Italy?\n", "The capital of Italy is Rome.", 4096),
    ]
