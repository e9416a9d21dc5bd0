import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from tests.clients.commands import let_run_until, press_ctrl_c, read_jsonl, started, write_jsonl
from tests.clients.fake_server import MODEL, HangUp, Refuse, Say, echo
from worker.clients.bench import report
from worker.clients.bench.envelope import Limits
from worker.clients.bench.items import Item, synthetic_items
from worker.clients.bench.measurements import Measurement, measure
from worker.clients.response_bodies import ReceivedBody

CHAT = [{"role": "user", "content": "B is longer"}]
ITEMS = [{"item_id": "a", "prompt": "A"}, {"item_id": 2, "messages": CHAT}]
NO_LIMITS = ["--ttft-ms", 1e9, "--tpot_ms", 1e9]


@pytest.fixture
def command(run, server):
    write_jsonl("items.jsonl", ITEMS)
    return ["bench", "--server", server.url, "--items", "items.jsonl", "--out", "rows.jsonl"]


@pytest.fixture
def bench(run, command):
    return lambda *flags: run(*command, *NO_LIMITS, *flags)


def column(name):
    return [row.get(name) for row in read_jsonl("rows.jsonl")]


def test_requests_are_greedy_and_streamed_with_usage(bench, server):
    bench("--stop", "X", "--stop", "Y")
    fields = {"model": MODEL, "temperature": 0, "seed": 0, "max_tokens": 3072, "stop": ["X", "Y"]}
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    assert server.bodies == [fields | {"prompt": "A"}, fields | {"messages": CHAT}]


def test_a_run_writes_rows_and_ends_with_a_table(bench):
    code, table, _ = bench()
    row = read_jsonl("rows.jsonl")[1]
    assert 0 < row.pop("ttft_ms") <= row.pop("latency_ms") >= row.pop("tpot_ms")
    counts = {"prompt_tokens": 3, "completion_tokens": 4}
    assert row == {"item_id": 2, "text": "Re: B is longer", "finish_reason": "stop"} | counts
    cells = table.splitlines()[-1].split()
    assert (code, cells[:4], cells[-1]) == (0, ["1", "2", "0", "0"], "pass")


@pytest.mark.parametrize("first_field", ["content", "reasoning"])
def test_times_count_from_the_first_text_and_by_the_servers_tokens(first_field):
    timeline = {
        1: {"choices": [{"delta": {"content": ""}}]},
        2: {"choices": [{"delta": {first_field: "Two tokens"}}]},
        5: {"choices": [{"delta": {"content": " and three more"}, "finish_reason": "length"}]},
        6: {"usage": {"prompt_tokens": 9, "completion_tokens": 5}},
    }
    now = 0

    def stream(_):
        nonlocal now
        for second, event in timeline.items():
            now = second
            yield msgspec.convert(event, ReceivedBody)

    row = measure(SimpleNamespace(stream=stream), {}, Item("a", "A"), lambda: now)
    assert (row.ttft_ms, row.tpot_ms, row.latency_ms) == (2000, 1000, 6000)


def test_without_usage_pieces_count_as_tokens(bench, server):
    server.reply = lambda _: Say("one two three", has_usage=False)
    assert "no usage" in bench().err
    assert column("completion_tokens") == [3, 3]


@pytest.mark.parametrize("failure", [Refuse(503), HangUp(), Say("Half", "abort")])
def test_a_failure_is_a_row_and_only_it_runs_again(bench, server, failure):
    server.script(A=[failure])
    assert "The first error, on item a" in bench().err
    assert set(read_jsonl("rows.jsonl")[0]) == {"item_id", "error"}
    bench()
    assert server.questions == ["A", "B is longer", "A"]
    assert (column("item_id"), column("error")) == ([2, "a"], [None, None])


def test_a_run_without_an_answer_fails_and_binds_no_later_run(bench, server):
    server.reply = lambda body: echo(body) if body["model"] == MODEL else Refuse(404)
    assert (bench("--model", "misspelt").code, bench().code) == (1, 0)


def test_a_resume_with_other_settings_is_refused(bench):
    bench("--limit", 1)
    code, _, said = bench("--max_tokens", 5)
    assert (code, "--max-tokens changed" in said, column("item_id")) == (2, True, ["a"])


def test_a_resume_is_refused_if_a_measured_item_changed(bench, server):
    bench()
    write_jsonl("items.jsonl", [ITEMS[0] | {"prompt": "Other"}, ITEMS[1]])
    code, _, said = bench()
    assert (code, "item 'a' changed" in said, len(server.bodies)) == (2, True, 2)


def test_items_may_be_added_or_mended_and_a_resume_says_what_it_took_over(bench, server):
    server.script(A=[Refuse(400)])
    bench()
    mended, added = ITEMS[0] | {"prompt": "Mended"}, {"item_id": 3, "prompt": "Added"}
    write_jsonl("items.jsonl", [mended, ITEMS[1], added])
    assert "not measured again: 1 of 3" in bench().err
    assert server.questions[2:] == ["Mended", "Added"]


def test_ctrl_c_keeps_the_rows_for_a_resume(bench, command, server):
    server.stall_on("B is longer")
    with started(*command) as process:
        let_run_until(process, lambda: len(server.bodies) == 2)
        assert "resume" in press_ctrl_c(process)
    server.reply = echo
    bench()
    assert (column("item_id"), server.questions.count("A")) == (["a", 2], 1)


def test_longest_first(bench):
    bench("--longest-first")
    assert column("item_id") == [2, "a"]


def test_without_items_the_prompts_are_synthetic(run, server):
    run("bench", "--server", server.url, "--prompt_tokens", 30, "--limit", 3)
    assert [len(question.split()) for question in server.questions] == [30] * 3


def test_synthetic_prompts_share_no_prefix_and_follow_the_seed():
    items = synthetic_items(90, 8, seed=0, concurrency=1)
    assert len({item.prompt.split()[0] for item in items}) == 90
    assert items == synthetic_items(90, 8, seed=0, concurrency=1)
    others = synthetic_items(500, 8, 1, 1) + synthetic_items(500, 8, 0, 2)
    assert len({item.prompt for item in items + others}) == 1090


def test_a_sweep_runs_each_step_and_draws_it(bench):
    assert "inside the envelope: 2" in bench("--concurrency", "2,1", "--plot").out
    assert column("concurrency") == [1, 1, 2, 2]
    assert Path("bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("ttfts", "highest"), [([1, 4000, 4001], "4"), ([5000] * 3, "none")])
def test_a_sweep_names_the_highest_concurrency_inside(capsys, ttfts, highest):
    rows = [Measurement(completion_tokens=1, ttft_ms=ms, latency_ms=ms) for ms in ttfts]
    report.print_table([report.Step(4**n, [row], 1.0) for n, row in enumerate(rows)], Limits())
    assert capsys.readouterr().out.endswith(f"inside the envelope: {highest}\n")


@pytest.mark.parametrize(
    ("items", "complaint"),
    [
        ([], "holds no items"),
        (ITEMS * 2, "'a' appears twice"),
        ([*ITEMS, {"item_id": 3}], "line 3: An item needs either"),
        ([{"prompt": "A"}], "item_id"),
    ],
)
def test_bad_items_are_named_before_any_request(bench, server, items, complaint):
    write_jsonl("items.jsonl", items)
    code, _, said = bench()
    assert (code, complaint in said, server.bodies) == (2, True, [])


def test_a_plot_that_cannot_be_drawn_is_refused_before_any_request(bench, server, monkeypatch):
    assert ".png" in bench("--plot", "plot.txt").err
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "[plot]" in bench("--plot").err
    assert server.bodies == []
