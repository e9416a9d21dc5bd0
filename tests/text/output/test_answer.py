import tracemalloc

import pytest

from tests.support.turns import family_of, fold, frames_of, new_answer
from worker.protocol.job import Resume
from worker.protocol.to_coordinator import Logprob
from worker.text.output.answer import Answer

HERMES = family_of("hermes")
CLOSING = "\n</think>\n\n"


def stopping_at(*stops):
    return new_answer(HERMES, stops=dict.fromkeys(stops, "stop_sequence"))


def test_a_stop_that_is_ignored_is_text_now_and_after_a_hand_over():
    answer, successor = stopping_at("</s>"), stopping_at("</s>")
    frames = [answer.add(piece, 1, ignored_stops={"</s>"}) for piece in ["a</", "s", ">"]]
    assert (fold(frames)[1], answer.finish_reason) == ("a</s>", None)
    assert successor.replay(Resume("a</s>", 3)) == "a</s>"
    assert fold(frames_of(successor, ["b", "</s>", "c"]))[1] == "b"


@pytest.mark.parametrize("stop", ["</think>", "\n", "\n\nSo", "m.\n<"])
def test_what_the_worker_inserts_trips_no_stop_now_or_after_a_hand_over(stop):
    answer, successor = stopping_at(stop), stopping_at(stop)
    frames = [answer.add("<think>Hm.", 1), answer.insert(CLOSING), answer.add("S", 1)]
    assert fold(frames) == ("Hm.", "S", [])
    successor.replay(Resume(answer.raw, 2), CLOSING)
    assert fold(frames_of(successor, ["o."])) == ("", "o.", [])


def test_removing_nul_cannot_complete_a_stop():
    assert fold(frames_of(stopping_at("STOP"), ["aST\0", "OPb"]))[1] == "a"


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
        ("<think><tool_call>", " word"),
        ('{"a": "', " word"),
        ('<tool_call>{"a": ["', '</tool_call>", "'),
    ],
)
def test_a_late_token_copies_nothing_of_the_answer_so_far(opening, token):
    answer, peaks = stopping_at("STOP"), []
    answer.add(opening, 1)
    for _ in range(2000):
        answer.add(token, 1)
    for _ in range(3):  # A list may grow during one of them.
        tracemalloc.start()
        answer.add(token, 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < 5000
