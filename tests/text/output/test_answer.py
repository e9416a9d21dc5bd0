import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.splits import made_of, split
from worker.protocol.job import Resume
from worker.protocol.to_coordinator import Logprob
from worker.text.output.answer import Answer
from worker.text.output.reasoning import ReasoningSplitter
from worker.text.output.tool_calls import ToolCallParser

CALL = '<tool_call>{"name": "now"}</tool_call>'
OUTPUTS = made_of("<think>", "</think>", CALL, "<tool_call>", "STOP", "ST", " ", "a", "\0", "{")


def new_answer():
    return Answer(
        "id",
        {"STOP": "stop_sequence"},
        drops_leading_space=True,
        reasoning=ReasoningSplitter(opened_by_prompt=False),
        tool_calls=ToolCallParser({"now"}),
    )


def frames_of(answer, pieces):
    frames = [answer.add(piece, 1) for piece in pieces if not answer.finish_reason]
    frames.append(None if answer.finish_reason else answer.finish("length"))
    return list(filter(None, frames))


def fold(frames):
    calls = [call for frame in frames for call in frame.tool_calls]
    return "".join(f.text for f in frames), "".join(f.reasoning for f in frames), calls


@given(OUTPUTS, st.data())
def test_a_hand_over_after_any_frame_repeats_and_loses_nothing(output, data):
    whole = frames_of(new_answer(), data.draw(split(output)))
    delivered = whole[: data.draw(st.integers(0, len(whole)))]
    raw = "".join(frame.text if frame.raw is None else frame.raw for frame in delivered)
    successor = new_answer()
    successor.replay(Resume(raw, 0, delivered[-1].finish_reason if delivered else None))
    rest = frames_of(successor, data.draw(split(output.removeprefix(raw))))
    assert fold(delivered + rest) == fold(whole)
    assert successor.text == fold(rest)[0]


def test_removing_nul_cannot_complete_a_stop():
    assert fold(frames_of(new_answer(), ["aST\0", "OPb"]))[0] == "a"


def test_log_probabilities_travel_with_held_text_and_leave_with_a_stop():
    answer = Answer("id", {"STOP": "stop_sequence"})
    frames = [
        answer.add(piece, 1, logprobs=(Logprob(piece, -1.0),))
        for piece in ["a", "bS", "T", "c", "dS", "TOP"]
    ]
    assert [frame and (frame.text, [p.token for p in frame.logprobs]) for frame in frames] == [
        ("a", ["a"]),
        None,
        None,
        ("bSTc", ["bS", "T", "c"]),
        None,
        ("d", ["dS"]),
    ]


@pytest.mark.parametrize(
    "opening, token",
    [
        ("", " word"),
        ("", " " * 50),
        ("a", " " * 50),
        ("<think>", " word"),
        ("<think>a", " " * 50),
        ('{"a": "', " word"),
        ('<tool_call>{"a": ["', '</tool_call>", "'),
    ],
)
def test_a_late_token_copies_nothing_of_the_answer_so_far(opening, token):
    answer, peaks = new_answer(), []
    answer.add(opening, 1)
    for _ in range(2000):
        answer.add(token, 1)
    for _ in range(3):  # A list may grow during one of them.
        tracemalloc.start()
        answer.add(token, 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < 5000
