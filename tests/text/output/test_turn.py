import pytest

from tests.support.turns import SAVE, family_of, parsed, written_call
from worker.protocol.job import JobError
from worker.text.families.family import Family, Markers

HERMES, COHERE, HARMONY = map(family_of, ["hermes", "cohere", "harmony"])
GRANITE = Family(answer=Markers("<response>", "</response>"))
CALL = written_call("hermes", "now")
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    "output, reason, expected",
    [
        (f"<think>Hm.\n{CALL}", "eos_token", ("Hm.", "", [("now", {})])),
        (f"<think>Hm. {CALL}? No.</think>Yes.", "eos_token", (f"Hm. {CALL}? No.", "Yes.", [])),
        (f"<think>Hm. {CALL}", "length", (f"Hm. {CALL}", "", [])),
        ("<think>Use <tool_call> tags", "eos_token", ("Use <tool_call> tags", "", [])),
    ],
)
def test_a_call_in_a_thought_counts_only_if_the_turn_ends_there(output, reason, expected):
    assert parsed(HERMES, output, reason) == expected


def test_a_leading_think_is_reasoning_beside_a_familys_own_markers():
    family = Family(thoughts=(Markers("[THINK]", "[/THINK]"), *Family().thoughts))
    assert parsed(family, "<think>a[/THINK]</think>b") == ("a[/THINK]", "b", [])
    assert parsed(family, "a[/THINK]b", prompt="Hi[THINK]\n") == ("a", "b", [])


@pytest.mark.parametrize(
    "family, output, text",
    [
        (COHERE, "<|START_RESPONSE|>Yes.<|END_RESPONSE|>\n", "Yes."),
        (COHERE, "Yes.", "Yes."),
        (GRANITE, "<think>a</think><response>A </response> tag.</response>", "A </response> tag."),
        (GRANITE, "<response>XML</response>", "<response>XML</response>"),
        (GRANITE, "<think>a</think>Ends with </response>", "Ends with </response>"),
    ],
)
def test_only_the_markers_around_an_answer_are_dropped(family, output, text):
    assert parsed(family, output)[1] == text


@pytest.mark.parametrize(
    "output, expected",
    [
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL} c", ("a\n\nb", " c", [])),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
        (f"<|channel|>commentary<|message|>a{NEXT}{FINAL}b", ("", "a\n\nb", [])),
        (" to=functions.now<|channel|>commentary json<|message|>{}", ("", "", [("now", {})])),
        ("<|channel|>analysis to=functions.now code<|message|>{}", ("", "", [("now", {})])),
        ("Plain.", ("", "Plain.", [])),
        ("to", ("", "to", [])),
    ],
)
def test_channels(output, expected):
    assert parsed(HARMONY, output) == expected


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
def test_a_strict_call_that_does_not_fit_is_never_delivered(name):
    good, bad = written_call(name, "save", text="a"), written_call(name, "save", copies=1)
    strict = [SAVE | {"strict": True}]
    with pytest.raises(JobError, match="does not fit its schema"):
        parsed(family_of(name), good + bad, functions=strict)
