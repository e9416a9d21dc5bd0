from worker.coordinator.scheduler.output import Output
from worker.coordinator.service import AffinityKey, JobOptions
from worker.protocol.job import DeliveredCall, Resume
from worker.protocol.to_coordinator import Token, ToolCall

STREAMED = JobOptions(AffinityKey("", is_under_way=False))


def token(text="", reasoning="", calls=()):
    return Token("id", text, -1, None, reasoning, calls, raw="x", tokens=2)


def test_a_successor_learns_the_calls_so_far_and_the_cost_of_the_reasoning():
    output = Output(lambda _: None, STREAMED)
    output.add(token(reasoning="Hm."))
    output.add(token(calls=(ToolCall(0, "now", "{}"), ToolCall(1, "save", '{"a'))))
    output.add(token(calls=(ToolCall(1, "", '": '),)))
    calls = [DeliveredCall("now", "{}"), DeliveredCall("save", '{"a": ')]
    assert output.as_resume() == Resume("xxx", 6, reasoning_tokens=2, calls=calls)


def test_the_rest_of_a_call_comes_before_the_text_in_its_frame():
    told = []
    output = Output(told.append, STREAMED)
    start, rest, other = ToolCall(0, "save", "{"), ToolCall(0, "", "}"), ToolCall(1, "now", "{}")
    output.add(token(calls=(start,)))
    output.add(token("Then", calls=(rest, other)))
    heard = [(each.text, each.tool_calls) for each in told]
    assert heard == [("", (start,)), ("", (rest,)), ("Then", (other,))]
