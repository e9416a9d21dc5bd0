"""What every call format has to do. A new format needs a sample in tests/support/turns.py."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.splits import made_of, split
from tests.support.turns import (
    family_of,
    fold,
    frames_of,
    joined,
    new_answer,
    parsed,
    resume_of,
    written_call,
)
from worker.text.families.formats import CALL_FORMATS

pytestmark = pytest.mark.parametrize("name", CALL_FORMATS)

LONG = 'A "long" line,\n\twith <b>tags</b> and \\ and 🎉. ' * 4
CLOSING_TAGS = "</parameter> </function> </invoke> </arg_value> </｜DSML｜parameter>"


@pytest.mark.parametrize(
    "text", ["2024", "true", "", '\n  a < "é" \\n {x:1}\n\n', CLOSING_TAGS, LONG]
)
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


def test_a_call_of_an_unknown_tool_is_a_call(name):
    output = written_call(name, "erase", text="a")
    assert parsed(family_of(name), output) == ("", "", [("erase", {"text": "a"})])


def test_long_arguments_arrive_as_they_are_written(name):
    output = written_call(name, "save", text="word " * 100)
    answer = new_answer(family_of(name))
    frames = [answer.add(character, 1) for character in output[: output.rindex("word")]]
    assert joined(filter(None, frames)) == [("save", '{"text": "' + "word " * 99)]


def test_a_call_that_max_tokens_cuts_is_the_start_of_that_call_and_never_text(name):
    output, whole = (
        written_call(name, "save", text="abc", copies=12),
        '{"text": "abc", "copies": 12}',
    )
    for length in range(len(CALL_FORMATS[name].start), len(output)):
        frames = frames_of(new_answer(family_of(name)), [output[:length]], "length")
        assert fold(frames)[:2] == ("", "")
        assert all(tool == "save" and whole.startswith(start) for tool, start in joined(frames))
        assert joined(frames) or length < output.index("abc")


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
    long = written_call(name, "save", text=LONG)
    fragments = [call, call[: len(call) // 2], call.removeprefix(CALL_FORMATS[name].start)]
    fragments += [long, long, long[:-60], *sorted(family.markers), "STOP", *" \n{<a\0"]
    output = data.draw(made_of(*fragments, max_size=6))

    def run(answer, text):
        return frames_of(answer, data.draw(split(text)))

    expected = fold(frames_of(new_answer(family, stops=stops), [output]))
    frames = run(new_answer(family, stops=stops), output)
    assert fold(frames) == expected

    sent = frames[: data.draw(st.integers(0, len(frames)))]
    resume = resume_of(sent)
    successor = new_answer(family, stops=stops, delivered=resume.calls)
    successor.replay(resume)
    rest = run(successor, output.removeprefix(resume.raw))
    assert fold(sent + rest) == expected
    assert successor.text == "".join(frame.text for frame in rest)
