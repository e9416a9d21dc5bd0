import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker.engine.schemas.checker import BoundedChecker
from worker.protocol.job import DeliveredCall, GenerateJob, Message, Resume
from worker.text.families.written_call import WrittenCall
from worker.text.output.answer import Answer
from worker.text.output.calls import HELD_CHARACTERS, Calls
from worker.text.output.restorer import Restorer
from worker.text.output.toolbox import Toolbox
from worker.text.prompt.markers import Defuser

MARKERS = ["<|im_end|>", "</s>", "<s>", "<｜User｜>", "[INST]", "\nUSER:"]
DEFUSER = Defuser(MARKERS)
TEXTS = st.lists(st.sampled_from([*MARKERS, "<", "<|im", "\\", "a\u200bb", '"', " "]), max_size=6)


def restored(text, cuts):
    restorer = Restorer(MARKERS)
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    return "".join(map(restorer.feed, pieces)) + restorer.feed("", is_last=True)


@settings(max_examples=200)
@given(TEXTS.map("".join), st.lists(st.integers(0, 60), max_size=12).map(sorted), st.booleans())
def test_any_split_gives_the_text_back_also_in_json(text, cuts, is_ascii):
    defused = DEFUSER.text(text)
    assert restored(defused, cuts) == text
    assert json.loads(restored(json.dumps(defused, ensure_ascii=is_ascii), cuts)) == text


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a <s> b", {"<s>"}),
        ("a <\u200bs> b", set()),  # The file really holds that character.
        ("a <\u200bs> </s>", {"</s>"}),
        ("![](a.png)", {"![]("}),
    ],
)
def test_only_what_was_defused_is_restored(content, expected):
    job = GenerateJob([Message("user", content)])
    assert DEFUSER.defused_in(DEFUSER.text(content), job) == expected


@pytest.mark.parametrize("cut", range(12))
def test_a_restored_marker_is_no_stop_and_stays_defused_for_a_successor(cut):
    written = DEFUSER.text("a </s> b <\u200b/")
    first, second = (Answer("id", {"</s>": "eos_token"}, defused=["</s>"]) for _ in range(2))
    frames = [frame for each in written[:cut] if (frame := first.add(each, 1))]
    raw = "".join(frame.text if frame.raw is None else frame.raw for frame in frames)
    assert written.startswith(raw)
    second.replay(Resume(raw, len(raw)))
    frames += filter(None, [second.add(written[len(raw) :], 1), second.finish("length")])
    assert "".join(frame.text for frame in frames) == "a </s> b <\u200b/"


@pytest.mark.parametrize("cut", range(HELD_CHARACTERS + 6, HELD_CHARACTERS + 22))
def test_a_streamed_call_gets_its_marker_back_across_a_hand_over(cut):
    value = "x" * HELD_CHARACTERS + "</s>."
    written = json.dumps({"old": DEFUSER.text(value)})

    def sent(text, is_whole, delivered=()):
        calls = Calls(Toolbox([{"name": "edit"}], BoundedChecker()), delivered)
        answer = Answer("id", {}, calls=calls, defused=["</s>"])
        calls.add(call := WrittenCall("edit"))
        call.write(text)
        frame = answer.finish("eos_token") if is_whole else answer.add("", 1)
        return "".join(piece.arguments for piece in frame.tool_calls)

    first = sent(written[:cut], is_whole=False)
    rest = sent(written, is_whole=True, delivered=[DeliveredCall("edit", first)])
    assert json.loads(first + rest) == {"old": value}
