"""Granite calls tools through the fleet, in both lanes."""

import json

import pytest

from tests.real.fleet import fleet_of
from tests.support.real_servers import TOOL_MODEL_ID, llama_server
from tests.support.stack import calls_of

# The tests share their tools, which are most of a prompt, so that the server reads them only once.
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "The weather in a city", "parameters": CITY},
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
WITH_TOOLS = {"tools": [CLOCK, WEATHER], "max_tokens": 48}
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]


@pytest.fixture(scope="module")
def granite():
    with llama_server("--ctx-size", "2048", "--parallel", "1", model=TOOL_MODEL_ID) as server:
        yield server


@pytest.fixture(scope="module")
def rendered(granite):
    with fleet_of(granite) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def native(granite):
    with fleet_of(granite, MODEL_PROMPT_FORMAT="server") as fleet:
        yield fleet


def parsed_calls(choice):
    assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
    return [(name, json.loads(arguments)) for name, arguments in calls_of(choice.message)]


@pytest.mark.parametrize("lane", ["rendered", "native"])
def test_the_model_calls_a_tool_and_answers_from_its_result(lane, rendered, native):
    # Both start first, as a worker's trials would push the tools out of the server's cache.
    fleet = rendered if lane == "rendered" else native
    [asking] = fleet.chat(QUESTION, tool_choice="auto", **WITH_TOOLS).choices
    assert parsed_calls(asking) == [("weather", {"city": "Oslo"})]

    call_id = asking.message.tool_calls[0].id
    result = {"role": "tool", "tool_call_id": call_id, "content": "Snow, 17 degrees below zero"}
    messages = [*QUESTION, asking.message, result]
    [answering] = fleet.chat(messages, tool_choice="auto", **WITH_TOOLS).choices
    assert (answering.finish_reason, calls_of(answering.message)) == ("stop", [])
    assert "17" in answering.message.content


@pytest.mark.parametrize(
    "forced",
    ["required", {"type": "function", "function": {"name": "weather"}}],
    ids=["required", "named"],
)
def test_a_forced_call_ends_by_itself_where_the_model_would_rather_talk(rendered, forced):
    greeting = [{"role": "user", "content": "Greetings from Paris!"}]
    fields = WITH_TOOLS | {"tools": [WEATHER], "tool_choice": forced}
    [choice] = rendered.chat(greeting, **fields).choices
    assert parsed_calls(choice) == [("weather", {"city": "Paris"})]


def test_a_required_call_leaves_the_choice_of_tool_to_the_model(rendered):
    [choice] = rendered.chat(QUESTION, tool_choice="required", **WITH_TOOLS).choices
    assert parsed_calls(choice) == [("weather", {"city": "Oslo"})]


# Twenty prompts. Most are forced, as that is where the fleet and the server differ most.
CITIES = {
    "forced": "Oslo, Paris, Rome, Lima, Cairo, Tokyo, Madrid, Berlin, Dublin, Paris and in Rome",
    "free": "Vienna, Nairobi, Quito, London, Oslo and in Lima",
    "strict": "Athens, Boston, Delhi, Sydney, Lisbon",
}


def is_right(chat, kind, cities):
    function = WEATHER["function"] | ({"strict": True} if kind == "strict" else {})
    [choice] = chat(
        [{"role": "user", "content": f"Weather in {cities}?"}],
        tools=[WEATHER | {"function": function}],
        tool_choice="required" if kind == "forced" else "auto",
        parallel_tool_calls=True,
        max_tokens=48,
    ).choices
    wanted = [("weather", {"city": city}) for city in cities.split(" and in ")]
    if choice.finish_reason != "tool_calls":
        return False
    return [(name, json.loads(text)) for name, text in calls_of(choice.message)] == wanted


@pytest.mark.parametrize("kind", CITIES)
def test_calls_are_right_at_least_as_often_as_the_servers_own(rendered, kind):
    cases = CITIES[kind].split(", ")
    ours, direct = (
        sum(is_right(chat, kind, cities) for cities in cases)
        for chat in (rendered.chat, rendered.chat_directly)
    )
    print(f"{kind}: {ours} of {len(cases)} right through the fleet, and {direct} directly")
    assert ours >= direct > len(cases) / 2
