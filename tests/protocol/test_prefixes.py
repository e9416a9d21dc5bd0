import pytest

from worker.protocol.job import GenerateJob, Message
from worker.protocol.prefixes import MAX_HOLDERS, MAX_PREFIXES, PrefixIndex, prefixes_of

SYSTEM = "Be brief. " * 2000


def chat(*texts, tools=()):
    return prefixes_of(GenerateJob([Message("user", text) for text in texts], tools=list(tools)))


@pytest.mark.parametrize(
    ("shorter", "longer"),
    [
        (chat(SYSTEM), chat(SYSTEM, "é" * 9000)),
        (chat(SYSTEM), chat(SYSTEM + "more" * 9000)),
        (chat("a", tools=[{"name": SYSTEM}]), chat("b" * 9000, tools=[{"name": SYSTEM}])),
        (prefixes_of(GenerateJob(prompt=SYSTEM)), prefixes_of(GenerateJob(prompt=SYSTEM * 2))),
        (
            prefixes_of(GenerateJob(prompt_ids=[7] * 2000)),
            prefixes_of(GenerateJob(prompt_ids=[7] * 4000)),
        ),
    ],
)
def test_a_longer_prompt_begins_with_the_prefixes_of_a_shorter(shorter, longer):
    assert 0 < len(shorter) < len(longer) and longer[: len(shorter)] == shorter


def test_nothing_after_a_difference_is_shared():
    assert not set(chat("a", SYSTEM)) & set(chat("b", SYSTEM))
    assert not set(chat(SYSTEM, tools=[{"a": 1}])) & set(chat(SYSTEM, tools=[{"b": 1}]))


def test_the_holder_of_the_longest_prefix_saves_most():
    index, whole = PrefixIndex(), chat(SYSTEM, "x" * 20_000)
    for holder, prefixes in [("all", whole), ("half", chat(SYSTEM)), ("gone", whole)]:
        index.add(prefixes, holder)
    index.add(chat("y" * 9000), "none")
    savings = index.savings(whole, among={"all", "half", "none"})
    assert savings == {"all": 1, "half": pytest.approx(0.5, abs=0.07)}


def test_a_prefix_that_many_hold_favours_none_of_them():
    index, holders = PrefixIndex(), range(MAX_HOLDERS + 5)
    for holder in holders:
        index.add(chat(SYSTEM), holder)
    assert index.savings(chat(SYSTEM), holders) == {}


def test_the_index_forgets_what_was_used_longest_ago():
    index = PrefixIndex()
    index.add(chat(SYSTEM), "old")
    index.add(list(range(MAX_PREFIXES)), "new")
    assert index.savings(chat(SYSTEM), {"old"}) == {}
