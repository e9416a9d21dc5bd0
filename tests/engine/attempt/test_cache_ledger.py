import random

import pytest

from worker.engine.attempt import cache_ledger
from worker.engine.attempt.cache_ledger import CacheLedger, Trace
from worker.protocol.job import GenerateJob, Message
from worker.protocol.to_coordinator import Usage


def reported(ledger, salt, trace, tokens):
    """What the client is told where the server had all of the prompt cached."""
    return ledger.watch(salt, trace)(Usage(tokens, 1, cached_tokens=tokens)).cached_tokens


def test_a_hit_counts_exactly_as_far_as_the_same_salt_has_sent_it():
    ledger, rng, sent = CacheLedger(), random.Random(1), {"ann": [[]], "bob": [[]]}
    for _ in range(300):
        salt, ids = rng.choice(list(sent)), rng.choices([1, 257, 65537], k=rng.randint(1, 9))
        expected = max(n for old in sent[salt] for n in range(len(ids) + 1) if old[:n] == ids[:n])
        assert reported(ledger, salt, Trace.of_ids(ids), len(ids)) == expected
        sent[salt].append(ids)


def test_a_prompt_that_was_still_on_its_way_explains_no_hit():
    ledger, guess = CacheLedger(), Trace.of_ids([1, 2, 3])
    first, second = ledger.watch("bob", guess), ledger.watch("bob", guess)
    assert [finish(Usage(3, 1, 3)).cached_tokens for finish in (second, first)] == [0, 0]


def test_a_conversation_counts_the_earlier_request_that_it_goes_on_from():
    def trace(*texts, **fields):
        return Trace.of_conversation(
            GenerateJob([Message("user", text) for text in texts], **fields)
        )

    ledger = CacheLedger()
    assert reported(ledger, "ann", trace("a"), 10) == 0
    assert reported(ledger, "ann", trace("a", "b"), 20) == 10
    assert reported(ledger, "ann", trace("a", "b", tools=[{}]), 30) == 0
    assert reported(ledger, "bob", trace("a", "b"), 20) == 0


@pytest.mark.parametrize("room_for_two", [("MAX_PROMPTS", 2), ("MAX_BYTES", 80)])
def test_the_oldest_prompts_are_forgotten(monkeypatch, room_for_two):
    monkeypatch.setattr(cache_ledger, *room_for_two)
    ledger = CacheLedger()
    assert [reported(ledger, "ann", Trace.of_ids([n, n]), 2) for n in (1, 2, 3, 2, 1)] == [
        0,
        0,
        0,
        2,
        0,
    ]
