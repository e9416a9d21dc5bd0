"""Llama 3's bare JSON calls, on a server that can enforce nothing."""

import openai
import pytest

from tests.support.scripted_server import End, always
from tests.support.stack import TOOLS, calls_of
from tests.support.templates import LLAMA3

pytestmark = pytest.mark.xdist_group("coordinator_llama3")

TEMPLATE = LLAMA3
DIALECT = "transformers"
CALL = '{"name": "weather", "parameters": {"city": "Oslo"}}'


def test_calls_are_parsed_and_go_back_through_the_template(stack, chat):
    stack.server.script = always(f'{CALL}; {{"name": "clock", "parameters": {{}}}}', End())
    [choice] = chat(tools=TOOLS).choices
    assert calls_of(choice.message) == [("weather", '{"city": "Oslo"}'), ("clock", "{}")]
    assert (choice.message.content or None, choice.finish_reason) == (None, "tool_calls")

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Snow"}
    chat(tools=TOOLS, messages=[{"role": "user", "content": "Hi"}, choice.message, result])
    assert f"{CALL}<|eot_id|><|start_header_id|>ipython" in stack.server.calls[1].prompt


def test_json_that_is_no_call_is_text(stack, chat):
    stack.server.script = always('{"name": "Oslo"}', End())
    assert chat(tools=TOOLS).choices[0].message.content == '{"name": "Oslo"}'


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"logprobs": True}, "logprobs"),
        ({"extra_body": {"user_template": "Hi"}}, "user_template"),
    ],
)
def test_what_this_worker_cannot_honour_is_a_400(stack, chat, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(**fields)
    assert (refusal.value.param, stack.server.calls) == (param, [])
