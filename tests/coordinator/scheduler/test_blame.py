"""What each failure means for a job: where it goes next, and when it is stopped."""

from typing import get_args

import pytest

from worker.coordinator.scheduler.blame import RULES
from worker.coordinator.workers.connected_worker import SETTLING_SECONDS, SUSPECTS_AT_ONCE
from worker.protocol.job import ErrorCode, GenerateJob, Message
from worker.protocol.replay import GRACE_SECONDS

# How often a job that always fails so is tried by 8 like workers and by one, and how it ends.
TABLE = {
    "invalid_request": (1, 1, "invalid_request"),
    "declined": (1, 1, "invalid_request"),
    "context_length_exceeded": (1, 1, "context_length_exceeded"),
    "refused": (2, 1, "invalid_request"),
    "failed": (2, 2, "generation_failed"),
    "cannot_continue": (6, 1, "unavailable"),
    "cannot_load": (6, 1, "unavailable"),
    "other_prompt": (8, 1, "unavailable"),
    "silent": (3, 1, "unavailable"),
    "server_died": (3, 3, "crashes_servers"),
    "server_error": (6, 6, "unavailable"),
    "slow": (6, 6, "unavailable"),
    "interrupted": (6, 6, "unavailable"),
    "cancelled": (6, 6, "unavailable"),
    "link_lost": (3, 6, None),  # See test_link_drops.py.
    "returned": (None, None, None),
    "unplaced": (None, None, None),
}


def fail_every_try(fleet, workers, client, fail):
    """Returns how many there were."""
    tries = 0
    for _ in range(100):
        if client.outcome:
            return tries
        if holder := next((worker for worker in workers if worker.jobs), None):
            fail(holder.take())
            tries += 1
        else:
            fleet.wait(2)
    pytest.fail("the job never ended")


def test_every_failure_has_a_rule():
    assert set(get_args(ErrorCode)) == RULES.keys() == TABLE.keys()


@pytest.mark.parametrize("size", [8, 1])
@pytest.mark.parametrize("code", [code for code, row in TABLE.items() if row[2]])
def test_a_job_that_always_fails_is_stopped_and_says_why(fleet, code, size):
    workers, client = [fleet.worker("gpu") for _ in range(size)], fleet.ask()

    def fail(work):
        work.fail(code, "private words", cause="it said HTTP 500")

    tries = fail_every_try(fleet, workers, client, fail)
    by_many, by_one, outcome = TABLE[code]
    assert (tries, client.outcome) == (by_one if size == 1 else by_many, outcome)
    assert "private words" in str(client.error) and client.error.worker_name == "gpu"
    assert "said HTTP 500" in client.error.cause and "private" not in client.error.cause


@pytest.mark.parametrize("code", ["returned", "unplaced"])
def test_a_job_that_no_server_saw_uses_up_no_try(fleet, code):
    worker, client = fleet.worker(), fleet.ask()
    for _ in range(10):
        worker.take().fail(code)
        fleet.wait(1)
    assert not worker.take().answer().job.dispatch.is_retry
    assert client.outcome == "Done"


def test_a_job_that_is_always_returned_still_times_out(fleet):
    worker, client = fleet.worker(), fleet.ask()
    fail_every_try(fleet, [worker], client, lambda work: work.fail("returned", "no server"))
    assert client.outcome == "unavailable" and "no server" in str(client.error)


def test_failures_of_all_sorts_share_six_tries(fleet):
    workers, client = [fleet.worker() for _ in range(8)], fleet.ask()
    codes = ["server_died", "server_error", "interrupted", "silent", "server_died", "refused"]
    assert fail_every_try(fleet, workers, client, lambda work: work.fail(codes.pop(0))) == 6
    assert client.outcome == "unavailable" and "tried 6 times" in str(client.error)


@pytest.mark.parametrize(("code", "times"), [("server_error", 5), ("server_died", 2)])
def test_an_advance_clears_the_counts(fleet, code, times):
    worker, client = fleet.worker(), fleet.ask()
    for _ in range(3):
        for _ in range(times):
            worker.take().start().fail(code)
            fleet.wait(5)
        worker.take().start().token("x").fail(code)
    assert worker.take().answer("!").job.dispatch.deaths == 0
    assert client.outcome == "xxx!"


def test_the_same_worker_gets_the_job_again_only_after_a_pause_that_grows(fleet):
    worker, _ = fleet.worker(), fleet.ask()
    for pause in (0.25, 0.5, 1, 2):
        worker.take().fail()
        fleet.wait(pause * 0.75)
        assert not worker.jobs
        fleet.wait(pause * 0.25)
    worker.take().fail(retry_after=20)
    fleet.wait(19)
    assert not worker.jobs
    fleet.wait(1)
    assert worker.jobs


@pytest.mark.parametrize("dies", ["server", "worker"])
@pytest.mark.parametrize(
    "output",
    [
        lambda work: work,
        lambda work: work.progress(is_reading=True, is_waiting=True).progress(is_reading=True),
        lambda work: work.start(),
        lambda work: work.start().progress(),
        lambda work: work.start(can_continue=False).token("x"),
    ],
    ids=["unbegun", "its turn came", "none", "held back", "begun again each time"],
)
def test_three_deaths_stop_a_job_that_does_not_advance(fleet, dies, output):
    workers, client = [fleet.worker() for _ in range(5)], fleet.ask(is_streamed=False)
    deaths = []

    def kill(work):
        deaths.append(output(work).job.dispatch.deaths)
        work.fail("server_died") if dies == "server" else work.worker.die()

    fail_every_try(fleet, workers, client, kill)
    assert (deaths, client.outcome) == ([0, 1, 2], "crashes_servers")


def test_a_job_that_only_waits_for_its_turn_is_not_blamed_for_its_workers_deaths(fleet):
    worker, client = fleet.worker(), fleet.ask()
    for _ in range(4):
        work = worker.take().progress(is_reading=True, is_waiting=True)
        assert work.job.dispatch.deaths == 0
        worker.die()
        worker = fleet.worker()
    worker.take().answer()
    assert client.outcome == "Done"


def test_a_job_that_only_waits_leaves_each_lost_link_until_its_last_try(fleet):
    workers, client = [fleet.worker() for _ in range(7)], fleet.ask()
    for _ in range(6):
        work = next(worker for worker in workers if worker.jobs).take()
        work.progress(is_reading=True, is_waiting=True).worker.drop()
    assert not any(worker.jobs for worker in workers)
    work.worker.reconnect(holding=[work])
    work.answer()
    assert client.outcome == "Done"


def test_held_back_output_clears_the_deaths_of_servers_that_were_reading_the_prompt(fleet):
    workers, client = [fleet.worker() for _ in range(6)], fleet.ask()
    deaths = []

    def kill(work):
        deaths.append(work.start().job.dispatch.deaths)
        if len(deaths) > 2:
            work.progress()
        work.fail("server_died")

    fail_every_try(fleet, workers, client, kill)
    assert (deaths, client.outcome) == ([0, 1, 2, 1, 2], "crashes_servers")


@pytest.mark.parametrize(
    ("places", "outcome"),
    [
        ([40, 42, 39], "crashes_servers"),
        ([22, 9, 46], "Done"),
        ([64, 15, 4], "Done"),
        ([5, 40, 41, 40], "crashes_servers"),
        ([10, 90, 30, 60, 20, 50], "crashes_servers"),
    ],
)
def test_held_back_output_is_blamed_for_deaths_where_it_never_got_past(fleet, places, outcome):
    workers, client = [fleet.worker() for _ in range(8)], fleet.ask()
    left = list(places)

    def work_on(work):
        work.start().progress().fail("server_died", tokens=left.pop(0)) if left else work.answer()

    fail_every_try(fleet, workers, client, work_on)
    assert (client.outcome, left) == (outcome, [])


def test_three_deaths_stop_a_continuation_whose_prompt_kills_servers(fleet):
    workers, client = [fleet.worker() for _ in range(8)], fleet.ask()
    workers[0].take().start().progress().token("x").fail("server_died", tokens=1)
    tries = fail_every_try(fleet, workers, client, lambda work: work.start().fail("server_died"))
    assert (tries, client.error.code) == (3, "crashes_servers")


def test_deaths_of_servers_and_workers_add_up(fleet):
    first, second, last = (fleet.worker(name) for name in ("first", "second", "last"))
    client = fleet.ask()
    first.take().fail("server_died"), second.die(), last.take().fail("server_died")
    fleet.wait(GRACE_SECONDS)
    assert (client.outcome, client.error.worker_name) == ("crashes_servers", "last")


def test_nobody_waits_for_a_plain_worker_to_return(fleet):
    workers, client = [fleet.worker(plain=True) for _ in range(4)], fleet.ask()
    for worker in workers[:3]:
        worker.take().worker.die()
    assert (client.outcome, workers[3].jobs) == ("crashes_servers", [])


def test_a_refusal_gets_a_second_opinion_even_from_a_busy_worker(fleet):
    busy = fleet.worker()
    fleet.ask()
    refuser, client = fleet.worker(), fleet.ask()
    refuser.take().fail("refused")
    fleet.wait(20)
    busy.take().answer(), busy.take().answer("Fine")
    assert (client.outcome, refuser.jobs) == ("Fine", [])


@pytest.mark.parametrize("away", ["paused", "unlinked"])
def test_after_silence_a_job_waits_for_a_worker_that_is_away(fleet, away):
    silent, client, other = fleet.worker(), fleet.ask(), fleet.worker()
    other.resize(0) if away == "paused" else other.drop()
    silent.take().fail("silent")
    fleet.wait(5)
    other.resize(1) if away == "paused" else other.reconnect()
    other.take().answer()
    assert client.outcome == "Done"


def test_a_refusal_stands_if_no_second_opinion_comes_in_time(fleet):
    fleet.worker(), fleet.ask()
    refuser, client = fleet.worker(), fleet.ask()
    refuser.take().fail("refused", "bad grammar", param="response_format")
    fleet.wait(61)
    error = client.error
    assert (error.code, str(error), error.param) == (
        "invalid_request",
        "bad grammar",
        "response_format",
    )


@pytest.mark.parametrize(("slots", "group"), [(16, SUSPECTS_AT_ONCE), (24, 12)])
def test_suspects_are_cleared_in_groups(fleet, slots, group):
    doomed, clients = fleet.worker(slots=16), [fleet.ask() for _ in range(16)]
    doomed.die()
    worker = fleet.worker(slots=slots)
    assert len(worker.jobs) == group
    worker.jobs[0].start().progress()
    assert len(worker.jobs) == group
    worker.jobs[0].token("x")
    assert len(worker.jobs) == group + 1
    while worker.jobs:
        worker.take().answer()
    assert [client.outcome for client in clients] == ["xDone"] + ["Done"] * 15


@pytest.mark.parametrize("place", [0, 3])
def test_only_the_guilty_one_of_a_group_is_stopped(fleet, place):
    worker = fleet.worker(slots=4)
    clients = [fleet.ask("poison" if number == place else "fine") for number in range(4)]
    deaths = 0
    while worker.jobs:
        if any(work.question == "poison" for work in worker.jobs):
            worker.die()
            worker, deaths = fleet.worker(slots=4), deaths + 1
        else:
            worker.take().answer()
    fleet.wait(GRACE_SECONDS)
    assert (deaths, clients.pop(place).outcome) == (3, "crashes_servers")
    assert [client.outcome for client in clients] == ["Done"] * 3


def test_a_last_chance_waits_for_other_prompts_and_keeps_new_ones_away(fleet):
    worker = fleet.worker(slots=4)
    fleet.ask("suspect")
    worker.take().fail("server_died")
    fleet.wait(1)
    fleet.ask("reading")
    worker.take().fail("server_died")
    fleet.wait(1)
    fleet.ask("new")
    reading = worker.take().start()
    assert not worker.jobs
    reading.token("x")
    suspect = worker.take().start()
    assert (suspect.question, worker.jobs) == ("suspect", [])
    suspect.token("x")
    assert worker.take().question == "new"


def die_twice_together(fleet, dies, tokens):
    """Each job has a worker to itself for its last chance. `tokens`: how far each gets, by name."""
    worker = fleet.worker(slots=len(tokens))
    clients = {name: fleet.ask(name) for name in tokens}
    for _ in range(2):
        for work in [worker.take().start() for _ in tokens]:
            if reached := tokens[work.question]:
                work.progress()
            if dies == "server":
                work.fail("server_died", tokens=reached)
        worker.die()
        fleet.wait(1)
        worker = fleet.worker(slots=len(tokens))
    others = [fleet.worker() for _ in range(len(tokens) - 1)]
    fleet.wait(GRACE_SECONDS)
    return clients, {work.question: work for each in (worker, *others) for work in each.jobs}


@pytest.mark.parametrize("dies", ["server", "worker"])
@pytest.mark.parametrize("order", [("call", "poison"), ("poison", "call")], ids="-".join)
def test_deaths_that_another_job_is_stopped_for_do_not_stop_one_that_got_further(
    fleet, dies, order
):
    tokens = {"call": 30, "poison": 0}
    clients, last_chances = die_twice_together(fleet, dies, tokens)
    spare = fleet.worker()
    for name in order:
        assert not spare.jobs
        last_chances[name].start().fail("server_died", tokens=tokens[name])
    fleet.wait(1)
    assert spare.take().answer().job.dispatch.deaths == 1
    assert (clients["call"].outcome, clients["poison"].outcome) == ("Done", "crashes_servers")


@pytest.mark.parametrize("count", [1, 2])
def test_jobs_that_once_got_further_wait_neither_for_themselves_nor_for_each_other(fleet, count):
    worker, clients = fleet.worker(slots=count), [fleet.ask() for _ in range(count)]
    for work in [worker.take().start() for _ in clients]:
        work.fail("server_error", tokens=10)
    for _ in range(3 * count):
        fleet.wait(GRACE_SECONDS)
        worker.die()
        worker = fleet.worker(slots=count)
    fleet.wait(GRACE_SECONDS + 1)
    assert [client.outcome for client in clients] == ["crashes_servers"] * count


@pytest.mark.parametrize("other", ["advances", "is cancelled"])
def test_a_job_that_got_further_is_stopped_once_the_likelier_culprit_is_gone(fleet, other):
    clients, last_chances = die_twice_together(fleet, "server", {"killer": 30, "other": 0})
    spare = fleet.worker()
    last_chances["killer"].start().fail("server_died", tokens=30)
    fleet.wait(20)
    assert clients["killer"].outcome is None
    if other == "advances":
        last_chances["other"].start().token("x")
    else:
        fleet.do(clients["other"].task.cancel)
    fleet.wait(1)
    assert (clients["killer"].outcome, spare.jobs) == ("crashes_servers", [])


@pytest.mark.parametrize("place", [0, 30])
def test_two_jobs_that_kill_at_one_place_do_not_excuse_each_other(fleet, place):
    clients, last_chances = die_twice_together(fleet, "server", {"one": place, "two": place})
    for name, work in last_chances.items():
        work.start().fail("server_died", tokens=place)
        assert clients[name].outcome == "crashes_servers"
    assert len(last_chances) == 2


def test_a_job_that_is_stopped_does_not_answer_for_an_earlier_death_of_its_worker(fleet):
    worker, _ = fleet.worker(), fleet.ask("call")
    worker.take().start().fail("server_died", tokens=30, retry_after=20)
    fleet.wait(1)
    poison = fleet.ask()
    tries = fail_every_try(fleet, [worker], poison, lambda work: work.fail("server_died"))
    fleet.wait(20)
    work = worker.take()
    assert (tries, work.question, work.job.dispatch.deaths) == (3, "call", 1)


def test_a_job_that_is_stopped_does_not_answer_for_a_death_of_another_worker(fleet):
    first, _ = fleet.worker(), fleet.ask("call")
    second, poison = fleet.worker(), fleet.ask()
    first.take().start().fail("server_died", tokens=30, retry_after=20)
    first.resize(0), second.take().fail("server_died")
    second.take().fail("returned", retry_after=20)
    tries = fail_every_try(fleet, [second], poison, lambda work: work.fail("server_died"))
    fleet.wait(20)
    work = second.take()
    assert (tries, work.question, work.job.dispatch.deaths) == (2, "call", 1)


def test_a_worker_that_returns_after_the_last_try_brings_no_further_one(fleet):
    worker, client = fleet.worker(), fleet.ask()
    for code in ["server_error"] * 3 + ["server_died"] * 2:
        worker.take().fail(code)
        fleet.wait(5)
    worker.take()
    worker.drop()
    fleet.do(worker.connected.end, "link_lost", "it gave up its jobs")
    back = fleet.admit(worker.info)
    fleet.wait(1)
    assert (client.outcome, back.jobs) == ("unavailable", [])


def write_json(fleet, places):
    """Each try dies at the next place of the answer. Returns the outcome and the places left."""
    job = GenerateJob([Message("user", "Hi")], json_schema={})
    workers, client = [fleet.worker() for _ in range(8)], fleet.ask(job=job, is_streamed=False)
    left = list(places)

    def work_on(work):
        if not left:
            work.answer()
            return
        tokens = left.pop(0) - (work.job.resume.tokens if work.job.resume else 0)
        work.start()
        if tokens:
            work.progress() if work.job.resume else work.token("x", tokens=tokens)
        work.fail("server_died", tokens=tokens)

    fail_every_try(fleet, workers, client, work_on)
    return client.outcome, left


def test_a_place_is_counted_from_the_start_of_the_answer(fleet):
    assert write_json(fleet, [23] * 6) == ("crashes_servers", [23] * 2)


def test_an_answer_that_began_again_is_not_blamed_where_it_has_been(fleet):
    outcome, left = write_json(fleet, [25, 5, 10, 5])
    assert outcome.endswith("Done") and not left


@pytest.mark.parametrize("neighbour", ["held back", "continued"])
def test_a_last_chance_does_not_start_beside_what_may_be_about_to_kill(fleet, neighbour):
    worker, _ = fleet.worker(slots=4), fleet.ask("suspect")
    for pause in (0, 2):
        fleet.wait(1)
        worker.take().fail("server_died", retry_after=pause)
    fleet.ask("neighbour")
    if neighbour == "continued":
        worker.take().start().token("x").fail("server_died")
        worker.take().start().token("x")
    else:
        worker.take().start().progress()
    fleet.wait(SETTLING_SECONDS - 1)
    assert not worker.jobs
    fleet.wait(1)
    assert worker.take().question == "suspect"


def test_a_short_queue_timeout_does_not_let_off_a_job_that_kills_workers(new_fleet):
    fleet = new_fleet(coordinator_queue_timeout=5)
    workers, client = [fleet.worker() for _ in range(5)], fleet.ask()
    tries = fail_every_try(fleet, workers, client, lambda work: work.start().worker.drop())
    assert (tries, client.outcome) == (3, "crashes_servers")


@pytest.mark.parametrize(
    ("size", "refusals", "outcome"),
    [(1, 1, "context_length_exceeded"), (2, 1, "Done"), (8, 2, "context_length_exceeded")],
)
def test_a_server_that_finds_a_prompt_too_long_gets_one_second_opinion(
    fleet, size, refusals, outcome
):
    workers, client = [fleet.worker() for _ in range(size)], fleet.ask()
    left = ["context_length_exceeded"] * refusals

    def work_on(work):
        work.start().fail(left.pop()) if left else work.answer()

    fail_every_try(fleet, workers, client, work_on)
    assert (client.outcome, left) == (outcome, [])


def test_a_prompt_stays_too_long_if_the_worker_for_the_second_opinion_leaves(fleet):
    first, client = fleet.worker(), fleet.ask()
    work, second = first.take().start(), fleet.worker()
    fleet.ask("keeps the second busy")
    work.fail("context_length_exceeded")
    second.resize(0), second.die()
    fleet.wait(GRACE_SECONDS + 1)
    assert client.outcome == "context_length_exceeded"
