import json
import signal
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.coordinator import wait_until
from tests.support.daemon import bench as new_bench
from tests.support.scripted_server import DROP, FOREVER, End, Http, always, event
from tests.support.vocabularies import llama_like, smol
from worker.daemon.probe import saved_result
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
    search.find_length(131_072, "reported limit", typical=2048)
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


def test_a_crash_that_lags_behind_its_error_is_not_blamed_on_the_next_request(bench):
    is_doomed = threading.Event()

    def script(call):
        if is_doomed.is_set():
            is_doomed.clear()
            bench.server.pages["/health"] = Http(503)
            return [DROP]
        if len(call.prompt_ids) + call.max_tokens > 200:
            is_doomed.set()
            return [OUT_OF_MEMORY]
        return [" a", End("length")]

    bench.server.script = script
    bench.server.pages["/info"] = Http(200, {"max_total_tokens": 256, "max_concurrent_requests": 1})
    daemon = bench.launch("probe", "--json")
    wait_until(lambda: "waiting for it to return" in daemon.log)
    bench.server.script = lambda call: [
        OUT_OF_MEMORY if len(call.prompt_ids) + call.max_tokens > 200 else End("length")
    ]
    bench.server.pages["/health"] = Http(200)
    assert daemon.exit_code() == 0 and 168 < json.loads(daemon.output)["max_length"] <= 200


@pytest.mark.parametrize("dialect", ["vllm", "tgi"])  # One is known to queue, one is found to.
def test_a_server_that_queues_is_sized_by_its_streams_at_a_typical_length(dialect):
    three_slots = threading.Semaphore(3)

    def script(call):
        with three_slots:
            yield from [" a", 0.02] * call.max_tokens
            yield End("length")

    with new_bench(dialect) as bench:
        bench.server.script = script
        found = probe(bench, PROBE_TYPICAL_LENGTH=300, MAX_TOTAL_LENGTH=1000)
    assert list(found.values())[1:] == [1000, "setting", 3, 300, "queueing"]


def test_the_oom_test_at_a_fixed_length_logs_both_figures_and_exits(bench):
    small_gpu(bench.server, length=700, batch=3, failure=lambda: [Http(429)])
    daemon = bench.launch(PERFORM_OOM_TEST="true", OOM_TEST_MAX_LENGTH=100)
    assert daemon.exit_code() == 0 and bench.links.empty()
    assert "Max length: 100 " in daemon.log and "Batch size: 3 " in daemon.log
    assert {len(call.prompt_ids) + call.max_tokens for call in bench.server.calls} == {100}


def test_when_time_runs_out_it_says_so_and_keeps_the_typical_length(bench, tmp_path):
    bench.server.script = lambda call: [FOREVER if len(call.prompt_ids) > 100 else End("length")]
    settings = {"PROBE_TIMEOUT": 3, "PROBE_TYPICAL_LENGTH": 100, "XDG_CACHE_HOME": tmp_path}
    found = probe(bench, **settings)
    assert (found["max_length"], found["length_ended_by"]) == (100, "time bound")
    assert found["batch_length"] == 100 and "PROBE_TIMEOUT ended the probe" in bench.daemon.log
    assert len(list(tmp_path.rglob("probe-*.json"))) == 1


def test_auto_does_not_serve_with_only_the_smallest_length(bench, tmp_path):
    bench.server.script = lambda call: [FOREVER if len(call.prompt_ids) > 16 else End("length")]
    daemon = bench.launch(MAX_PARALLEL_REQUESTS="auto", PROBE_TIMEOUT=1, XDG_CACHE_HOME=tmp_path)
    assert daemon.exit_code() == 1 and "PROBE_TIMEOUT" in daemon.log.splitlines()[-1]
    assert not list(tmp_path.rglob("probe-*.json"))


def test_an_interrupted_probe_aborts_its_requests_and_logs_only_json(bench):
    bench.server.script = always(FOREVER)
    daemon = bench.launch("probe", LOG_FORMAT="JSON")
    wait_until(lambda: bench.server.running)
    daemon.process.send_signal(signal.SIGINT)
    assert daemon.exit_code() == 130
    assert [json.loads(line) for line in daemon.log.splitlines()][-1]["message"] == "Interrupted"
    wait_until(lambda: not bench.server.running)


def test_an_implausible_number_of_reported_slots_is_not_sent_at_once():
    search = Search(lambda length, batch: batch)
    search.find_batch(16, reported=100_000, cap=256)
    assert (search.result.batch_size, search.result.batch_ended_by) == (256, "search bound")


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
    assert saved_result.load(path) == Result(700, "crash", 6, 700, "queueing")
    path.write_text(path.read_text(), encoding="utf-16")
    assert saved_result.load(path).max_length == 700
    path.write_text('{"format_version":1,"res')
    assert saved_result.load(path) is None


def test_a_cache_that_cannot_be_written_leaves_nothing_behind(tmp_path):
    path = tmp_path / "probe.json"
    path.mkdir()
    saved_result.store(path, Result(700, "crash"))
    assert saved_result.load(path) is None and list(tmp_path.iterdir()) == [path]


def test_replicas_are_sized_apart_and_one_that_is_down_counts_as_the_smallest(bench):
    servers = [bench.server, bench.add_server(), bench.add_server()]
    for server, total, slots in zip(servers, (300, 200, 400), (2, 3, 9), strict=True):
        limits = {"max_total_tokens": total, "max_concurrent_requests": slots}
        server.pages["/info"] = Http(200, limits)
        server.script = always(" a", " a", 0.2, End("length"))
    servers[2].pages["/health"] = Http(503)
    urls = ",".join(server.url for server in servers)
    config = bench.connect(MAX_PARALLEL_REQUESTS="auto", INFERENCE_SERVER_URL=urls).info["config"]
    assert config["max_parallel_requests"] == 2 + 3 + 2
    assert config["model_config"]["max_total_length"] == 200


def test_a_stop_during_the_start_up_probe_is_clean_and_caches_nothing(bench, tmp_path):
    bench.server.script = always(FOREVER)
    daemon = bench.launch(MAX_PARALLEL_REQUESTS="auto", XDG_CACHE_HOME=tmp_path)
    wait_until(lambda: bench.server.running)
    assert bench.status("/healthz").ok and "Probing" in bench.status("/readyz").text
    daemon.process.terminate()
    assert daemon.exit_code() == 0 and not list(tmp_path.rglob("probe-*"))
