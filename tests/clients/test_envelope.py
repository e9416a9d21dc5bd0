import json
from pathlib import Path

import pytest

from tests.clients.commands import write_jsonl
from worker.clients.bench.envelope import p95

LONG = 32769
ERROR = {"item_id": "failed", "error": "HTTP 503"}


def row(**fields):
    times = {"ttft_ms": 100, "tpot_ms": 10, "latency_ms": 1000}
    return {"prompt_tokens": 50, "completion_tokens": 90, "finish_reason": "stop"} | times | fields


@pytest.fixture
def envelope(run):
    def envelope(rows, *flags, tail=""):
        write_jsonl("rows.jsonl", rows)
        with Path("rows.jsonl").open("a") as file:
            file.write(tail)
        return run("bench", "envelope", "--outputs", "rows.jsonl", *flags)

    return envelope


def test_the_figures(envelope):
    long = row(prompt_tokens=LONG, ttft_ms=9000, latency_ms=12000, completion_tokens=30)
    rows = [row(), row(ttft_ms=300, tpot_ms=21, finish_reason="length"), long, ERROR]
    printed = envelope(rows, "--out", "new/figures.json").out
    assert printed == Path("new/figures.json").read_text()
    assert json.loads(printed) == {
        "items": 3,
        "over": 1,
        "violation_share": 0.3333,
        "envelope_pass": False,
        "ttft_p95_ms": 9000,
        "ttft_p95_short_ms": 300,
        "ttft_p95_long_ms": 9000,
        "e2e_p95_long_ms": 12000,
        "tpot_p95_ms": 21,
        "completion_tokens_mean": 70,
        "cut_off": 1,
        "errors": 1,
    }


@pytest.mark.parametrize(
    ("name", "limit", "flag", "prompt_tokens"),
    [
        ("ttft_ms", 4000, "--ttft-ms", LONG - 1),
        ("tpot_ms", 20, "--tpot_ms", 50),
        ("tpot_ms", 20, "--tpot_ms", LONG),
        ("ttft_ms", 25000, "--long-ttft-ms", LONG),
        ("latency_ms", 75000, "--long-e2e-ms", LONG),
    ],
)
def test_an_item_is_over_only_beyond_a_limit(envelope, name, limit, flag, prompt_tokens):
    at, beyond = ([row(prompt_tokens=prompt_tokens, **{name: ms})] for ms in (limit, limit + 0.1))
    assert (envelope(at).code, envelope(beyond).code) == (0, 1)
    assert envelope(beyond, flag, limit + 1).code == 0


def test_total_latency_binds_only_long_prompts(envelope):
    rows = [row(latency_ms=80000)]
    assert (envelope(rows).code, envelope(rows, "--long-above", 49).code) == (0, 1)


@pytest.mark.parametrize(
    ("bad", "flag"), [(row(tpot_ms=30), "--max-violation-share"), (ERROR, "--max-error-share")]
)
def test_one_in_a_hundred_may_be_bad(envelope, bad, flag):
    assert envelope([bad] + [row()] * 99).code == 0
    assert envelope([bad] + [row()] * 98).code == 1
    assert envelope([bad] + [row()] * 98, flag, 0.02).code == 0


@pytest.mark.parametrize("rows", [[], [ERROR], [row(completion_tokens=0)]])
def test_no_answer_is_a_failure(envelope, rows):
    code, printed, said = envelope(rows)
    assert (code, json.loads(printed)["envelope_pass"]) == (1, False)
    assert "nothing was answered" in said


@pytest.mark.parametrize(("size", "index"), [(1, 0), (19, 18), (20, 19), (21, 19), (100, 95)])
def test_p95(size, index):
    assert p95(reversed(range(size))) == index


def test_a_sweep_is_judged_at_one_step(envelope):
    rows = [row(concurrency=1), row(concurrency=8, tpot_ms=30)]
    codes = [
        envelope(rows, *flags).code for flags in ([], ["--concurrency=8"], ["--concurrency=2"])
    ]
    assert codes == [0, 1, 2]


@pytest.mark.parametrize("bad", [row(ttft_ms=None), row(ttft_ms=float("nan")), row(tpot_ms="N/A")])
def test_a_row_that_cannot_be_judged_never_passes(envelope, bad):
    code, _, said = envelope([row(), bad])
    assert (code, "line 2" in said) == (2, True)


def test_a_torn_last_line_is_left_out_with_a_warning(envelope):
    code, printed, said = envelope([row()], tail='{"item_id": "b", "te')
    assert (code, json.loads(printed)["items"], "line 2 is torn" in said) == (0, 1, True)
