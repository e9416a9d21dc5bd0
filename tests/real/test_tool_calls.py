"""Granite calls tools through the fleet, in both lanes."""

import json

import pytest

from tests.real.fleet import fleet_of
from tests.support.real_servers import TOOL_MODEL_ID, llama_server
from tests.support.stack import TOOLS, calls_of

WITH_TOOLS = {"tools": TOOLS, "max_tokens": 48}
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
def test_the_model_calls_a_tool_and_answers_from_its_result(lane, request):
    fleet = request.getfixturevalue(lane)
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
    fields = WITH_TOOLS | {"tools": TOOLS[:1], "tool_choice": forced}
    [choice] = rendered.chat(greeting, **fields).choices
    assert parsed_calls(choice) == [("weather", {"city": "Paris"})]


def test_a_required_call_leaves_the_choice_of_tool_to_the_model(rendered):
    fields = WITH_TOOLS | {"tools": TOOLS[::-1], "tool_choice": "required"}
    [choice] = rendered.chat(QUESTION, **fields).choices
    assert parsed_calls(choice) == [("weather", {"city": "Oslo"})]


def tool(name, description, **types):
    properties = {key: {"type": type_} for key, type_ in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


WEATHER = tool("weather", "The weather in a city", city="string")
ADD = tool("add", "Add two numbers", a="integer", b="integer")
CITIES = [
    "Oslo",
    "Paris",
    "Rome",
    "Lima",
    "Cairo",
    "Tokyo",
    "Madrid",
    "Berlin",
    "Dublin",
    "Vienna",
    "Nairobi",
    "Quito",
]
SUMS = [(2, 3), (17, 25), (140, 9), (8, 801), (33, 44), (1000, 1)]
CASES = [
    *((WEATHER, f"Weather in {city}?", [{"city": city}]) for city in CITIES),
    *(
        (WEATHER, f"Weather in {one} and in {other}?", [{"city": one}, {"city": other}])
        for one, other in [("Paris", "Rome"), ("Oslo", "Lima")]
    ),
    *((ADD, f"Add {a} and {b}.", [{"a": a, "b": b}]) for a, b in SUMS),
]


def is_right(chat, kind, offered, question, wanted):
    function = offered["function"] | {"strict": kind == "strict"}
    [choice] = chat(
        [{"role": "user", "content": question}],
        tools=[offered | {"function": function}],
        tool_choice="required" if kind == "forced" else "auto",
        parallel_tool_calls=True,
        max_tokens=60,
    ).choices
    made = calls_of(choice.message)
    if choice.finish_reason != "tool_calls" or {name for name, _ in made} != {function["name"]}:
        return False
    return [json.loads(arguments) for _, arguments in made] == wanted


@pytest.mark.parametrize("kind", ["forced", "strict", "free"])
def test_calls_are_right_at_least_as_often_as_the_servers_own(rendered, kind):
    chats = rendered.chat, rendered.chat_directly
    verdicts = [[is_right(chat, kind, *case) for chat in chats] for case in CASES]
    ours, direct = map(sum, zip(*verdicts, strict=True))
    print(f"{kind}: {ours} of {len(CASES)} right through the fleet, and {direct} directly")
    assert ours >= direct > len(CASES) / 2
