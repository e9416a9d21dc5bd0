"""Each API through its official SDK, the real coordinator and real daemons."""

import anthropic
import pytest

from tests.support.frontends import user
from tests.support.scripted_server import FOREVER, End, always, in_turn
from tests.support.stack import WEATHER
from tests.support.templates import HERMES

pytestmark = pytest.mark.xdist_group("coordinator_sdks")

TEMPLATE = HERMES
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
HALVES = (["<think>Hm.</think>Let me", FOREVER], [f" look.{CALL}", End()])


def replace_the_worker(stack):
    doomed = [*stack.workers.values()][-1]
    stack.add_worker()
    doomed.process.kill()


def test_a_tool_loop_of_responses_outlives_a_worker(stack):
    stack.server.script = in_turn(*HALVES, ["Rain.", End()])
    request = {"model": stack.hub.model, "tools": [WEATHER | {"type": "function", "strict": True}]}
    with stack.openai.responses.stream(**request, input="Hi") as stream:
        for event in stream:
            if event.type == "response.output_text.delta" and event.snapshot == "Let me":
                replace_the_worker(stack)
        first = stream.get_final_response()
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == ("Hm.", "Let me look.")
    assert (call.name, call.parsed_arguments) == ("weather", {"city": "Oslo"})
    assert first.usage.input_tokens == len(stack.server.calls[0].prompt_ids)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet"}
    second = stack.openai.responses.create(**request, input=[user("Hi"), *first.output, result])
    assert second.output_text == "Rain."
    prompt = stack.server.calls[-1].prompt
    assert f"Let me look.{CALL}" in prompt and "<tool_response>Wet" in prompt


def test_a_tool_loop_of_messages_outlives_a_worker(stack):
    stack.server.script = in_turn(*HALVES, ["Rain.", End()])
    tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
    request = {"model": stack.hub.model, "max_tokens": 99, "tools": tools}
    with stack.anthropic.messages.stream(**request, messages=[user("Hi")]) as stream:
        for event in stream:
            if event.type == "text" and event.snapshot == "Let me":
                replace_the_worker(stack)
        first = stream.get_final_message()
    thought, text, call = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "Let me look.", "tool_use")
    assert (call.name, call.input) == ("weather", {"city": "Oslo"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Wet"}
    messages = [user("Hi"), {"role": "assistant", "content": first.content}, user([result])]
    second = stack.anthropic.messages.create(**request, messages=messages)
    assert (second.content[0].text, second.stop_reason) == ("Rain.", "end_turn")
    prompt = stack.server.calls[-1].prompt
    assert f"Let me look.{CALL}" in prompt and "<tool_response>Wet" in prompt


def test_count_tokens_counts_the_prompt_that_would_be_sent(stack):
    request = {"model": stack.hub.model, "system": "Be brief.", "messages": [user("Hi")]}
    count = stack.anthropic.messages.count_tokens(**request)
    assert not stack.server.calls
    stack.anthropic.beta.messages.create(**request, max_tokens=9)
    assert count.input_tokens == len(stack.server.calls[0].prompt_ids)


def test_count_tokens_counts_a_prompt_that_is_over_the_context(stack):
    def count(words):
        messages = [user("word" + " word" * words)]
        return stack.anthropic.messages.count_tokens(model=stack.hub.model, messages=messages)

    assert count(5000).input_tokens == count(0).input_tokens + 5000


def test_a_message_names_the_stop_sequence_that_matched(stack):
    stack.server.script = always("one two three", End())
    message = stack.anthropic.messages.create(
        model=stack.hub.model, max_tokens=9, messages=[user("Hi")], stop_sequences=["six", " two"]
    )
    assert (message.content[0].text, message.stop_sequence) == ("one", " two")


def test_refusals_have_anthropics_shape(stack):
    request = {"model": stack.hub.model, "max_tokens": 9, "messages": [user("word " * 2000)]}
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        stack.anthropic.messages.create(**request, stream=True)
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        stack.anthropic.with_options(api_key="wrong").messages.create(**request)
    assert refusal.value.body["error"]["type"] == "authentication_error"
