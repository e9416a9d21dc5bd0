"""Where jobs go in a fleet of unequal machines, in simulation."""

import asyncio
import random
import statistics

import pytest

from tests.support.simulated_fleet import simulate
from worker.coordinator.scheduler import router
from worker.coordinator.scheduler.costs import Costs


async def keep_asking(fleet, clients, times):
    """The mean answer's seconds."""
    rng, seconds = random.Random(4), []

    async def client():
        for _ in range(times):
            seconds.append(await fleet.ask(rng.randint(30, 90)))

    await asyncio.gather(*(client() for _ in range(clients)))
    return statistics.mean(seconds)


def test_slow_machines_do_not_slow_the_fleet():
    def mean_seconds(steps):
        async def story(fleet):
            for step in steps:
                fleet.machine(step, slots=8, halved_at=16)
            return await keep_asking(fleet, clients=12, times=15)

        return simulate(story)

    assert mean_seconds([0.05, 0.005, 0.05, 0.05]) < 1.05 * mean_seconds([0.005])


@pytest.mark.parametrize("seed", range(20))
def test_a_burst_ends_about_as_soon_as_with_the_best_schedule(seed, monkeypatch):
    monkeypatch.setattr(router, "STALE_SECONDS", 1e9)  # Trials have a bound of their own.
    rng, tokens = random.Random(seed), 20
    machines = [(0.01 * rng.choice([1, 2, 3, 5, 10, 30]), rng.randint(1, 4)) for _ in range(4)]
    jobs = rng.choice([3, 10, 40])

    async def story(fleet):
        for step, slots in machines:
            fleet.machine(step, slots=slots)
        for _ in range(2):  # So that each is measured.
            await asyncio.gather(*(fleet.ask(tokens) for _ in range(20)))
        return await asyncio.gather(*(fleet.ask(tokens) for _ in range(jobs)))

    # Like jobs can end no sooner than at the earliest ends that all the slots have to offer.
    durations = [step * tokens for step, slots in machines for _ in range(slots)]
    best = sorted(turn * each for each in durations for turn in range(1, jobs + 1))[:jobs]
    assert sum(best) * 0.999 <= sum(simulate(story)) <= sum(best) * 1.25


def test_a_job_waits_for_a_fast_slot_but_no_longer_than_it_would_gain():
    async def story(fleet):
        fleet.machine(0.01), fleet.machine(0.1)
        await asyncio.gather(fleet.ask(20), fleet.ask(20))
        soon = await asyncio.gather(fleet.ask(20), fleet.ask(20))
        return soon[1], (await asyncio.gather(fleet.ask(2000), fleet.ask(20)))[1]

    behind_a_short_one, behind_a_long_one = simulate(story)
    assert behind_a_short_one == pytest.approx(0.4) and 2 < behind_a_long_one < 2 * 2 + 0.2


def test_a_long_prompt_goes_to_the_fast_reader_and_a_long_answer_to_the_fast_writer():
    async def story(fleet):
        reader, writer = fleet.machine(0.04, read=0.0002), fleet.machine(0.01, read=0.01)
        await asyncio.gather(fleet.ask(50, "a" * 8000), fleet.ask(50, "b" * 8000))
        await fleet.ask(50, "c" * 8000)
        after_the_prompt = reader.jobs, writer.jobs
        await fleet.ask(50)
        return after_the_prompt, (reader.jobs, writer.jobs)

    assert simulate(story) == ((2, 1), (2, 2))


def test_a_machine_that_recovers_is_found_and_one_that_does_not_costs_little():
    async def story(fleet):
        fleet.machine(0.02)
        other = fleet.machine(0.1)
        while_slow = statistics.mean([await fleet.ask(20) for _ in range(300)])
        other.step = 0.005
        return while_slow, [await fleet.ask(20) for _ in range(200)][-1]

    while_slow, in_the_end = simulate(story)
    assert while_slow < 0.4 * 1.08 and in_the_end == pytest.approx(0.1)


def test_a_new_machine_gets_its_chance_even_in_one_long_conversation():
    async def story(fleet):
        fleet.machine(0.1)
        await fleet.ask(20, "a", "b", "c", chat="one")
        fleet.machine(0.01)
        return [await fleet.ask(20, "a", "b", "c", chat="one") for _ in range(25)][-1]

    assert simulate(story) == pytest.approx(0.2)


def test_chats_stay_with_their_system_prompts_and_spread_over_the_fleet():
    rng = random.Random(2)
    systems = [rng.randbytes(15_000).hex() for _ in range(12)]
    chats = [rng.choice(systems) for _ in range(48)]

    async def story(fleet):
        machines = [fleet.machine(0.02 + n / 2000, slots=24) for n in range(4)]

        async def client():
            while chats:
                turns, chat = [chats.pop()], str(len(chats))
                for _ in range(3):
                    turns.append(rng.randbytes(400).hex())
                    await fleet.ask(rng.randint(5, 30), *turns, chat=chat)
                    await asyncio.sleep(rng.random() / 2)

        await asyncio.gather(*(client() for _ in range(24)))
        return [each.blocks for each in machines], sum(each.misses for each in machines)

    blocks, misses = simulate(story)
    each_read_once = (12 * 30_000 + 48 * 3 * 880) / 80
    assert misses <= each_read_once and max(blocks) <= 1.4 * statistics.mean(blocks)


def test_the_rates_are_those_of_a_job_that_runs_alone():
    async def story(fleet):
        machine = fleet.machine(0.01, slots=8, halved_at=4, read=0.001)
        await fleet.ask(1, "a" * 40_000)
        reading = machine.worker.status().prompt_rate
        await asyncio.gather(*(fleet.ask(60 * n) for n in range(1, 9)))
        return reading, machine.worker.status().answer_rate, machine.worker.speed.slowdown

    assert simulate(story) == pytest.approx((1000, 80, 0.2), rel=0.25)


def test_a_placement_compares_no_more_workers_in_a_large_fleet(monkeypatch):
    def comparisons(count):
        async def story(fleet):
            machines = [fleet.machine(0.1 if n else 0.01) for n in range(count)]
            await asyncio.gather(*(fleet.ask(10) for _ in machines))
            compared.clear()
            assert await fleet.ask(10) == pytest.approx(0.1)  # It finds the one fast machine.
            return len(compared)

        return simulate(story)

    compared, of_free_slot = [], Costs.of_free_slot
    monkeypatch.setattr(Costs, "of_free_slot", lambda *a: compared.append(a) or of_free_slot(*a))
    assert comparisons(30) >= comparisons(300) > 0
