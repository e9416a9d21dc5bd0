"""The `openai` client, the coordinator and the daemon in front of a real model."""

import contextlib
import json
import math
from typing import Literal

import pydantic
import pytest

from tests.real.fleet import SLOW_MODEL_PATIENCE, outcome
from tests.support.stack import TOOLS, Stack, calls_of
from tests.support.templates import HERMES

QUESTION = "What is the capital of France?"
GREEDY = {"temperature": 0, "max_tokens": 32}


class Answer(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]
    is_capital: bool


@pytest.fixture(scope="module")
def stack(llama, tmp_path_factory):
    """The model's own template ignores tools. This one has the same turns, and adds them."""
    with contextlib.ExitStack() as cleanup:
        stack = Stack(cleanup, llama, tmp_path_factory.mktemp("model"), HERMES)
        stack.add_worker(MAX_PARALLEL_REQUESTS=1)  # Batches would change llama.cpp's rounding.
        stack.openai = stack.openai.with_options(timeout=SLOW_MODEL_PATIENCE)
        yield stack


def test_an_answer_is_the_same_whole_and_streamed(stack):
    whole, streamed = stack.whole(QUESTION, **GREEDY), stack.streamed(QUESTION, **GREEDY)
    assert "Paris" in whole.choices[0].message.content
    assert outcome(whole) == outcome(streamed)


def test_a_stop(stack):
    [choice] = stack.streamed(QUESTION, stop="apit", **GREEDY).choices
    assert (choice.message.content, choice.finish_reason) == ("The c", "stop")


def test_each_choice_is_the_answer_for_its_own_seed(stack):
    def stories(**fields):
        completion = stack.streamed("Tell a story.", temperature=1.5, max_tokens=8, **fields)
        return [choice.message.content for choice in completion.choices]

    stories()  # Fills the prompt cache, which changes llama.cpp's rounding.
    first, second = stories(n=2, seed=7)
    assert first != second
    assert stories(seed=7) + stories(seed=8) == [first, second]


def test_logprobs(stack):
    [choice] = stack.streamed(QUESTION, logprobs=True, top_logprobs=3, **GREEDY).choices
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    for entry in choice.logprobs.content:
        assert [entry.token, entry.logprob] == [
            entry.top_logprobs[0].token,
            entry.top_logprobs[0].logprob,
        ]
        assert len(entry.top_logprobs) == 3
        assert 0 < sum(math.exp(other.logprob) for other in entry.top_logprobs) <= 1.001


def test_a_json_schema_is_enforced(stack):
    request = stack.request(QUESTION, response_format=Answer, temperature=0, max_tokens=64)
    assert isinstance(
        stack.openai.chat.completions.parse(**request).choices[0].message.parsed, Answer
    )


def test_a_forced_call_fits_its_tool(stack):
    forced = {"type": "function", "function": {"name": "weather"}}
    [choice] = stack.streamed(
        "Is it raining in Paris?", tools=TOOLS, tool_choice=forced, temperature=0, max_tokens=64
    ).choices
    [(name, arguments)] = calls_of(choice.message)
    assert (name, choice.finish_reason) == ("weather", "tool_calls")
    assert json.loads(arguments) in ({"city": "Paris"}, {"city": "Oslo"})


def test_a_forced_calls_schema_may_refer_to_itself(stack):
    properties = {"start": {"const": "Oslo"}, "end": {"$ref": "#/properties/start"}}
    parameters = {
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "trip", "parameters": parameters}}]
    [choice] = stack.whole(
        tools=tools, tool_choice="required", temperature=0, max_tokens=64
    ).choices
    assert calls_of(choice.message) == [("trip", '{"start": "Oslo", "end": "Oslo"}')]


def test_a_text_completion(stack):
    request = {"model": stack.hub.model, "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 6}
    [choice] = stack.openai.completions.create(**request).choices
    assert (choice.text, choice.finish_reason) == (" 5, 6,", "length")
