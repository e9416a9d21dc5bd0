"""Responses that need neither their client nor the coordinator that accepted them."""

import contextlib
import os
import re
import signal
from itertools import islice

import openai
import pytest
import requests

from tests.support.coordinator import PATIENCE, coordinator, wait_until
from tests.support.redis_server import RedisServer

STAMP = {"digest": "abc", "budget": 100}


@pytest.fixture(params=["SQLite", "Redis"])
def start(request, tmp_path):
    """Each call starts another coordinator on the same store."""
    with contextlib.ExitStack() as cleanup:
        store = {"COORDINATOR_DATA_DIR": tmp_path}
        if request.param == "Redis":
            store = {"REDIS_URL": cleanup.enter_context(RedisServer()).url}
        yield lambda **settings: cleanup.enter_context(coordinator(**store | settings))


@pytest.fixture
def mode():
    return "alone"


one_store = pytest.mark.parametrize("start", ["SQLite"], indirect=True)


def create(hub, **fields):
    return hub.openai.responses.create(model=hub.model, input="Count", background=True, **fields)


def read_to(stream, delta):
    events = []
    for event in stream:
        events.append(event)
        if getattr(event, "delta", None) == delta:
            return events
    raise AssertionError(f"No {delta!r} in {events}")


def ended(hub, response_id):
    def outcome():
        response = hub.openai.responses.retrieve(response_id)
        return response.status not in ("queued", "in_progress") and response

    return wait_until(outcome)


def replay(hub, response_id, **query):
    return list(hub.openai.responses.retrieve(response_id, stream=True, **query))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_another_coordinator_goes_on_from_what_a_client_has_seen(start, stop):
    first = start()
    worker = first.worker()
    with create(first, stream=True) as stream:
        worker.take().start(prompt=STAMP).token("one").token(" two", raw=" two <")
        seen = read_to(stream, " two")
    first.process.send_signal(stop)
    first.process.wait(10)

    second, response_id = start(), seen[0].response.id
    rest = second.later(replay, second, response_id, starting_after=seen[-1].sequence_number)
    work = second.worker("second").take()
    assert work.job["resume"] == {"raw": "one two <", "tokens": 2}
    assert work.job["dispatch"]["prompt"] == STAMP
    work.start(prompt=STAMP).token(" <3").finish()
    events = seen + rest.result()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [it.to_dict() for it in replay(second, response_id)] == [it.to_dict() for it in events]
    with second.openai.responses.stream(response_id=response_id) as again:
        [item] = again.get_final_response().output
    assert (item.id, item.content[0].text) == (seen[-1].item_id, "one two <3")


@one_store
def test_a_call_that_a_kill_cuts_in_two_goes_on_as_one_item(start):
    first, tools = start(), [{"type": "function", "name": "clock"}]
    worker = first.worker()
    with create(first, stream=True, tools=tools) as stream:
        piece = {"index": 0, "name": "clock", "arguments": '{"zone": '}
        worker.take().start().token("", raw='<call>clock{"zone": ', tool_calls=[piece])
        seen = read_to(stream, '{"zone": ')
    first.process.kill()

    second = start()
    work = second.worker("second").take()
    assert work.job["resume"]["calls"] == [{"name": "clock", "arguments": '{"zone": '}]
    piece = {"index": 0, "name": "", "arguments": '"UTC"}'}
    work.start().token("", raw='"UTC"}</call>', tool_calls=[piece]).finish()
    events = replay(second, seen[0].response.id)
    assert [it.to_dict() for it in events[: len(seen)]] == [it.to_dict() for it in seen]
    [added], [call] = [it.item for it in seen if hasattr(it, "item")], events[-1].response.output
    assert (call.id, call.call_id, call.arguments) == (added.id, added.call_id, '{"zone": "UTC"}')


def test_a_coordinator_that_wakes_up_without_its_lease_writes_nothing(start):
    first = start()
    worker = first.worker()
    with create(first, stream=True) as stream:
        stale = worker.take().start().token("one")
        response_id = read_to(stream, "one")[0].response.id
    first.process.send_signal(signal.SIGSTOP)
    stale.token(" wrong").finish()
    second = start()
    successor = second.worker("second")
    work = successor.take().start()
    first.process.send_signal(signal.SIGCONT)
    assert first.openai.responses.retrieve(response_id).status == "in_progress"
    work.token(" two").finish()
    assert ended(first, response_id).output_text == "one two"


def test_any_coordinator_cancels_it_and_what_was_written_stays(start):
    first, second = start(), start()
    worker = first.worker()
    with create(first, stream=True) as stream:
        worker.take().start().token("one")
        response_id = read_to(stream, "one")[0].response.id
        cancelled = second.openai.responses.cancel(response_id)
        assert (cancelled.status, cancelled.output_text) == ("cancelled", "one")
        assert list(stream)[-1].response.to_dict() == cancelled.to_dict()
    worker.receive("cancel")
    assert first.openai.responses.cancel(response_id).to_dict() == cancelled.to_dict()


@one_store
def test_it_waits_past_the_queues_timeout_and_leaves_the_queue_room(start):
    hub = start(COORDINATOR_QUEUE_TIMEOUT=0.2, COORDINATOR_QUEUE_SIZE=3)
    responses = [create(hub)]  # No worker has ever connected.
    hub.worker().leave()
    responses += [create(hub) for _ in range(3)]
    for _ in range(3):
        with pytest.raises(openai.InternalServerError, match="No worker took"):
            hub.ask_later().result()
    assert {hub.openai.responses.retrieve(it.id).status for it in responses} == {"queued"}
    worker = hub.worker()
    for _ in responses:
        worker.take().answer("Fine.")
    assert [ended(hub, it.id).output_text for it in responses] == ["Fine."] * 4
    assert hub.metric("coordinator_requests_total", outcome="ok") == 4


@one_store
def test_an_answer_that_cannot_be_continued_begins_again_only_if_nobody_could_see_it(start):
    first = start()
    worker, polled = first.worker(slots=2), create(first)
    worker.take().start(can_continue=False).token("lost")
    with create(first, stream=True) as stream:
        worker.take().start(can_continue=False).token("seen")
        streamed = read_to(stream, "seen")[0].response
    first.process.terminate()
    second = start()
    assert "resume" not in second.worker().take().answer("Again").job
    assert ended(second, polled.id).output_text == "Again"
    assert "cannot be continued" in ended(second, streamed.id).error.message


@one_store
def test_the_jobs_of_a_revoked_key_do_not_run(start):
    first = start()
    response = create(first)
    first.process.terminate()
    second = start(CLIENT_API_KEYS="another")
    wait_until(lambda: "model_not_allowed" in second.log)
    assert first.process.wait() == 0
    assert ended(start(), response.id).status == "failed"


@one_store
def test_a_successor_takes_the_job_while_its_reader_stays(start):
    hub = start()
    worker = hub.worker()
    with create(hub, stream=True) as stream:
        worker.take().start().token("one")
        read_to(stream, "one")
        hub.process.send_signal(signal.SIGUSR2)
        successor = int(wait_until(lambda: re.search(r"Process (\d+) has taken", hub.log))[1])
        try:
            hub.worker("second").take().start().token(" two").finish()
            assert list(stream)[-1].response.output_text == "one two"
            assert hub.process.wait(PATIENCE) == 0
        finally:
            os.kill(successor, signal.SIGKILL)


def test_a_refusal_ends_it(hub):
    worker, response = hub.worker(), create(hub)
    worker.take().fail("invalid_request", "No such role")
    failed = ended(hub, response.id)
    assert (failed.status, failed.error.message, failed.store) == ("failed", "No such role", True)


def test_deleting_it_stops_its_job_and_its_readers(hub):
    worker = hub.worker()
    with create(hub, stream=True) as stream:
        worker.take()
        [created] = islice(stream, 1)
        hub.openai.responses.delete(created.response.id)
        assert "response.completed" not in [event.type for event in stream]
    worker.receive("cancel")


@one_store
def test_a_stream_whose_response_expires_does_not_end_as_if_it_were_whole(start):
    hub = start(COORDINATOR_STORE_DAYS=1 / 86_400)
    body = {"model": hub.model, "input": "Hi", "background": True, "stream": True}
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        hub.http.post(f"{hub.url}/v1/responses", json=body, timeout=PATIENCE)


def test_what_makes_no_sense_is_refused_at_once(hub):
    hub.worker()
    response = create(hub)
    with pytest.raises(openai.BadRequestError, match="background and stream"):
        replay(hub, response.id)
    with pytest.raises(openai.BadRequestError, match="has not ended"):
        create(hub, previous_response_id=response.id)
    with pytest.raises(openai.BadRequestError, match="store: false"):
        create(hub, store=False)
    with pytest.raises(openai.NotFoundError, match="is unknown"):
        hub.openai.responses.create(model="mistyped", input="Hi", background=True)
    assert hub.get(f"/v1/responses/{response.id}?starting_after=x").status_code == 400
    hub.openai.responses.cancel(response.id)
