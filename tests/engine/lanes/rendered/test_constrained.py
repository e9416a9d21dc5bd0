import weakref

import pytest

from tests.support.turns import NOW, SAVE, written_call
from worker.daemon.outbox import Outbox
from worker.engine.dialects.dialect import Chunk
from worker.protocol.job import GenerateJob, JobError, Message, Sampling
from worker.protocol.to_coordinator import Logprob, Progress, Token

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": function} for function in (SAVE, NOW)]
SAVED = ("", "", [("save", {"text": "a"})])
THINKING = {"template_kwargs": {"enable_thinking": True}}
LENGTH = Chunk(finish="length")


def grammars(lane):
    return [request.json_schema is not None for request in lane.requests]


def test_json_follows_a_thought_that_was_asked_for(rig):
    lane = rig(["Hm.\n</think>\n\nIt is one."], ['{"a": 1}'])
    assert lane.run(json_schema=SCHEMA, **THINKING) == ("Hm.", '{"a": 1}', [])
    assert lane.requests[1].text.endswith("<think>\nHm.\n</think>\n\n")
    assert grammars(lane) == [False, True]
    assert lane.result.usage.reasoning_tokens == len("Hm.")


def test_a_model_that_does_not_think_when_asked_to_still_gives_json(rig):
    lane = rig(["It is one."], ['{"a": 1}'])
    assert lane.run(json_schema=SCHEMA, reasoning_effort="high") == ("", '{"a": 1}', [])
    assert lane.requests[0].text == lane.requests[1].text and grammars(lane) == [False, True]


def test_a_thought_before_json_ends_at_its_budget(rig):
    lane = rig(["Hm, hm, hm"], ["It is"], ['{"a": 1}'])
    assert lane.run(json_schema=SCHEMA, max_thinking_tokens=2, **THINKING) == ("Hm", '{"a": 1}', [])


def test_a_thought_and_its_json_survive_a_hand_over_after_any_frame(rig):
    thought, text = "Hm.\n</think>", '{"a": 12}'
    first = rig([thought + "So"], [text])
    first.run(json_schema=SCHEMA, **THINKING)
    frames = [frame for frame in first.frames if isinstance(frame, Token)]
    for count in range(1, len(frames) + 1):
        resume = first.resume_after(count)
        _, is_closed, written = resume.raw.partition("</think>\n\n")
        scripts = [[thought.removeprefix(resume.raw) + "So"]] * (not is_closed)
        lane = rig(*scripts, [text.removeprefix(written)])
        answer = lane.run(frames[:count], json_schema=SCHEMA, resume=resume, **THINKING)
        assert answer == ("Hm.", text, [])


def json_generation(lane, **fields):
    job = GenerateJob(messages=[Message("user", "Hi")], json_schema=SCHEMA, **fields)
    return lane.lane.prepare("id", job)


def test_json_stays_whole_when_a_slow_link_merges_its_frames(rig):
    lane, outbox = rig(['{"a": 12}']), Outbox()
    outbox._is_writing = True
    generation = json_generation(lane)
    for frame in generation.attempt(lane):
        if isinstance(frame, Token):
            outbox.put_token(frame)
    assert generation.result().text == '{"a": 12}'


def test_json_keeps_no_log_probabilities_that_it_has_sent(rig):
    class Alternatives(list):
        """A plain list takes no weak reference."""

    def script():
        top = Alternatives()
        references.append(weakref.ref(top))
        yield Chunk('{"a": 1}', tokens=1, logprobs=(Logprob("a", -1.0, top),))

    references = []
    lane = rig(script())
    generation = json_generation(lane, top_logprobs=1)
    assert sum(len(getattr(frame, "logprobs", ())) for frame in generation.attempt(lane)) == 1
    assert generation.is_done and references[0]() is None


def test_json_goes_on_without_the_grammar_until_the_whole_fits(rig):
    lane = rig(['{"a": ', ...], ['"one"}'], ["1", ...], ["2}"])
    assert lane.run(json_schema=SCHEMA, sampling=Sampling(seed=7))[1] == '{"a": 12}'
    assert grammars(lane) == [True, False, False, False]
    assert [request.sampling.seed for request in lane.requests] == [7, 7, 8, 8]
    assert lane.result.usage.completion_tokens == len('{"a": 12}')


def test_json_survives_a_hand_over_after_any_frame(rig):
    text = '{"a": 12}'
    first = rig([text])
    first.run(json_schema=SCHEMA)
    for count in range(1, len(text) + 1):
        successor = rig([text[count:] or " Hope that helps!"])
        rest = successor.run(json_schema=SCHEMA, resume=first.resume_after(count))[1]
        assert (text[:count] + rest, successor.result.finish_reason) == (text, "eos_token")


def test_at_last_the_grammar_writes_the_answer_again(rig):
    lane = rig(['{"a": ', ...], *[["well"]] * 3, ['{"a', ...], ['{"a": 12}'])
    assert lane.run(json_schema=SCHEMA, sampling=Sampling(seed=7))[1] == '{"a": 12}'
    assert lane.requests[-1] == lane.requests[0]
    assert lane.result.usage.completion_tokens == len('{"a": 12}')


@pytest.mark.parametrize("again", ['{"b": 1, "a": 2}', '{"a": well'])
def test_a_rest_that_never_fits_is_never_sent(rig, again):
    lane = rig(['{"a": ', ...], *[["well"]] * 3, [again])
    with pytest.raises(JobError) as failed:
        lane.run(json_schema=SCHEMA)
    assert (failed.value.code, len(lane.requests)) == ("cannot_continue", 5)
    assert "".join(frame.text for frame in lane.frames if frame != Progress("id")) == '{"a": '


@pytest.mark.parametrize(
    "script, stop, code", [("Sure!", [], "failed"), ('{"a": 1}', ["1"], "invalid_request")]
)
def test_invalid_json_never_ends_as_if_it_were_whole(rig, script, stop, code):
    with pytest.raises(JobError) as failed:
        rig([script]).run(json_schema=SCHEMA, stop=stop)
    assert failed.value.code == code


def test_json_that_max_tokens_cuts_says_so(rig):
    lane = rig(['{"a": 1}'])
    assert lane.run(json_schema=SCHEMA, sampling=Sampling(max_new_tokens=3))[1] == '{"a'
    assert lane.result.finish_reason == "length"


def test_a_rest_that_max_tokens_cuts_each_time_ends_as_length(rig):
    lane = rig(['{"a": ', ...], ["123456789"])
    assert lane.run(json_schema=SCHEMA, sampling=Sampling(max_new_tokens=9))[1] == '{"a": '
    assert (lane.result.finish_reason, len(lane.requests)) == ("length", 4)


def test_a_grammar_is_left_before_the_server_would_restart_it(rig):
    lane = rig(['{"a"', LENGTH], [": 1}"], grammar_restarts_after=4)
    assert lane.run(json_schema=SCHEMA)[1] == '{"a": 1}'
    assert (lane.requests[0].sampling.max_new_tokens, grammars(lane)) == (4, [True, False])


@pytest.mark.parametrize(
    "free, expected, requests",
    [
        ("Wait. " + written_call("hermes", "save", text="a"), SAVED, 1),
        ('<think>Hm.</think>{"a": 2}', ("Hm.", '{"a": 2}', []), 1),
        ("One, I think.", ("", '{"a": 1}', []), 2),
        ('{"a": "two"}', ("", '{"a": 1}', []), 2),
    ],
)
def test_a_schema_beside_tools_gives_calls_or_json_that_fits(rig, free, expected, requests):
    lane = rig([free], ['{"a": 1}'])
    assert lane.run(json_schema=SCHEMA, tools=TOOLS) == expected
    assert grammars(lane) == [False, True][:requests]


def test_a_call_beside_a_schema_streams_and_survives_a_hand_over(rig):
    output = "Wait. " + written_call("hermes", "save", text="word " * 40)
    first = rig([output])
    whole = first.run(json_schema=SCHEMA, tools=TOOLS)
    resume, frames = first.resume_after(3), [f for f in first.frames if isinstance(f, Token)]
    lane = rig([output.removeprefix(resume.raw)])
    assert lane.run(frames[:3], json_schema=SCHEMA, tools=TOOLS, resume=resume) == whole
    assert whole == ("", "", [("save", {"text": "word " * 40})]) and len(frames) > 10


@pytest.mark.parametrize(
    "fields, text",
    [
        ({"json_schema": SCHEMA}, '{"a": "one"}'),
        ({"json_schema": {"properties": {"a": {"format": "date"}}}}, '{"a": "long ago"}'),
        ({"json_schema": {"type": "object"}}, "[1]"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "Hello"),
    ],
)
def test_a_grammar_is_not_taken_on_trust(rig, fields, text):
    lane = rig([text])
    with pytest.raises(JobError, match="did not enforce") as failed:
        lane.run(**fields)
    assert failed.value.code == "failed"
    assert not any(getattr(frame, "finish_reason", None) for frame in lane.frames)


def test_only_the_grammar_vouches_for_a_schema_that_cannot_be_checked(rig):
    assert rig(['{"a": 1}']).run(json_schema={"$ref": "#/nowhere"})[1] == '{"a": 1}'


def test_a_strict_schema_under_another_key_is_not_dropped(rig):
    function = {"name": "f", "strict": True, "input_schema": SCHEMA}
    with pytest.raises(JobError, match="input_schema in place of parameters"):
        rig(["Hello"]).run(tools=[{"type": "function", "function": function}])
