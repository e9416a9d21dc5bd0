import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.engine.schemas.checker import BoundedChecker
from worker.protocol.job import GenerateJob, JobError
from worker.protocol.to_coordinator import Logprob
from worker.text.output.chat_answer import ChatAnswer, Expectations

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [
    {"function": {"name": "loose"}},
    {"function": {"name": "exact", "strict": True, "parameters": SCHEMA}},
]


def new_answer(stops=(), split_reasoning=True, **fields):
    expected = Expectations(
        GenerateJob(tools=TOOLS, **fields), ["loose", "exact"], BoundedChecker()
    )
    return ChatAnswer("id", dict.fromkeys(stops, "stop_sequence"), expected, split_reasoning)


def calls_of(*deltas, reason="eos_token"):
    answer = new_answer()
    for delta in deltas:
        answer.add_to_call(*delta)
    frame = answer.finish(reason)
    return [(call.name, call.arguments) for call in frame.tool_calls] if frame else []


@given(st.sets(st.integers(1, 15)))
def test_any_split_stops_at_the_same_place(cuts):
    text, answer = "one ST two STOP!", new_answer(["STOP"])
    edges = [0, *sorted(cuts), len(text)]
    for start, end in itertools.pairwise(edges):
        if not answer.finish_reason:
            answer.add(text[start:end], "", 1)
    assert (answer.text, answer.stop) == ("one ST two ", "STOP")


def test_a_stops_tokens_have_no_log_probabilities():
    answer = new_answer(["STOP"])
    frames = [answer.add(token, "", 1, [Logprob(token, -1)]) for token in ("a", "ST", "OP")]
    assert [entry.token for frame in frames if frame for entry in frame.logprobs] == ["a"]


@pytest.mark.parametrize(
    "deltas",
    [
        [(0, "loose", ""), (1, "loose", '{"b"'), (0, "", '{"a":1}'), (1, "", ":2}")],
        [(0, "loose", '{"a":1}'), (0, "loose", '{"b":2}')],
        [(None, "loose", '{"a":1}'), (None, "loose", '{"b":2}')],
        [(0, "loose", '{"a"'), (0, "loose", ":1}"), (1, "loose", '{"b":2}')],
    ],
    ids=["interleaved", "one index", "no index", "name repeated"],
)
def test_calls_are_put_together_however_they_are_numbered(deltas):
    assert calls_of(*deltas) == [("loose", '{"a":1}'), ("loose", '{"b":2}')]


@pytest.mark.parametrize(
    "name, arguments",
    [("other", "{}"), ("loose", '{"a"'), ("loose", "[]"), ("exact", '{"n": "one"}')],
)
def test_a_wrong_call_is_never_delivered(name, arguments):
    good = (0, "exact", '{"n": 1}')
    with pytest.raises(JobError, match="a call"):
        calls_of(good, (1, name, arguments))
    assert calls_of(good, (1, name, arguments), reason="length") == [good[1:]]


def test_a_call_without_arguments_is_whole_only_at_a_real_end():
    assert calls_of((0, "loose", "")) == [("loose", "{}")]
    assert calls_of((0, "loose", ""), reason="length") == []


@pytest.mark.parametrize(
    "fields, text",
    [
        ({"json_schema": SCHEMA}, '{"n": 1'),
        ({"json_schema": SCHEMA}, '{"n": "one"}'),
        ({"tool_choice": "required"}, "No."),
    ],
)
def test_a_constraint_that_the_server_ignored_fails_the_answer(fields, text):
    answer = new_answer(**fields)
    answer.add(text, "", 1)
    with pytest.raises(JobError):
        answer.finish("eos_token")
    answer.finish("length")
    assert answer.finish_reason == "length"


def test_reasoning_goes_into_the_text_for_a_client_with_no_other_place():
    answer = new_answer(split_reasoning=False)
    for text, reasoning in [("", "H"), ("", "m."), ("Yes.", "")]:
        answer.add(text, reasoning, 1)
    assert answer.text == "<think>Hm.</think>Yes."


def test_json_that_a_stop_cuts_is_refused():
    answer = new_answer(stops=["}"], json_schema=SCHEMA)
    with pytest.raises(JobError) as refused:
        answer.add('{"n": 1}', "", 1)
    assert (refused.value.code, refused.value.param) == ("invalid_request", "stop")


def test_a_forced_call_is_held_to_its_schema_though_it_is_not_strict():
    tools = [{"function": {"name": "f", "parameters": SCHEMA}}]
    forced = Expectations(GenerateJob(tools=tools, tool_choice="required"), ["f"], BoundedChecker())
    free = Expectations(GenerateJob(tools=tools), ["f"], BoundedChecker())
    assert forced.call_problem("f", '{"n": "one"}') == "a call that does not fit its schema"
    assert forced.call_problem("f", '{"n": 1}') is free.call_problem("f", '{"n": "one"}') is None
