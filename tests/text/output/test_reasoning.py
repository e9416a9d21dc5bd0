import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.splits import made_of, split
from worker.text.families.family import THINK
from worker.text.output.reasoning import ReasoningSplitter


def run(pieces, opened=False):
    splitter = ReasoningSplitter([THINK], THINK if opened else None)
    parts = [*map(splitter.feed, pieces), splitter.flush()]
    return tuple("".join(column) for column in zip(*parts, strict=True))


@pytest.mark.parametrize(
    "output, opened, expected",
    [
        ("<think>\nHm.\n\nYes.\n</think>\n\nFour.", False, ("Hm.\n\nYes.", "Four.")),
        ("Hm.</think>Four.", True, ("Hm.", "Four.")),
        (" Plain <think>x</think>", False, ("", " Plain <think>x</think>")),
        ("<think>Cut </th", False, ("Cut </th", "")),
        ("\n<thi", False, ("", "\n<thi")),
    ],
)
def test_examples(output, opened, expected):
    assert run(output, opened) == expected


@given(made_of("<think>", "</think>", "<th", "</", " ", "\n", "a"), st.booleans(), st.data())
def test_any_split_gives_the_same_result(text, opened, data):
    assert run(data.draw(split(text)), opened) == run([text], opened)
