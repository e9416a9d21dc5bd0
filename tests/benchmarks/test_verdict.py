import dataclasses

import pytest

from benchmarks.chaos.verdict import is_a_beginning, judge
from benchmarks.load_client import TimedReply
from benchmarks.stories import ExpectedAnswer

EXPECTED = ExpectedAnswer("one two 🦙 three", "let me see", [["note", '{"a": 1}']], "stop", 20)


def received(**changes):
    return TimedReply(dataclasses.replace(EXPECTED, **changes))


def test_an_exact_answer_passes():
    assert judge(EXPECTED, received()) is None


def test_the_count_is_checked_only_where_one_is_expected():
    uncounted = dataclasses.replace(EXPECTED, completion_tokens=None)
    assert judge(uncounted, received(completion_tokens=21)) is None
    assert judge(uncounted, received(content="one")) == "lost"


def test_an_error_is_a_loss_even_after_the_whole_text():
    assert judge(EXPECTED, TimedReply(EXPECTED, error="the stream ended")) == "lost"


def test_only_an_undamaged_beginning_can_be_excused():
    assert is_a_beginning(EXPECTED, received(content="one t", tool_calls=[]))
    assert not is_a_beginning(EXPECTED, received(content="one one"))


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"content": ""}, "lost"),
        ({"content": "one two"}, "lost"),
        ({"content": "one 🦙 three"}, "lost"),
        ({"reasoning": "let see"}, "lost"),
        ({"tool_calls": []}, "lost"),
        ({"content": "one two two 🦙 three"}, "duplicated"),
        ({"content": "one twoone two 🦙 three"}, "duplicated"),
        ({"content": EXPECTED.content * 2}, "duplicated"),
        ({"reasoning": "let me me see"}, "duplicated"),
        ({"tool_calls": EXPECTED.tool_calls * 2}, "duplicated"),
        ({"content": "one two \ufffd three"}, "altered"),
        ({"content": "two one 🦙 three"}, "altered"),
        ({"content": "one two 🦙 three<<The"}, "altered"),
        ({"tool_calls": [["note", '{"a": 2}']]}, "altered"),
        ({"finish_reason": "length"}, "altered"),
        ({"completion_tokens": 21}, "altered"),
    ],
)
def test_each_kind_of_damage_is_noticed(changes, kind):
    assert judge(EXPECTED, received(**changes)) == kind
