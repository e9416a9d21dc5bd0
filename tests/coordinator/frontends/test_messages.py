"""Anthropic's Messages API, checked against the `anthropic` package's own types."""

import pytest
from anthropic import types
from pydantic import TypeAdapter

from tests.support.frontends import PIXEL, Route, token, user
from worker.coordinator.frontends.conversation import earlier_call
from worker.coordinator.frontends.frontend import Problem
from worker.coordinator.frontends.messages.writer import error_body
from worker.coordinator.service import Begun, Finished, ServiceError
from worker.protocol import codec
from worker.protocol.job import Image, Message
from worker.protocol.to_coordinator import ToolCall, Usage

MESSAGES = Route("/v1/messages", messages=[user("Hi")], max_tokens=100)
EVENT = TypeAdapter(types.RawMessageStreamEvent)
CLOCK = {"name": "clock", "description": "The time.", "input_schema": {"type": "object"}}
CALLS = (ToolCall(0, "clock", "{}"), ToolCall(1, "clock", '{"utc":true}'))
USAGE = Usage(5, 9, 4)


def answer(*tokens, reason="eos_token", stop=None, usage=USAGE, **fields):
    events = [Begun("w", prompt_tokens=5), *tokens, Finished(reason, usage, stop)]
    chunks, whole = MESSAGES.answer(events, **fields)
    assert chunks.pop(1) == {"type": "ping"}
    return [EVENT.validate_python(chunk) for chunk in chunks], types.Message.model_validate(whole)


def test_the_stream_opens_and_closes_each_block_in_turn():
    events, whole = answer(
        token(reasoning="H"), token("Wait.", reasoning="m.", tool_calls=CALLS[1:])
    )
    steps = [e.type.removeprefix("content_block_") + str(getattr(e, "index", "")) for e in events]
    assert " ".join(steps) == (
        "message_start start0 delta0 delta0 delta0 stop0 start1 delta1 stop1 start2 delta2 stop2"
        " message_delta message_stop"
    )
    thought, text, call = whole.content
    assert (thought.thinking, text.text, call.input) == ("Hm.", "Wait.", {"utc": True})
    assert thought.signature == events[4].delta.signature != ""
    assert (events[0].message.usage.input_tokens, whole.stop_reason) == (5, "tool_use")
    usage = whole.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (1, 4, 9)


@pytest.mark.parametrize(
    ("reason", "stop", "expected"),
    [
        ("eos_token", None, "end_turn"),
        ("stop_sequence", None, "end_turn"),  # One of the model's own stops.
        ("stop_sequence", "END", "stop_sequence"),
        ("length", None, "max_tokens"),
    ],
)
def test_the_stop_reason(reason, stop, expected):
    _, whole = answer(token("a"), reason=reason, stop=stop)
    assert (whole.stop_reason, whole.stop_sequence) == (expected, stop)


def test_the_usage_is_counted_where_a_worker_reports_none():
    assert answer(token("a"), token("b", tokens=2), usage=None)[1].usage.output_tokens == 3


def test_parallel_calls_can_be_declined():
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(answer(token(tool_calls=CALLS), tool_choice=choice)[1].content) == 1


def test_arguments_that_are_no_object_never_look_like_a_whole_call():
    broken = token(tool_calls=(ToolCall(0, "clock", '{"utc": '),))
    for stream in (False, True):
        assert answer(broken, stream=stream)[1].content[0].input == {"INVALID_JSON": '{"utc": '}
    more = token(tool_calls=(ToolCall(0, "", "yes}"),))
    with pytest.raises(ServiceError, match="no JSON object"):
        answer(broken, more, stream=True)


def test_an_answer_goes_back_as_one_turn_and_results_as_the_tools():
    _, whole = answer(token("Wait.", reasoning="Hm.", tool_calls=CALLS))
    ids = [call.id for call in whole.content[2:]]
    source = {"type": "base64", "media_type": "image/png", "data": PIXEL.partition(",")[2]}
    results = [
        {"type": "tool_result", "tool_use_id": ids[0], "content": "Stopped.", "is_error": True},
        {"type": "tool_result", "tool_use_id": ids[1], "content": [{"type": "text", "text": "12"}]},
        {"type": "image", "source": source},
    ]
    earlier = {"role": "assistant", "content": whole.model_dump()["content"]}
    job = MESSAGES.job(
        system="Be brief.", messages=[user("?"), earlier, user(results), user("So?")]
    )
    calls = [earlier_call(i, c.name, c.arguments) for i, c in zip(ids, CALLS, strict=True)]
    assert job.messages == [
        Message("system", "Be brief."),
        Message("user", "?"),
        Message("assistant", "Wait.", reasoning_content="Hm.", tool_calls=calls),
        Message("tool", "Error:\nStopped.", tool_call_id=ids[0]),
        Message("tool", "12", tool_call_id=ids[1]),
        Message("user", "So?", parts=[Image(PIXEL), "So?"]),
    ]
    assert not job.partial


def test_a_last_message_by_the_assistant_is_continued():
    job = MESSAGES.job(messages=[user("Hi"), {"role": "assistant", "content": "Once"}])
    assert (job.partial, job.messages[-1].content) == (True, "Once")


@pytest.mark.parametrize(
    ("earlier", "last"),
    [
        ([], "Hello"),
        ([user("Hi")], [{"type": "thinking", "thinking": "Hm."}]),
        ([user("Hi")], [{"type": "tool_use", "id": "1", "name": "clock", "input": {}}]),
    ],
)
def test_a_last_turn_that_cannot_be_continued_can_still_be_counted(earlier, last):
    messages = [*earlier, {"role": "assistant", "content": last}]
    assert MESSAGES.refusal(messages=messages).param == "messages"
    job = Route("/v1/messages/count_tokens").job(messages=messages)
    assert (len(job.messages), job.partial) == (len(messages), False)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop_sequences": ["END"]}, {"stop": ["END"], "report_stop": True}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required", "tool_name": None}),
        ({"tool_choice": {"type": "tool", "name": "clock"}}, {"tool_name": "clock"}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 50}}, {"max_thinking_tokens": 50}),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"output_config": {"format": {"schema": {"enum": [1]}}}}, {"json_schema": {"enum": [1]}}),
    ],
)
def test_the_job_says_what_the_request_said(fields, expected):
    job = MESSAGES.job(tools=[CLOCK], **fields)
    assert {name: getattr(job, name) for name in expected} == expected


def test_what_agents_add_to_a_request_needs_no_newer_worker():
    cached = {"cache_control": {"type": "ephemeral"}}
    job = MESSAGES.job(
        system=[{"type": "text", "text": "a"}, {"type": "text", "text": "b"} | cached],
        tools=[CLOCK | cached | {"eager_input_streaming": True, "type": None}],
        metadata={"user_id": "me"},
        thinking={"type": "enabled", "budget_tokens": 99},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        stop_sequences=[],
    )
    assert (job.messages[0], job.max_thinking_tokens) == (Message("system", "a\nb"), None)
    assert job.template_kwargs["enable_thinking"] and not job.report_stop


def test_claude_codes_billing_note_stays_out_of_the_prompt():
    note = "x-anthropic-billing-header: cc_version=2.1.358.456; cc_entrypoint=sdk-cli;"
    system = [{"type": "text", "text": text} for text in (note, "Be brief.")]
    assert MESSAGES.job(system=system) == MESSAGES.job(system="Be brief.")
    assert MESSAGES.job(system=f"{note}\nBe brief.").messages[0].content.endswith("Be brief.")


def test_a_system_message_can_change_the_effort_and_can_expire():
    def system(**fields):
        return {"role": "system"} | fields

    messages = [
        user("A"),
        system(content="Stays.", output_config={"effort": "high"}),
        system(content="Goes.", clear_at="next_user_message"),
        {"role": "assistant", "content": "B"},
        user("C"),
        system(output_config={"effort": "low"}),
        system(content="For now.", clear_at="next_user_message"),
    ]
    job = MESSAGES.job(messages=messages, output_config={"effort": "max"})
    assert [message.content for message in job.messages] == ["A", "Stays.", "B", "C", "For now."]
    assert job.reasoning_effort == "low"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        (
            {"content": [{"type": "tool_reference", "tool_name": "clock"}]},
            "You can now call the tool clock.",
        ),
        ({"content": "Stopped.", "status": "failed"}, "Error:\nStopped."),
    ],
)
def test_what_the_model_sees_of_a_result(fields, text):
    result = {"type": "tool_result", "tool_use_id": "1"} | fields
    job = MESSAGES.job(messages=[user([result])], tools=[CLOCK | {"defer_loading": True}])
    assert (job.messages, len(job.tools)) == ([Message("tool", text, tool_call_id="1")], 1)


def test_the_model_sees_a_tools_examples():
    [tool] = MESSAGES.job(tools=[CLOCK | {"input_examples": [{"utc": True}]}]).tools
    assert tool["function"]["description"] == 'The time.\nExample input: {"utc":true}'


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"messages": [user([{"type": "document"}])]}, "messages[0].content[0].source"),
        ({"messages": [user([{"type": "thinking", "thinking": ""}])]}, "messages[0].content[0]"),
        (
            {"messages": [user([{"type": "image", "source": {"type": "url"}}])]},
            "messages[0].content[0].source.type",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, param):
    assert MESSAGES.refusal(**fields).param == param


@pytest.mark.parametrize("status", [400, 401, 403, 404, 408, 429, 500, 502, 503])
def test_errors_have_anthropics_shape(status):
    body = codec.encode(error_body(Problem(status, "code", "Why.")))
    assert types.ErrorResponse.model_validate_json(body).error.message == "Why."
