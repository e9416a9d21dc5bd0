"""A real daemon is killed in the middle of an answer."""

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.scripted_server import FOREVER, End, in_turn
from tests.support.stack import TOOLS, calls_of
from tests.support.templates import HERMES

pytestmark = pytest.mark.xdist_group("coordinator_hand_over")

TEMPLATE = HERMES
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def test_the_client_sees_one_answer_though_three_workers_die_of_it(stack):
    parts = ["<think>Let me", " see.</think>It is", f" late.{CALL}", CALL]
    stack.server.script = in_turn(*([part, FOREVER] for part in parts[:-1]), [parts[-1], End()])
    stream = stack.whole(tools=TOOLS, stream=True, stream_options={"include_usage": True})
    state = ChatCompletionStreamState()
    moments = [
        lambda message: getattr(message, "reasoning_content", "") == "Let me",
        lambda message: message.content == "It is",
        lambda message: message.tool_calls,
    ]
    for chunk in stream:
        state.handle_chunk(chunk)
        if moments and moments[0](state.current_completion_snapshot.choices[0].message):
            moments.pop(0)
            doomed = [*stack.workers.values()][-1]
            stack.add_worker()
            doomed.process.kill()

    completion = state.get_final_completion()
    [choice] = completion.choices
    assert (choice.message.reasoning_content, choice.message.content) == (
        "Let me see.",
        "It is late.",
    )
    assert (calls_of(choice.message), choice.finish_reason) == ([("clock", "{}")] * 2, "tool_calls")
    first, *_, last = stack.server.calls
    assert last.prompt == first.prompt + "".join(parts[:-1])
    spoken = sum(len([*stack.server.pieces(part)]) for part in parts)
    assert completion.usage.prompt_tokens == len(first.prompt_ids)
    assert completion.usage.completion_tokens == spoken + 1
