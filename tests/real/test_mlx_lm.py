"""mlx-lm takes calls out of a completion's text, so they have to come from its chat route."""

import json

import openai
import pytest

from tests.real.fleet import FRANCE, fleet_of
from tests.support.real_servers import TOOL_MODEL_ID, mlx_server

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}


@pytest.fixture(scope="module")
def fleet():
    # On a CPU it reads only a few tokens a second, and says nothing while it writes a call.
    patience = {"FIRST_TOKEN_TIMEOUT": "300", "TOKEN_TIMEOUT": "300"}
    with (
        mlx_server(TOOL_MODEL_ID) as server,
        fleet_of(server, MODEL_ID=TOOL_MODEL_ID, **patience) as fleet,
    ):
        yield fleet


def test_it_is_recognised_and_answers(fleet):
    assert "is healthy (mlx-lm)" in fleet.worker.log
    assert "Paris" in fleet.chat(FRANCE, max_tokens=8).choices[0].message.content


def test_a_call_comes_back_as_a_call(fleet):
    question = [{"role": "user", "content": "What is the weather in Boston?"}]
    [choice] = fleet.chat(question, tools=[WEATHER], max_tokens=40, timeout=300).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Boston"}


@pytest.mark.parametrize(
    "field", [{"logprobs": True}, {"response_format": {"type": "json_object"}}]
)
def test_what_it_would_ignore_is_refused(fleet, field):
    with pytest.raises(openai.BadRequestError, match="mlx-lm"):
        fleet.chat(FRANCE, **field)
