import time
from concurrent.futures import FIRST_COMPLETED, wait

import openai
import pytest

from tests.support.coordinator import coordinator, wait_until
from worker.coordinator.scheduler.restrictions import PAUSE_SECONDS
from worker.protocol.job import MAX_TRIES


def text(pending):
    return pending.result().choices[0].message.content


def fill_queue(hub):
    """Of two requests for the queue's one place, return the one that waits."""
    both = [hub.ask_later("Waiting") for _ in range(2)]
    [refused], [waiting] = wait(both, return_when=FIRST_COMPLETED)
    assert isinstance(refused.exception(), openai.RateLimitError)
    assert refused.exception().response.headers["Retry-After"] == "1"
    return waiting


def test_work_goes_to_the_least_loaded_worker(hub):
    small, large = hub.worker(slots=2), hub.worker(slots=5)
    held = []
    for expected in (small, large, large, large, small):
        hub.ask_later()
        held.append(expected.take())
    for work in held:
        work.answer()


@pytest.mark.parametrize("chat_id", [None, "chat-1"])
def test_a_conversation_stays_with_its_worker_until_that_is_crowded(hub, chat_id):
    familiar, other = hub.worker(slots=10), hub.worker(slots=10)
    held = []
    for turn, expected in enumerate([familiar, familiar, familiar, other]):
        # To read it again costs more than two other jobs on a worker do, and less than three.
        opening = f"Topic {turn if chat_id else 0}" * 1800
        history = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "More"}]
        messages = [{"role": "user", "content": opening}, *history * turn]
        hub.ask_later(messages=messages, extra_body={"chat_id": chat_id})
        held.append(expected.take())
    for work in held:
        work.answer()


def test_a_common_opening_only_breaks_a_tie(hub):
    first, second = hub.worker(slots=10), hub.worker(slots=10)
    for _ in range(2):
        pending = hub.ask_later()
        first.take().answer()
        pending.result()
    held = []
    for expected in (first, second):
        hub.ask_later()
        held.append(expected.take())
    for work in held:
        work.answer()


def test_a_new_coordinator_lets_requests_wait_for_workers_to_reconnect(new_hub):
    hub = new_hub(COORDINATOR_STARTUP_GRACE=600, COORDINATOR_QUEUE_SIZE=1)
    waiting = fill_queue(hub)
    model, hub.model = hub.model, "another"
    hub.worker()
    hub.model = model
    hub.worker().take().answer("Back")
    assert text(waiting) == "Back"


def test_the_wait_for_workers_to_reconnect_ends():
    with coordinator(COORDINATOR_STARTUP_GRACE=2) as hub:
        with pytest.raises(openai.InternalServerError, match="No worker has connected") as refusal:
            hub.ask_later(stream=True).result()
        assert (refusal.value.status_code, hub.models()) == (503, [])
        hub.worker()
        with pytest.raises(openai.NotFoundError):
            hub.ask_later(model="another").result()


def test_a_model_whose_worker_has_left_waits_for_the_next(hub):
    hub.worker().vanish()
    wait_until(lambda: hub.model not in hub.models())
    waiting = fill_queue(hub)
    hub.worker().take().answer("Back")
    assert text(waiting) == "Back"


def test_a_paused_worker_gets_nothing_until_it_has_room_again(hub):
    worker = hub.worker()
    worker.send(response_type="capacity", slots=0)
    worker.settle()
    waiting = fill_queue(hub)
    assert worker.settle() == 0
    worker.send(response_type="capacity", slots=1)
    worker.take().answer("Back")
    assert text(waiting) == "Back"


def test_a_wait_has_a_deadline_and_leaves_nothing_in_the_queue(new_hub):
    hub = new_hub(COORDINATOR_QUEUE_TIMEOUT=0.1)
    hub.worker(slots=0)
    with pytest.raises(openai.InternalServerError) as failure:
        hub.ask_later().result()
    assert failure.value.status_code == 503
    assert hub.worker().settle() == 0


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_cancels_and_only_the_terminal_frame_frees_the_slot(hub, stream):
    worker = hub.worker()
    client = hub.ask_without_reading(stream=stream)
    work = worker.take().start()
    client.close()
    assert worker.receive("cancel")["id"] == work.id
    waiting = fill_queue(hub)
    work.token("late")
    assert worker.settle() == 0
    work.fail("cancelled")
    worker.take().answer("Next")
    assert text(waiting) == "Next"


def test_a_client_that_never_reads_is_cut_off_and_stalls_nobody(hub):
    worker = hub.worker(slots=2)
    client = hub.ask_without_reading(stream=True)
    flood = worker.take().start()
    for _ in range(100):
        for _ in range(1000):
            flood.send("token", text="x" * 50, token_id=1, log_prob=None)
        if worker.settle():
            break
    assert worker.receive("cancel")["id"] == flood.id
    other = hub.ask_later()
    worker.take().answer("Unhindered")
    assert text(other) == "Unhindered"
    assert b"client_too_slow" in client.getresponse().read()
    client.close()


def test_an_answer_carries_on_from_the_raw_output_of_every_lost_worker(hub):
    first = hub.worker()
    pending = hub.ask_later(stream=True)
    first.take().start().token("One", raw=" One").token("", raw=" <", tokens=2)
    first.vanish()
    work = hub.worker().take()
    assert work.job["resume"] == {"raw": " One <", "tokens": 3}
    work.start().token(" <two", raw="two").token(",").fail("server_error").worker.vanish()
    work = hub.worker().take()
    assert work.job["resume"] == {"raw": " One <two,", "tokens": 5}
    work.answer(" three").worker.vanish()
    deltas = [chunk.choices[0].delta for chunk in pending.result()]
    assert [delta.content for delta in deltas] == ["", "One", " <two", ",", " three", None]


def test_the_next_worker_is_told_if_only_the_terminal_frame_was_lost(hub):
    first = hub.worker()
    pending = hub.ask_later()
    first.take().start().token("All", finish_reason="length").worker.vanish()
    assert hub.worker().take().answer().job["resume"]["finish_reason"] == "length"
    assert text(pending) == "All"


def test_interrupted_work_goes_to_the_front_of_even_a_full_queue(hub):
    first = hub.worker()
    interrupted = hub.ask_later("First")
    first.take().start()
    waiting = fill_queue(hub)
    first.socket.send("garbage")
    assert first.is_dismissed()
    second = hub.worker()
    assert "resume" not in second.take().answer("1").job
    second.take().answer("2")
    assert (text(interrupted), text(waiting)) == ("1", "2")


def test_a_hand_over_prefers_another_worker_even_a_busier_one(hub):
    busy = hub.worker(slots=2)
    hub.ask_later()
    other_work = busy.take()
    idle, doomed = hub.worker(), hub.worker()
    pending = hub.ask_later()
    idle.take().fail("server_error")
    doomed.take()
    time.sleep(PAUSE_SECONDS)  # Now nothing but the preference speaks against `idle`.
    doomed.vanish()
    busy.take().answer("Done")
    assert text(pending) == "Done"
    other_work.answer()


def test_one_request_cannot_take_down_a_fleet(hub):
    hub.worker(slots=0)
    pending = hub.ask_later()
    for _ in range(3):
        hub.worker(plain=True).take().worker.vanish()
    with pytest.raises(openai.InternalServerError, match="3 servers or workers died") as failure:
        pending.result()
    assert failure.value.response.headers["x-should-retry"] == "false"


def test_returned_work_is_no_hand_over_and_may_go_back_to_its_worker(hub):
    hub.worker(slots=0)
    pending = hub.ask_later()
    for _ in range(MAX_TRIES):
        hub.worker().take().fail("returned").worker.vanish()
    last = hub.worker()
    last.take().fail("returned")
    last.take().answer("At last")
    assert text(pending) == "At last"


def test_output_from_a_plain_worker_is_not_continued(hub):
    worker = hub.worker(plain=True)
    pending = hub.ask_later(stream=True)
    worker.take().token("Half").worker.vanish()
    with pytest.raises(openai.APIError, match="cannot be continued"):
        list(pending.result())


def test_only_a_worker_with_resume_continues_an_answer(hub):
    first = hub.worker()
    pending = hub.ask_later()
    work = first.take().start().token("Hel")
    unable = [hub.worker(lacks={"resume": "is missing"}), hub.worker(plain=True)]
    work.fail("server_error").worker.settle()
    assert [worker.settle() for worker in unable] == [0, 0]
    first.take().answer("lo")
    assert text(pending) == "Hello"
