"""A session outlives its websocket, at the real coordinator."""

import openai
import pytest

from tests.support.coordinator import coordinator, wait_until


def text(pending):
    return pending.result().choices[0].message.content


@pytest.mark.parametrize("is_half_open", [False, True])
def test_an_answer_goes_on_over_a_new_link(hub, is_half_open):
    old = hub.worker()
    pending = hub.ask_later(stream=True)
    work = old.take().start(can_continue=False).token("One")
    old.settle()
    if not is_half_open:
        old.vanish()
        wait_until(lambda: not hub.workers())
    new = hub.reconnect(old, holding=[work])
    assert (new.accepted["session"], new.accepted["received"]) == (old.accepted["session"], 2)
    assert not is_half_open or old.is_dismissed()
    work.token(" two").finish()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in pending.result()) == "One two"
    assert hub.workers() == ["fake"]


def test_a_lost_job_and_a_lost_cancel_are_sent_again(hub):
    old = hub.worker(slots=2)
    client, unwanted = hub.ask_without_reading(), old.take().start()
    client.close()
    old.receive("cancel")
    pending, _ = hub.ask_later(), old.take()
    old.vanish()
    new = hub.reconnect(old, holding=[unwanted])
    assert new.receive("cancel")["id"] == unwanted.id
    assert "deaths" not in new.take().answer("Found").job["dispatch"]
    assert text(pending) == "Found"


def test_no_job_comes_before_the_worker_has_caught_up_on_this_link(hub):
    old = hub.worker()
    old.vanish()
    wait_until(lambda: not hub.workers())
    pending, new = hub.ask_later(), hub.link()
    new.register(old.info | {"session": old.accepted["session"]})
    new.send(response_type="resumed", link_id=old.accepted["id"], request_ids=[])
    assert new.settle() == 0 and not hub.workers()
    new.send(response_type="resumed", link_id=new.accepted["id"], request_ids=[])
    new.take().answer("Now")
    assert text(pending) == "Now"


def test_a_worker_that_gave_up_its_jobs_gets_them_again_unblamed(hub):
    worker = hub.worker()
    pending = hub.ask_later()
    for _ in range(4):
        assert "deaths" not in worker.take().start().job["dispatch"]
        info, worker = worker.info, hub.link()
        worker.register(info)
        assert worker.accepted["received"] is None
    worker.take().answer("Done")
    assert text(pending) == "Done"


def test_a_closing_frame_ends_the_session(hub):
    worker = hub.worker()
    pending = hub.ask_later(stream=True)
    worker.take().start(can_continue=False).token("Half").worker.leave()
    with pytest.raises(openai.APIError, match="it closed its link"):
        list(pending.result())
    assert hub.reconnect(worker).accepted["received"] is None


def test_messages_are_acknowledged_so_that_the_worker_can_forget_them(hub):
    worker = hub.worker()
    pending = hub.ask_later()
    work = worker.take().start().token("x" * 100_000)
    worker.settle()
    assert worker.acknowledged == 2
    work.finish()
    assert len(text(pending)) == 100_000


def test_another_key_cannot_take_a_session():
    with coordinator(WORKER_API_KEYS="one-secret,other-secret") as hub:
        owner = hub.worker(key="one-secret")
        pending, work = hub.ask_later(), owner.take()
        other = hub.link("other-secret")
        other.register(owner.info | {"session": owner.accepted["session"]})
        assert other.accepted["received"] is None
        work.answer("Mine")
        assert text(pending) == "Mine"


def test_a_failures_cause_reaches_the_client_the_log_and_the_status(hub):
    workers, pending = [hub.worker(f"gpu-{number}") for number in range(2)], hub.ask_later()
    cause = f"the server of {hub.model} said HTTP 400"
    for worker in workers:
        worker.take().fail("refused", f"{cause}: private words", cause=cause)
    with pytest.raises(openai.BadRequestError, match=f"{cause}: private words"):
        pending.result()

    def failures():
        return [
            each for each in hub.get("/status").json()["failures"] if cause[1:] in each["cause"]
        ]

    [failure] = wait_until(failures)
    assert failure["worker_name"] == "gpu-1"
    wait_until(lambda: failure["cause"] in hub.log)
    assert f"on worker gpu-0 (request {failure['request_id']}): {cause}" in hub.log
    assert "private" not in hub.log + hub.employer.log + hub.get("/status").text
