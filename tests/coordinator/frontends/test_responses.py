"""The Responses API, checked against the `openai` package's own types."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.frontends import PIXEL, Route, token, user
from worker.coordinator.frontends.conversation import earlier_call
from worker.coordinator.frontends.frontend import Problem
from worker.coordinator.service import Begun, Finished
from worker.protocol import codec
from worker.protocol.job import Image, Message
from worker.protocol.to_coordinator import ToolCall, Usage

RESPONSES = Route("/v1/responses", input="Hi")
EVENT = TypeAdapter(ResponseStreamEvent)
CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object"}, "strict": True}
HOME = {"type": "namespace", "name": "home", "description": "At home.", "tools": [CLOCK]}
CALLS = (ToolCall(0, "clock", "{}"), ToolCall(1, "clock", '{"utc": true}'))


def answer(*tokens, reason="eos_token", **fields):
    events = [Begun("w"), *tokens, Finished(reason, Usage(5, 9, 4, 2))]
    chunks, whole = RESPONSES.answer(events, **fields)
    return [EVENT.validate_python(chunk) for chunk in chunks], Response.model_validate(whole)


def test_the_stream_opens_and_closes_each_item_in_turn():
    tokens = [token(reasoning="H"), token("It", reasoning="m."), token(" is", tool_calls=CALLS[:1])]
    events, whole = answer(
        *tokens, tools=[CLOCK], tool_choice={"type": "function", "name": "clock"}
    )
    opening, closing = "output_item.added content_part.added", "content_part.done output_item.done"
    assert " ".join(event.type.removeprefix("response.") for event in events) == (
        f"created in_progress {opening} reasoning_text.delta reasoning_text.delta"
        f" reasoning_text.done {closing} {opening} output_text.delta output_text.delta"
        f" output_text.done {closing} output_item.added function_call_arguments.delta"
        " function_call_arguments.done output_item.done completed"
    )
    assert [event.sequence_number for event in events] == [*range(len(events))]
    done = [(e.output_index, e.item) for e in events if e.type == "response.output_item.done"]
    assert done == [*enumerate(whole.output)]
    assert (events[0].response.output, events[0].response.status) == ([], "in_progress")
    assert (whole.output[0].content[0].text, whole.output_text) == ("Hm.", "It is")
    assert (whole.status, whole.store) == ("completed", True)
    usage = whole.usage
    assert (usage.total_tokens, usage.input_tokens_details.cached_tokens) == (14, 4)
    assert usage.output_tokens_details.reasoning_tokens == 2


def test_a_cut_answer_is_incomplete():
    events, whole = answer(token("Once"), reason="length")
    assert events[-1].type == "response.incomplete"
    assert (whole.status, whole.output[0].status) == ("incomplete", "incomplete")
    assert whole.incomplete_details.reason == "max_output_tokens"


def test_an_empty_answer_is_an_empty_message():
    assert answer()[1].output[0].content[0].text == ""


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_parallel_calls(parallel, count):
    _, whole = answer(token(tool_calls=CALLS), parallel_tool_calls=parallel)
    assert len({call.call_id for call in whole.output}) == count


def test_a_responses_output_goes_back_as_one_turn():
    _, whole = answer(token("Wait.", reasoning="Hm.", tool_calls=CALLS))
    ids = [call.call_id for call in whole.output[2:]]
    image = {"type": "input_image", "image_url": PIXEL, "detail": "auto"}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "No jokes."}]},
        user("Time?"),
        *(item.model_dump() for item in whole.output),
        {"type": "function_call_output", "call_id": ids[0], "output": "12:00"},
        {"type": "function_call_output", "call_id": ids[1], "output": [image]},
        {"type": "reasoning", "summary": [], "encrypted_content": "abc"},
    ]
    calls = [earlier_call(i, c.name, c.arguments) for i, c in zip(ids, CALLS, strict=True)]
    assert RESPONSES.job(instructions="Be brief.", input=items).messages == [
        Message("system", "Be brief."),
        Message("system", "No jokes."),
        Message("user", "Time?"),
        Message("assistant", "Wait.", reasoning_content="Hm.", tool_calls=calls),
        Message("tool", "12:00", tool_call_id=ids[0]),
        Message("tool", "", tool_call_id=ids[1], parts=[Image(PIXEL, "auto")]),
    ]


def test_the_job_says_what_the_request_said():
    job = RESPONSES.job(
        tools=[CLOCK, CLOCK | {"name": "other"}],
        tool_choice={"type": "allowed_tools", "mode": "required", "tools": [{"name": "clock"}]},
        text={"format": {"type": "json_schema", "name": "n", "schema": {"enum": [1]}}},
        reasoning={"effort": "low"},
        max_output_tokens=7,
        truncation="auto",
    )
    function = {"name": "clock", "parameters": {"type": "object"}, "strict": True}
    assert (job.tools, job.tool_choice) == (
        [{"type": "function", "function": function}],
        "required",
    )
    assert (job.json_schema, job.reasoning_effort) == ({"enum": [1]}, "low")
    assert (job.sampling.max_new_tokens, job.truncate) == (7, True)


def test_fields_with_no_effect_pass():
    job = RESPONSES.job(
        store=True,
        background=False,
        include=["reasoning.encrypted_content"],
        reasoning={"summary": "auto"},
        text={"verbosity": "low", "format": {"type": "text"}},
        client_metadata={"a": "b"},
        tools=[],
    )
    assert job == RESPONSES.job()


def test_a_function_in_a_namespace_keeps_it_both_ways():
    tools = [HOME]
    _, whole = answer(token(tool_calls=(ToolCall(0, "home__clock", "{}"),)), tools=tools)
    [call] = whole.output
    assert (call.namespace, call.name) == ("home", "clock")
    job = RESPONSES.job(tools=tools, input=[user("Hi"), call.model_dump()])
    names = [each["function"]["name"] for each in job.tools + job.messages[1].tool_calls]
    assert names == ["home__clock"] * 2


@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id", "required"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "as a function"),
        (
            {"input": [user([{"type": "input_file"}])]},
            "input[0].content[0].file_data",
            "plain text",
        ),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "requires"),
        ({"tools": [HOME, CLOCK | {"name": "home__clock"}]}, "tools", "two functions"),
        ({"input": []}, "input", "required"),
    ],
)
def test_a_refusal_says_what_to_do_instead(fields, param, advice):
    refusal = RESPONSES.refusal(**fields)
    assert refusal.param == param and advice in str(refusal)


def test_the_operator_can_have_a_hosted_tool_dropped():
    job = RESPONSES.job(ignored=["web_search"], tools=[{"type": "web_search"}, CLOCK])
    assert job == RESPONSES.job(tools=[CLOCK])


def test_a_stream_that_breaks_off_raises_in_the_sdk(hub):
    worker = hub.worker()
    pending = hub.later(hub.openai.responses.create, model=hub.model, input="Hi", stream=True)
    work = worker.take().start().token("Half")
    stream = pending.result()
    work.fail("failed", "the worker's words")
    with pytest.raises(openai.APIError, match="the worker's words"):
        list(stream)


def test_the_failed_event_has_the_sdks_shape():
    failed = RESPONSES.parse().writer.fail(Problem(503, "unavailable", "Nobody came."))
    response = EVENT.validate_json(codec.encode(failed)).response
    assert (response.status, response.error.message) == ("failed", "Nobody came.")
