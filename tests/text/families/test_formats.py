"""What every call format has to do. A new format needs a sample in tests/support/turns.py."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.splits import made_of, split
from tests.support.turns import family_of, fold, frames_of, new_answer, parsed, written_call
from worker.protocol.job import Resume
from worker.text.families.formats import CALL_FORMATS

pytestmark = pytest.mark.parametrize("name", CALL_FORMATS)

CLOSING_TAGS = "</parameter> </function> </invoke> </arg_value> </｜DSML｜parameter>"


@pytest.mark.parametrize("text", ["2024", "true", "", '\n  a < "é" \\n {x:1}\n\n', CLOSING_TAGS])
def test_strings_are_kept_exactly_and_numbers_are_numbers(name, text):
    output = written_call(name, "save", text=text, copies=3)
    assert parsed(family_of(name), output) == ("", "", [("save", {"text": text, "copies": 3})])


def test_a_value_may_hold_the_markers_of_a_block(name):
    text = f"a {CALL_FORMATS[name].end} b {CALL_FORMATS[name].start} c"
    output = written_call(name, "save", text=text)
    assert parsed(family_of(name), output) == ("", "", [("save", {"text": text})])


def test_a_thought_and_text_may_come_before_calls(name):
    before = "<think>Hm.</think>Wait.\n"
    if name == "harmony":
        before = (
            "<|channel|>analysis<|message|>Hm.<|end|><|channel|>commentary<|message|>Wait.<|end|>"
        )
    calls = [("now", {}), ("save", {"text": "a"})]
    if not CALL_FORMATS[name].end and name != "mistral":  # One block is all of the turn's calls.
        del calls[1]
    output = before + "".join(written_call(name, tool, **arguments) for tool, arguments in calls)
    assert parsed(family_of(name), output) == ("Hm.", "Wait.", calls)


def test_a_call_of_an_unknown_tool_comes_back_as_text(name):
    output = written_call(name, "erase", text="a")
    assert parsed(family_of(name), output) == ("", output, [])


def test_a_call_that_was_cut_is_whole_or_is_no_call(name):
    output = written_call(name, "save", text="abc", copies=12)
    for length in range(len(output)):
        _, text, calls = parsed(family_of(name), output[:length], "length")
        if calls:
            assert (text, calls) == ("", [("save", {"text": "abc", "copies": 12})])
        elif name != "harmony":  # It drops a header that was cut.
            assert text == output[:length]


def test_a_forced_call_opens_as_the_model_would(name):
    def without_spaces(text):
        return "".join(text.split())

    opening = without_spaces(CALL_FORMATS[name].opening("save"))
    assert opening in without_spaces(written_call(name, "save", text="a"))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(data=st.data())
def test_any_split_and_a_hand_over_after_any_frame_give_the_same_answer(name, data):
    family, stops = family_of(name), {"STOP": "stop_sequence"}
    call = written_call(name, "save", text="a b", copies=3)
    fragments = [call, call, call[: len(call) // 2], *sorted(family.markers), "STOP", *" \n{<a\0"]
    output = data.draw(made_of(*fragments, max_size=8))

    def run(answer, text):
        return frames_of(answer, data.draw(split(text)))

    expected = fold(frames_of(new_answer(family, stops=stops), [output]))
    frames = run(new_answer(family, stops=stops), output)
    assert fold(frames) == expected

    sent = frames[: data.draw(st.integers(0, len(frames)))]
    raw = "".join(frame.text if frame.raw is None else frame.raw for frame in sent)
    successor = new_answer(family, stops=stops)
    successor.replay(Resume(raw, 0, sent[-1].finish_reason if sent else None))
    rest = run(successor, output.removeprefix(raw))
    assert fold(sent + rest) == expected
    assert successor.text == "".join(frame.text for frame in rest)
