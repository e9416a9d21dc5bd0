"""What the worker tells our coordinator: what it can do, and why a job or a server failed."""

import pytest

from tests.support.coordinator import wait_until
from tests.support.daemon import bench as new_bench
from tests.support.daemon import job
from tests.support.scripted_server import DROP, FOREVER, GREETING, End, Http, always

INFO = {"model_id": "org/first", "max_input_tokens": 200, "max_total_tokens": 300}


def test_features_are_sent_at_first_and_when_they_change(bench):
    bench.server.pages["/info"] = Http(200, INFO)
    link = bench.connect()
    features = link.info["features"]
    assert (features["max_input_length"], features["max_total_length"]) == (200, 300)
    assert "min_p" in features["lacks"]

    bench.server.pages["/info"] = Http(200, INFO | {"max_total_tokens": 250})
    wait_until(lambda: link.wait_for_slots(4)["features"]["max_total_length"] == 250)


def test_a_job_that_this_worker_cannot_do_is_declined_by_name(bench):
    link = bench.connect()
    for fields, name in [({"sampling": {"min_p": 0.1}}, "min_p"), ({"novelty": 1}, "novelty")]:
        reply = link.send(job(**fields))
        assert name in reply.error and reply.code == "declined"
    assert link.send(job(sampling={"top_p": 7})).code == "invalid_request"
    assert not bench.server.calls


def test_a_failure_is_reported_after_one_attempt_with_a_cause_that_quotes_nobody(bench):
    link = bench.connect()
    bench.server.script = always(Http(429, {"error": "private words"}, {"Retry-After": 3}))
    reply = link.ask()
    assert "private words" in reply.error and len(bench.server.calls) == 1
    cause = "the generation server failed: HTTP 429"
    assert (reply.code, reply.last["cause"], reply.last["retry_after"]) == (
        "server_error",
        cause,
        3,
    )
    wait_until(lambda: cause in bench.daemon.log)
    assert "private" not in bench.daemon.log


@pytest.mark.parametrize("lane", ["template", "server"])
def test_progress_in_a_prompt_is_passed_on_and_counts_as_life(lane):
    with new_bench("llamacpp") as bench:
        server, report = bench.server, bench.server.dialect.progress(is_chat=lane == "server")
        server.script = server.chat_script = always(GREETING, End("length"))
        link = bench.connect(MODEL_PROMPT_FORMAT=lane, FIRST_TOKEN_TIMEOUT=1.5)
        server.script = server.chat_script = always(*[report, 0.25] * 8, GREETING, End("length"))
        reply = link.ask()
        assert reply.text == GREETING and reply.of_type("progress")[0]["is_reading"]
        assert reply.last["usage"]["completion_tokens"] == len(list(server.pieces(GREETING)))
        assert (server.calls + server.chats)[-1].body["return_progress"]

        server.script = server.chat_script = always(report, FOREVER)
        assert link.ask().code == "silent"


def test_the_log_line_has_the_coordinators_id(bench):
    assert bench.connect().send(job(dispatch={"trace_id": "abc-7"})).text
    wait_until(lambda: "trace_id=abc-7" in bench.daemon.log)


def test_a_death_is_reported_and_the_pause_explained(bench):
    link = bench.connect()

    def crash(call):
        bench.server.pages["/health"] = Http(500)
        return ["Hello there", 0.1, DROP]

    bench.server.script = crash
    reply = link.send(job(stop=["Hello there!"]))
    assert (reply.last["tokens"], reply.streamed) == (2, "")
    assert reply.code == "server_died" and "connection broke" in reply.last["cause"]
    assert "/health answered HTTP 500" in link.wait_for_slots(0)["reason"]
    assert len(bench.server.calls) == 1


def test_a_model_that_is_swapped_between_two_checks_gets_no_request(bench):
    bench.server.pages["/info"] = Http(200, INFO)
    link = bench.connect()
    for _ in range(3):  # Or a check might have come just in time.
        assert link.send(job()).text == GREETING
        bench.server.reset()
        bench.server.stop()
        bench.server.pages["/info"] = Http(200, INFO | {"model_id": "org/second"})
        bench.server.start()
        assert link.send(job()).code == "returned" and not bench.server.calls
        bench.server.pages["/info"] = Http(200, INFO)
        link.wait_for_slots(4)


@pytest.mark.parametrize("fault", [Http(404), Http(500), DROP], ids=["404", "500", "cut"])
def test_it_takes_no_work_before_the_server_generates(bench, fault):
    bench.server.trial_script = always(fault)
    bench.launch()
    wait_until(lambda: (ready := bench.status("/readyz")) is not None and "trial" in ready.text)
    assert bench.links.empty() and "failed a one-token trial" in bench.daemon.log
    bench.server.reset()
    assert bench.next_link().ask().text == GREETING


def test_a_swapped_model_is_kept_out_though_no_health_check_failed(bench):
    bench.server.pages["/info"] = Http(200, INFO)
    link = bench.connect()
    bench.server.pages["/info"] = Http(200, INFO | {"model_id": "org/second"})
    reason = link.wait_for_slots(0)["reason"]
    assert "org/first" in reason and "org/second" in reason
    assert reason in bench.status("/readyz").text
    bench.server.pages["/info"] = Http(200, INFO)
    link.wait_for_slots(4)
