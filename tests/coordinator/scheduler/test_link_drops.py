"""A lost link is a death until its worker returns, and its jobs go on meanwhile."""

import pytest

from worker.protocol.job import GenerateJob, Image, Message
from worker.protocol.replay import GRACE_SECONDS
from worker.protocol.to_coordinator import Error, Token, ToolCall


def lose_three_links(fleet):
    """The job has moved twice, and the last of the three still has it."""
    workers, client = [fleet.worker() for _ in range(4)], fleet.ask()
    for worker in workers[:3]:
        work = worker.take().start()
        worker.drop()
    return workers, client, work


@pytest.mark.parametrize("can_continue", [True, False])
def test_an_answer_goes_on_through_any_number_of_drops(fleet, can_continue):
    worker, client = fleet.worker(), fleet.ask()
    work = worker.take().start(can_continue=can_continue)
    for _ in range(10):
        worker.drop()
        fleet.wait(GRACE_SECONDS - 1)
        worker.reconnect(holding=[work])
    work.token("One")
    worker.drop()
    worker.reconnect(holding=[work], replay=[Token(work.id, " two", -1, None)])
    assert (client.text, client.error, worker.jobs, worker.cancels) == ("One two", None, [], [])


def test_a_job_moves_only_if_another_worker_is_free(fleet):
    other = fleet.worker()
    fleet.ask()
    flaky, client = fleet.worker(), fleet.ask()
    work = flaky.take().start().token("One")
    flaky.drop()
    flaky.reconnect(holding=[work])
    other.take().answer()
    assert not (other.jobs or flaky.cancels)

    flaky.drop()
    moved = other.take().start()
    flaky.reconnect(holding=[work], replay=[Token(work.id, " stale", -1, None)])
    moved.token(" two").finish()
    assert (moved.job.resume.raw, client.outcome, flaky.cancels) == ("One", "One two", [work.id])


def test_a_streamed_answer_that_cannot_be_continued_waits_for_its_worker(fleet):
    flaky, other, client = fleet.worker(), fleet.worker(), fleet.ask()
    work = flaky.take().start(can_continue=False).token("One")
    flaky.drop()
    fleet.wait(GRACE_SECONDS - 1)
    flaky.reconnect(holding=[work])
    work.token(" two").finish()
    assert (client.outcome, other.jobs) == ("One two", [])


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize(
    ("piece", "is_fragile"),
    [
        ({"text": "One"}, False),
        ({"text": "", "reasoning": "Hm"}, True),
        ({"text": "", "tool_calls": (ToolCall(0, "save", "{"),)}, True),
    ],
    ids=["text", "reasoning", "call"],
)
def test_what_a_client_has_seen_stays_where_a_move_could_lose_it(
    fleet, piece, is_fragile, is_streamed
):
    flaky, other, _ = fleet.worker(), fleet.worker(), fleet.ask(is_streamed=is_streamed)
    flaky.take().start(fragile_parts=("reasoning", "call")).token(**piece)
    flaky.drop()
    fleet.wait(GRACE_SECONDS - 1)
    assert bool(other.jobs) != (is_fragile and is_streamed)
    fleet.wait(2)
    assert other.jobs


@pytest.mark.parametrize("returns", [True, False])
def test_a_tools_image_waits_for_the_worker_that_can_see_it(fleet, returns):
    seeing, blind = fleet.worker(), fleet.worker(lacks={"images": "cannot be seen"})
    seeing.drop()
    result = Message("tool", "", parts=[Image("data:image/png;base64,AAAA")])
    client = fleet.ask(job=GenerateJob([Message("user", "Look"), result]))
    fleet.wait(GRACE_SECONDS - 1)
    seeing.reconnect() if returns else fleet.wait(2)
    work = (seeing if returns else blind).take().answer()
    assert (bool(work.job.messages[-1].parts), client.outcome) == (returns, "Done")


def test_a_job_does_not_move_to_a_worker_that_is_too_small_for_its_prompt(fleet):
    large, client = fleet.worker(length=1000), fleet.ask()
    work, small = large.take().start(prompt_tokens=500), fleet.worker(length=100)
    large.drop()
    fleet.wait(GRACE_SECONDS - 1)
    large.reconnect(holding=[work])
    work.token("Done").finish()
    assert (client.outcome, small.jobs) == ("Done", [])


def test_a_job_does_not_move_to_a_size_that_has_declined_it(fleet):
    large, _ = fleet.worker(length=1000), fleet.ask()
    small, client = fleet.worker(length=100), fleet.ask()
    small.take().fail("context_length_exceeded")
    large.take().answer()
    work, twin = large.take(), fleet.worker(length=100)
    large.drop()
    large.reconnect(holding=[work])
    work.answer()
    assert (client.outcome, twin.jobs) == ("Done", [])


def test_a_job_that_was_lost_with_the_link_is_sent_again_unblamed(fleet):
    worker, client = fleet.worker(), fleet.ask()
    for _ in range(8):
        worker.take()
        worker.drop()
        worker.reconnect()
        fleet.wait(1)
    assert worker.take().answer().job.dispatch.deaths == 0
    assert client.outcome == "Done"


def test_a_client_that_leaves_during_a_drop_has_its_job_cancelled_afterwards(fleet):
    worker, client = fleet.worker(), fleet.ask()
    work = worker.take().start()
    worker.drop()
    fleet.do(client.task.cancel)
    fleet.ask()
    worker.reconnect(holding=[work])
    assert (worker.cancels, worker.jobs) == ([work.id], [])
    work.fail("cancelled")
    assert worker.jobs


def test_a_worker_that_returns_is_forgiven(fleet):
    flaky, other, _ = fleet.worker(), fleet.worker(), fleet.ask()
    flaky.drop()
    moved = other.take()
    assert moved.job.dispatch.deaths == 1
    flaky.reconnect()
    moved.fail("interrupted")
    assert flaky.jobs[-1].job.dispatch.deaths == 0


@pytest.mark.parametrize("where", ["home", "host"])
def test_a_worker_that_returns_in_a_new_session_is_forgiven(fleet, where):
    flaky, client = fleet.worker(), fleet.ask()
    flaky.drop()
    back = fleet.admit(flaky.info, at=getattr(fleet, where))
    assert back.take().answer().job.dispatch.deaths == 0
    assert client.outcome == "Done"


def test_a_death_during_the_drop_counts_once_it_is_known(fleet):
    flaky, other, _ = fleet.worker(), fleet.worker(), fleet.ask()
    work = flaky.take().start()
    flaky.drop()
    flaky.reconnect(replay=[Error(work.id, "it died", "server_died")])
    other.take().fail("interrupted")
    assert flaky.take().job.dispatch.deaths == 1


def test_three_lost_links_stop_a_job_only_if_no_worker_returns(fleet):
    workers, client, _ = lose_three_links(fleet)
    fleet.wait(GRACE_SECONDS - 1)
    assert client.outcome is None
    fleet.wait(2)
    assert (client.outcome, workers[3].jobs) == ("crashes_servers", [])
    assert "link was lost" in client.error.cause


def test_the_third_worker_may_return_and_finish(fleet):
    workers, client, work = lose_three_links(fleet)
    fleet.wait(GRACE_SECONDS - 1)
    workers[2].reconnect(holding=[work])
    work.token("Done").finish()
    assert client.outcome == "Done"


def test_one_return_of_three_lets_the_job_go_on(fleet):
    workers, client, _ = lose_three_links(fleet)
    fleet.wait(5)
    workers[0].reconnect()
    fleet.wait(GRACE_SECONDS)
    workers[3].take().answer()
    assert client.outcome == "Done"


def test_a_queue_timeout_that_is_set_also_limits_the_wait_for_a_link(new_fleet):
    fleet = new_fleet(coordinator_queue_timeout=5)
    worker, client = fleet.worker(), fleet.ask()
    worker.drop()
    fleet.wait(6)
    assert client.outcome == "unavailable" and "link" in client.error.cause


def test_counts_that_lost_two_links_together_are_all_sent_on(fleet):
    workers = [fleet.worker()]
    for _ in range(3):
        fleet.ask(job=GenerateJob([Message("user", "Hi")], render_only=True))
    for _ in range(2):
        workers[-1].drop()
        workers.append(fleet.worker())
    assert [work.job.dispatch.deaths for work in workers[-1].jobs] == [2, 2, 2]
