import pytest

from tests.support.turns import NOW, SAVE, written_call
from worker.engine.dialects.dialect import Chunk
from worker.protocol.job import Dispatch, JobError
from worker.protocol.to_coordinator import Token
from worker.text.families.formats import CALL_FORMATS
from worker.text.output.calls import CallCounts

TOOLS = [{"type": "function", "function": function} for function in (SAVE, NOW)]
STRICT = [{"type": "function", "function": SAVE | {"strict": True}}]
FORCED = {"tools": TOOLS, "tool_choice": "required"}
AGAIN = '{"name": "save", "arguments": {"text": "a"}}'
LONG = "word " * 40


def saved(*texts):
    return "", "", [("save", {"text": text}) for text in texts]


def call(name="hermes", **arguments):
    return written_call(name, "save", **arguments)


def after_name(output):
    return "save" + output.partition("save")[2]


def grammars(lane):
    return [request.json_schema is not None for request in lane.requests]


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_the_model_chooses_the_tool_in_its_own_syntax(rig, name):
    lane = rig([Chunk(after_name(call(name, text="a")), tokens=1)], output_format=name)
    assert lane.run(**FORCED) == saved("a")
    assert grammars(lane) == [False]


def test_required_may_give_several_calls_and_no_text(rig):
    lane = rig([after_name(call(text="a")) + call(text="b") + "Done! " + call(text="c")])
    assert lane.run(**FORCED) == saved("a", "b")
    assert lane.result.finish_reason == "eos_token"


def test_a_named_tool_is_called_once_and_without_a_grammar(rig):
    lane = rig([' {"text": "a"}}\n</tool_call>' + call(text="b")])
    assert lane.run(**FORCED, tool_name="save") == saved("a")
    assert lane.requests[0].text.endswith('<tool_call>\n{"name": "save", "arguments":')
    assert grammars(lane) == [False]


@pytest.mark.parametrize("free", ['erase", "arguments": {}}', 'save", "arguments": {}}', "No."])
def test_a_grammar_takes_over_if_the_model_makes_no_fitting_call(rig, free):
    lane = rig([free], [AGAIN])
    assert lane.run(**FORCED) == saved("a")
    assert grammars(lane) == [False, True]
    assert lane.requests[1].text.endswith("assistant\n<tool_call>\n")


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_a_strict_call_that_does_not_fit_is_asked_for_again(rig, name):
    def again():
        is_whole_call = "text" not in lane.requests[1].json_schema.get("properties", ())
        yield Chunk(AGAIN if is_whole_call else '{"text": "a"}', tokens=1)

    lane = rig([Chunk(call(name, copies=1), tokens=1)], again(), output_format=name)
    assert lane.run(tools=STRICT) == saved("a")
    assert lane.counts == CallCounts(retried=1)
    assert "copies" not in lane.requests[1].text.removeprefix(lane.requests[0].text)


def test_the_grammar_allows_a_line_break_after_the_call(rig):
    lane = rig([call(text=1)], [f"[{AGAIN}\n]"])
    assert lane.run(tools=STRICT) == saved("a")
    assert lane.requests[1].json_schema["type"] == "array"


def test_a_call_is_written_again_in_its_place_among_the_others(rig):
    lane = rig([call(text="0") + call(text=1) + call(text="2")], [AGAIN])
    assert lane.run(tools=STRICT) == saved("0", "a", "2")
    assert lane.requests[1].text.endswith(call(text="0") + "<tool_call>\n")


def test_a_broken_call_is_asked_for_again_and_else_delivered_as_written(rig):
    broken = call(text="a").replace('"a"', "a")
    assert rig([broken], [AGAIN]).run(tools=TOOLS) == saved("a")
    lane = rig([broken])
    assert lane.run(tools=TOOLS) == ("", "", [("save", '{"text": a}}\n')])
    assert lane.counts == CallCounts(broken=1)


@pytest.mark.parametrize(
    "fields, output",
    [({"tools": STRICT}, call(text=1)), ({"tools": TOOLS}, "<tool_call>{?"), (FORCED, "No.")],
)
def test_a_call_that_stays_bad_is_an_error_and_never_text(rig, fields, output):
    lane = rig([output])
    with pytest.raises(JobError, match="the model gave a call") as failed:
        lane.run(**fields)
    assert failed.value.code == "failed"
    assert not any(isinstance(frame, Token) for frame in lane.frames)


def test_a_long_strict_call_is_asked_for_again_only_if_the_client_saw_none_of_it(rig):
    scripts = [call(text=LONG, copies="two")], [AGAIN]
    assert rig(*scripts).run(tools=STRICT, dispatch=Dispatch(is_streamed=False)) == saved("a")
    with pytest.raises(JobError, match="does not fit its schema"):
        rig(*scripts).run(tools=STRICT)


@pytest.mark.parametrize("stop", ["sa", "text"])
def test_a_forced_call_that_a_stop_cuts_is_refused(rig, stop):
    with pytest.raises(JobError) as refused:
        rig([after_name(call(text="a"))]).run(**FORCED, stop=[stop])
    assert (refused.value.code, refused.value.param) == ("invalid_request", "stop")


def test_a_forced_call_survives_a_hand_over_after_any_frame(rig):
    output = after_name(call(text=LONG)) + call(text="b")
    first = rig([output])
    assert first.run(**FORCED) == saved(LONG, "b")
    frames = [frame for frame in first.frames if isinstance(frame, Token)]
    for count in range(1, len(frames) + 1, 7):
        resume = first.resume_after(count)
        lane = rig([output.removeprefix(resume.raw)])
        assert lane.run(frames[:count], **FORCED, resume=resume) == saved(LONG, "b")


@pytest.mark.parametrize("after", ["\n</think>\n\nNo need.", "\n<tool_call>{", ""])
def test_a_forced_call_follows_a_thought_that_was_asked_for(rig, after):
    lane = rig(["Hm." + after], [after_name(call(text="a"))])
    answer = lane.run(**FORCED, template_kwargs={"enable_thinking": True})
    assert answer == ("Hm.", *saved("a")[1:])
    assert lane.requests[1].text.endswith('</think>\n\n<tool_call>\n{"name": "')
    assert (
        lane.requests[1].text.count("<tool_call>") == lane.requests[0].text.count("<tool_call>") + 1
    )
