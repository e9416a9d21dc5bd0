import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.daemon import bench as new_bench
from tests.support.scripted_server import FOREVER, End, Http, always, event
from tests.support.vocabularies import llama_like, smol
from worker.daemon.probe import cache
from worker.daemon.probe.search import Result, Search, TrialError
from worker.daemon.probe.trials import filler_prompt

OUT_OF_MEMORY = event({"error": "CUDA out of memory", "error_type": "generation"})


def small_gpu(server, length, batch, failure=lambda: [OUT_OF_MEMORY]):
    def script(call):
        yield 0.2
        too_much = len(call.prompt_ids) + call.max_tokens > length or len(server.running) > batch
        yield 0.1
        yield from failure() if too_much else [" a" * call.max_tokens, End("length")]

    server.script = script


def probe(bench, **settings):
    daemon = bench.launch("probe", "--json", **settings)
    assert daemon.exit_code(90) == 0
    return json.loads(daemon.output)["replicas"][0]


@given(st.integers(16, 140_000), st.integers(1, 300), st.sampled_from([None, 1, 64]))
def test_the_search_is_exact_and_short(true_length, true_batch, reported):
    trials = []

    def trial(length, batch):
        trials.append(batch)
        if length > true_length or batch > true_batch:
            raise TrialError("out of memory", "")
        return batch

    search = Search(trial)
    search.find_length(131_072, "reported limit")
    search.find_batch(16, reported, cap=256)
    result = search.result
    assert 0 <= min(true_length, 131_072) - result.max_length < 32 and trials.count(1) <= 15
    assert result.batch_size == min(true_batch, reported or 256)
    assert (result.batch_ended_by == "out of memory") == (true_batch < (reported or 256))
    assert result.safe_length >= 0.75 * result.max_length
    assert result.safe_batch_size >= 0.75 * result.batch_size


@pytest.mark.parametrize("vocabulary", [smol, llama_like])
def test_prompts_have_an_exact_length_and_their_own_beginning(vocabulary):
    prompts = [filler_prompt(vocabulary(), tokens) for tokens in range(12, 300, 7)]
    assert [len(prompt.ids) for prompt in prompts] == list(range(12, 300, 7))
    assert len({tuple(prompt.ids[:10]) for prompt in prompts}) == len(prompts)


def test_auto_applies_a_margin_and_a_restart_uses_the_cache(bench, tmp_path):
    small_gpu(bench.server, length=700, batch=5)
    settings = {"MAX_PARALLEL_REQUESTS": "auto", "MODEL_CONFIG_NAME": "distilgpt2"}
    settings |= {"XDG_CACHE_HOME": tmp_path, "MAX_TOTAL_LENGTH": 1024}
    for is_cached in (False, True):
        bench.server.calls.clear()
        config = bench.connect(**settings).info["config"]
        assert bool(bench.server.calls) != is_cached
        assert (config["max_parallel_requests"], config["model_config"]["max_total_length"]) == (
            4,
            1024,
        )
        assert bench.link.ask("word " * 2000).text
        call = bench.server.calls[-1]
        assert 600 < len(call.prompt_ids) + call.max_tokens <= 630


def test_a_crash_is_waited_out_and_the_probe_goes_on_lower(bench):
    def crash():
        bench.server.stop()
        threading.Timer(0.4, bench.server.start).start()
        return [FOREVER]

    small_gpu(bench.server, length=200, batch=1, failure=crash)
    bench.server.pages["/info"] = Http(200, {"max_total_tokens": 256, "max_concurrent_requests": 1})
    found = probe(bench)
    assert 168 < found["max_length"] <= 200 and found["length_ended_by"] == "crash"


def test_a_server_that_queues_is_sized_by_its_streams_at_a_typical_length():
    three_slots = threading.Semaphore(3)

    def script(call):
        with three_slots:
            yield from [" a", 0.01] * call.max_tokens
            yield End("length")

    with new_bench("vllm") as bench:
        bench.server.script = script
        found = probe(bench, PROBE_TYPICAL_LENGTH=300)
    assert list(found.values())[1:] == [4096, "reported limit", 3, 300, "queueing"]


def test_the_oom_test_at_a_fixed_length_logs_both_figures_and_exits(bench):
    small_gpu(bench.server, length=700, batch=3, failure=lambda: [Http(429)])
    daemon = bench.launch(PERFORM_OOM_TEST="true", OOM_TEST_MAX_LENGTH=100)
    assert daemon.exit_code() == 0 and bench.links.empty()
    assert "Max length: 100 " in daemon.log and "Batch size: 3 " in daemon.log
    assert {len(call.prompt_ids) + call.max_tokens for call in bench.server.calls} == {100}


def test_it_says_when_time_ran_out(bench):
    small_gpu(bench.server, length=50, batch=1, failure=lambda: [FOREVER])
    assert probe(bench, PROBE_TIMEOUT=3)["length_ended_by"] == "time bound"
    assert "PROBE_TIMEOUT ended the probe" in bench.daemon.log


def test_if_the_smallest_probe_fails_it_exits_with_the_servers_error(bench):
    bench.server.script = always(OUT_OF_MEMORY)
    daemon = bench.launch(MAX_PARALLEL_REQUESTS="auto")
    assert daemon.exit_code() == 1 and "CUDA out of memory" in daemon.log.splitlines()[-1]


def test_version_1_of_the_cache_opens_and_a_broken_one_is_ignored(tmp_path):
    path = tmp_path / "probe.json"
    path.write_text(
        '{"format_version":1,"result":{"max_length":700,"length_ended_by":"crash",'
        '"batch_size":6,"batch_length":700,"batch_ended_by":"queueing"}}'
    )
    assert cache.load(path) == Result(700, "crash", 6, 700, "queueing")
    path.write_text('{"format_version":1,"res')
    assert cache.load(path) is None
