"""Jobs of several models on one server, with a clock that the tests move."""

import random

import pytest

from worker.engine.servers.turns import (
    LINGER_SECONDS,
    PATIENCE_SECONDS,
    SHORTEST_TURN_SECONDS,
    Ticket,
    Turns,
)


def turns_with(*loaded, room=None):
    turns = Turns()
    turns.observe(frozenset(loaded), room)
    return turns


def arrive(turns, model, now=0, **fields):
    turns.waiting.append(ticket := Ticket(model, now, **fields))
    return ticket


def test_loaded_models_share_the_slots_in_order_of_arrival():
    turns = turns_with("owl", "fox")
    first, second, third = (arrive(turns, model) for model in ("owl", "fox", "owl"))
    counting = arrive(turns, "fox", needs_slot=False)
    assert turns.admit(2, 0) == [first, second, counting]
    turns.leave(second, 1)
    assert turns.admit(2, 1) == [third]


def test_a_model_with_room_loads_beside_a_running_answer():
    turns = turns_with("owl", room=2)
    assert [turns.warmth(model) for model in ("owl", "fox")] == ["loaded", "cold"]
    owl, fox, _ = (arrive(turns, model) for model in ("owl", "fox", "elk"))
    assert turns.admit(4, 0) == [owl, fox] and turns.warmth("elk") == "evicts"


def test_a_swap_waits_for_the_job_that_may_be_on_its_way():
    turns = turns_with("owl")
    owl, fox = arrive(turns, "owl"), arrive(turns, "fox")
    assert turns.admit(4, 0) == [owl]
    turns.leave(owl, 1)
    assert turns.admit(4, 1) == [] and turns.admit(4, 1 + LINGER_SECONDS) == [fox]
    arrive(turns, "owl", 2)  # The server may still list it.
    assert turns.admit(4, 2) == [] and not turns.is_ready("fox")


def test_a_flood_keeps_its_turn_only_until_another_model_is_overdue():
    turns = turns_with("owl")
    first, fox = arrive(turns, "owl"), arrive(turns, "fox")
    second = arrive(turns, "owl")
    assert turns.admit(4, PATIENCE_SECONDS - 1) == [first, second]
    arrive(turns, "owl", PATIENCE_SECONDS)
    turns.leave(first, PATIENCE_SECONDS)
    assert turns.admit(4, PATIENCE_SECONDS) == []
    turns.leave(second, PATIENCE_SECONDS)
    assert turns.admit(4, PATIENCE_SECONDS) == [fox]


def test_a_job_that_was_interrupted_does_not_wait_for_its_turn_all_over_again():
    turns = turns_with("owl")
    owl = arrive(turns, "owl")
    assert turns.admit(4, 0) == [owl]
    fox, _ = arrive(turns, "fox", 1, is_retry=True), arrive(turns, "owl", 1)
    assert turns.admit(4, 1) == []
    turns.leave(owl, 2)
    assert turns.admit(4, 2) == [fox]


def test_a_slow_load_still_buys_more_than_one_job():
    turns = turns_with("owl")
    fox = arrive(turns, "fox")
    turns.admit(1, 0)
    owl = arrive(turns, "owl")
    turns.observe(frozenset({"fox"}))
    turns.note_load("fox", frozenset({"owl"}), 100)
    turns.leave(fox, 101)
    another = arrive(turns, "fox", 101)
    assert turns.admit(1, 101) == [another]
    turns.leave(another, later := 100 + SHORTEST_TURN_SECONDS)
    arrive(turns, "fox", later)
    assert turns.admit(1, later) == [owl]


def test_room_is_learned_from_what_a_load_pushes_out():
    turns = turns_with("owl", "fox")
    turns.observe(frozenset())  # They timed out, which says nothing about room.
    turns.note_load("owl", frozenset(), 0)
    assert turns.warmth("elk") == "cold"
    turns.observe(frozenset({"elk"}))
    turns.note_load("elk", frozenset({"owl"}), 1)
    assert turns.warmth("owl") == "evicts"


def test_a_model_asks_for_the_free_slots_or_its_fair_share_and_never_for_none():
    turns = turns_with("owl", "fox")
    for _ in range(8):
        arrive(turns, "owl")
    assert [turns.share("fox", slots) for slots in (1, 8, 20)] == [1, 4, 12]
    arrive(turns, "elk")  # It needs no slot before its turn.
    assert turns.share("owl", 8) == 8


def test_counting_does_not_wait_for_an_answer_that_holds_up_a_swap_nor_hold_it_up():
    turns = turns_with("owl")
    answer, fox = arrive(turns, "owl"), arrive(turns, "fox")
    turns.admit(4, 0)
    count = arrive(turns, "owl", PATIENCE_SECONDS, needs_slot=False)
    assert turns.admit(4, PATIENCE_SECONDS) == [count]
    turns.leave(answer, PATIENCE_SECONDS)
    arrive(turns, "owl", PATIENCE_SECONDS, needs_slot=False)
    assert turns.admit(4, PATIENCE_SECONDS) == []
    turns.leave(count, PATIENCE_SECONDS)
    assert turns.admit(4, PATIENCE_SECONDS) == [fox]


@pytest.mark.parametrize(
    ("rates", "longest_answer"),
    [({"owl": 0.9, "fox": 0.05, "elk": 0.01}, 2), (dict.fromkeys("abcdefghijkl", 0.9), 0.2)],
    ids=["three models", "twelve busy ones"],
)
@pytest.mark.parametrize("seed", range(2))
def test_no_answer_runs_beside_another_model_and_no_job_waits_long(seed, rates, longest_answer):
    rng, turns, ends, waits = random.Random(seed), Turns(), {}, []
    for now in (tick / 10 for tick in range(1500)):
        for model, rate in rates.items():
            held = sum(ticket.model == model for ticket in (*turns.waiting, *turns.running))
            if rng.random() < rate and held < turns.share(model, 4):
                arrive(turns, model, now)
        for ticket in [each for each in ends if ends[each] <= now]:
            del ends[ticket]
            turns.leave(ticket, now)
        for ticket in turns.admit(4, now):
            if not turns.is_ready(ticket.model):
                before = turns.loaded
                turns.observe(frozenset({ticket.model}))
                turns.note_load(ticket.model, before, now)
            ends[ticket] = now + rng.uniform(0.1, longest_answer)
        waits += [now - ticket.arrived_at for ticket in turns.waiting]
        assert len({ticket.model for ticket in turns.running}) <= 1 and len(turns.running) <= 4
    assert PATIENCE_SECONDS / 2 < max(waits) < 30
