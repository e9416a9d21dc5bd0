"""What the worker tells a coordinator that knows features, and keeps from one that does not."""

import pytest

from tests.support.coordinator import wait_until
from tests.support.daemon import job
from tests.support.scripted_server import DROP, GREETING, End, Http, always, in_turn

INFO = {"model_id": "org/first", "max_input_tokens": 200, "max_total_tokens": 300}


def test_features_are_sent_at_first_and_when_they_change(bench):
    bench.server.pages["/info"] = Http(200, INFO)
    link = bench.connect().accept_features()
    features = link.info["features"]
    assert (features["max_input_length"], features["max_total_length"]) == (200, 300)
    assert "min_p" in features["lacks"] and "min_p" in features["knows"]

    bench.server.pages["/info"] = Http(200, INFO | {"max_total_tokens": 250})
    (capacity,) = wait_until(lambda: link.others)
    assert (capacity["slots"], capacity["features"]["max_total_length"]) == (4, 250)


def test_a_job_that_this_worker_cannot_do_is_declined_by_name(bench):
    link = bench.connect().accept_features()
    for fields, name in [({"sampling": {"min_p": 0.1}}, "min_p"), ({"novelty": 1}, "novelty")]:
        reply = link.send(job(**fields))
        assert name in reply.error and reply.last["declined"]
    assert "declined" not in link.send(job(sampling={"top_p": 7})).last
    assert not bench.server.calls


def test_the_log_line_has_the_coordinators_id(bench):
    assert bench.connect().accept_features().send(job(dispatch={"trace_id": "abc-7"})).text
    wait_until(lambda: "trace_id=abc-7" in bench.daemon.log)


def test_a_death_is_reported_and_the_pause_explained(bench):
    link = bench.connect().accept_features()

    def crash(call):
        bench.server.pages["/health"] = Http(500)
        return [DROP]

    bench.server.script = crash
    reply = link.send(job(dispatch={"deaths": 1}))
    assert (reply.last["code"], reply.last["deaths"]) == ("unavailable", 2)
    assert "/health answered HTTP 500" in link.others[-1]["reason"]
    assert len(bench.server.calls) == 1


def test_a_retry_waits_until_the_coordinator_knows_of_it(bench):
    link = bench.connect().accept_features()
    link.lets_retries_proceed = False
    bench.server.script = in_turn([DROP], [GREETING, End()])
    reply = link.send(job())
    wait_until(lambda: any(frame.get("is_ready") for frame in reply.frames))
    link.ping()
    assert len(bench.server.calls) == 1
    link.send({"request_type": "proceed", "id": reply.id})
    assert reply.text == GREETING


def test_a_retry_that_gets_no_answer_ends_and_frees_its_server(bench):
    link = bench.connect().accept_features()
    link.lets_retries_proceed = False
    suspect = link.send(job(dispatch={"deaths": 1}))
    assert "did not answer a retry" in suspect.error and not bench.server.calls
    assert (suspect.last["code"], suspect.last["deaths"]) == ("unavailable", 1)
    assert link.send(job()).text == GREETING


def test_a_model_that_is_swapped_between_two_checks_gets_no_request(bench):
    bench.server.pages["/info"] = Http(200, INFO)
    link = bench.connect().accept_features()
    for _ in range(3):  # Or a check might have come just in time.
        assert link.send(job()).text == GREETING
        bench.server.reset()
        bench.server.stop()
        bench.server.pages["/info"] = Http(200, INFO | {"model_id": "org/second"})
        bench.server.start()
        assert link.send(job()).last["code"] == "returned" and not bench.server.calls
        bench.server.pages["/info"] = Http(200, INFO)
        wait_until(lambda: link.others[-1]["slots"] == 4)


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
    link = bench.connect().accept_extensions()
    bench.server.pages["/info"] = Http(200, INFO | {"model_id": "org/second"})
    assert wait_until(lambda: link.others) == [{"response_type": "capacity", "slots": 0}]
    assert "org/first" in (reason := bench.status("/readyz").text) and "org/second" in reason
    bench.server.pages["/info"] = Http(200, INFO)
    wait_until(lambda: link.others[-1]["slots"] == 4)
