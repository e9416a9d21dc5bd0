"""What would end an agent's session, through a real coordinator."""

import json

import pytest

from tests.support.coordinator import PATIENCE, coordinator
from tests.support.frontends import PIXEL, user
from worker.coordinator.tool_images import IMAGE_NOTE

IMAGE = {"type": "image_url", "image_url": PIXEL}
RESULT = {"role": "tool", "tool_call_id": "a", "content": [IMAGE]}


def test_a_model_without_vision_reads_a_note_but_refuses_the_users_image(hub):
    worker = hub.worker(lacks={"images": "cannot be seen"})
    pending = hub.ask_later(messages=[user("Look."), RESULT])
    work = worker.take()
    assert work.job["messages"][-1]["content"] == IMAGE_NOTE
    work.answer("Fine.")
    assert pending.result().choices[0].message.content == "Fine."
    refusal = hub.ask_later(messages=[user([IMAGE]), RESULT]).exception()
    assert (refusal.status_code, refusal.param) == (400, "image_url")


@pytest.mark.parametrize("code", ["declined", "refused", "invalid_request"])
def test_a_tools_image_that_a_worker_turns_down_becomes_a_note(hub, code):
    worker = hub.worker()
    pending = hub.ask_later(messages=[user("Look."), RESULT])
    first = worker.take()
    assert first.job["messages"][-1]["parts"]
    first.fail(code)
    second = worker.take()
    assert second.job["messages"][-1] == RESULT | {"content": IMAGE_NOTE}
    second.answer("Fine.")
    assert pending.result().choices[0].message.content == "Fine."


def events_of(hub):
    body = {"model": hub.model, "input": "Hi", "stream": True}
    with hub.http.post(
        f"{hub.url}/v1/responses", json=body, stream=True, timeout=PATIENCE
    ) as reply:
        assert reply.status_code == 200
        lines = reply.iter_lines(chunk_size=None)
        yield from (json.loads(line[5:]) for line in lines if line.startswith(b"data:"))


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_stream_of_responses_tells_of_an_overflow_in_its_last_event(hub, has_begun):
    worker = hub.worker()
    pending = hub.later(lambda: [*events_of(hub)])
    work = worker.take()
    (work.start() if has_begun else work).fail("context_length_exceeded")
    events = pending.result()
    kinds = ["response.created", "response.in_progress", "response.failed"]
    assert [(each["sequence_number"], each["type"]) for each in events] == [*enumerate(kinds)]
    error = events[-1]["response"]["error"]
    assert error["code"] == "context_length_exceeded"
    assert "maximum context length" in error["message"]


def test_a_stream_of_responses_keeps_alive_with_numbered_events():
    with coordinator(COORDINATOR_KEEPALIVE_INTERVAL=0.05) as hub:
        worker, stream = hub.worker(), events_of(hub)
        events = [next(stream) for _ in range(4)]
        worker.take().answer("Late")
        events += stream
    kinds = [each["type"].removeprefix("response.") for each in events]
    assert kinds[:4] == ["created", *["in_progress"] * 3]
    assert (kinds.count("created"), kinds[-1]) == (1, "completed")
    assert [each["sequence_number"] for each in events] == [*range(len(events))]
