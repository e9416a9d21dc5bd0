"""What chat and text requests become, and the limits that hold for every API."""

import pytest

from tests.support.frontends import PIXEL, Route, token, user
from worker.coordinator.frontends.fields import MAX_FIELDS
from worker.coordinator.frontends.openai_common import model_card
from worker.coordinator.service import Begun, Finished, ServedModel
from worker.protocol.features import needs_of
from worker.protocol.job import MAX_IMAGES, MAX_TOOLS, Image, Message, Sampling
from worker.protocol.to_coordinator import Logprob, Usage

CHAT = Route("/v1/chat/completions", messages=[user("Hi")])
TEXT = Route("/v1/completions", prompt="Hi")
RESPONSES = Route("/v1/responses", input="Hi")
MESSAGES = Route("/v1/messages", messages=[user("Hi")], max_tokens=9)
each_route = pytest.mark.parametrize("route", [CHAT, TEXT, RESPONSES, MESSAGES])


def tool(name):
    return {"type": "function", "function": {"name": name}}


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


@each_route
def test_sampling_reaches_the_job(route):
    same = {"min_p": 0.1, "ignore_eos": True, "min_tokens": 2}
    sampling = route.job(logit_bias={"7": -100}, repeat_penalty=1.5, **same).sampling
    length = sampling.max_new_tokens
    assert sampling == Sampling(
        logit_bias={7: -100}, repetition_penalty=1.5, max_new_tokens=length, **same
    )


@each_route
def test_fields_that_ask_for_nothing_need_nothing_of_a_worker(route):
    neutral = {"min_p": 0, "ignore_eos": False, "min_tokens": 0, "logit_bias": {}, "echo": False}
    job = route.job(reasoning_effort=None, verbosity="low", priority="low", **neutral)
    assert needs_of(job) == needs_of(route.job())


@each_route
def test_a_request_can_lower_its_priority(route):
    assert route.parse(priority="low").is_low_priority
    assert route.parse(service_tier="flex").is_low_priority
    assert not route.parse(service_tier="priority").is_low_priority
    assert route.refusal(priority="high").param == "priority"


@each_route
def test_the_operator_can_have_fields_dropped(route):
    fields = {"mirostat": 2, "min_p": 0.5}
    assert route.refusal(**fields).param == "mirostat"
    assert route.job(ignored=fields, **fields) == route.job()


def test_a_dropped_field_may_be_nested():
    job = CHAT.job(ignored=["images"], messages=[user("Hi") | {"images": ["a"]}])
    assert job.messages == [Message("user", "Hi")]


def test_images_keep_their_place_among_the_texts():
    parts = [{"type": "text", "text": "a"}, picture(PIXEL), {"type": "text", "text": "b"}]
    assert CHAT.job(messages=[user(parts), user(parts[:1])]).messages == [
        Message("user", "a\nb", parts=["a", Image(PIXEL), "b"]),
        Message("user", "a"),
    ]


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({"reasoning_effort": "high"}, "high"),
        ({"reasoning": {"effort": "none", "summary": "auto"}}, "none"),
        ({"reasoning": {"enabled": False}}, "none"),
        ({"reasoning": {"enabled": True}}, "medium"),
        ({"reasoning": {}}, None),
    ],
)
def test_the_reasoning_effort(fields, effort):
    assert CHAT.job(**fields).reasoning_effort == effort


def test_reasoning_is_a_name_for_reasoning_content():
    earlier = {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}
    assert CHAT.job(messages=[earlier, user("Why?")]).messages[0].reasoning_content == "Hm."


@pytest.mark.parametrize(
    ("in_message", "in_request"),
    [
        ({"prefix": True}, {}),
        ({}, {"continue_final_message": True, "add_generation_prompt": False}),
    ],
)
def test_other_names_for_partial(in_message, in_request):
    last = {"role": "assistant", "content": "Once"} | in_message
    assert CHAT.job(messages=[user("Hi"), last], **in_request).partial


@pytest.mark.parametrize("route", [CHAT, TEXT])
def test_minus_one_is_no_limit(route):
    assert route.job(max_tokens=-1).sampling.max_new_tokens == 0


def test_the_model_sees_only_the_allowed_tools():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("b")]}}
    job = CHAT.job(tools=[tool("a"), tool("b")], tool_choice=choice)
    assert (job.tools, job.tool_choice) == ([tool("b")], "required")
    assert CHAT.refusal(tools=[tool("a")], tool_choice=choice).param == "tool_choice"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [tool("a")] * (MAX_TOOLS + 1)}, "tools"),
        ({"functions": [{}] * (MAX_TOOLS + 1)}, "functions"),
        ({"tools": [tool("a")] * 129, "n": 32}, "n"),
        ({"messages": [user("a" * 2**20)], "n": 32}, "n"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"messages": [user([picture(PIXEL)] * (MAX_IMAGES + 1))]}, "image_url"),
        ({"messages": [user([picture("http://127.0.0.1/cat.png")])]}, "image_url"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"continue_final_message": True, "messages": [user("a")] * 2}, "partial"),
        ({"reasoning": {"exclude": True}}, "reasoning.exclude"),
        ({"echo": True}, "echo"),
    ],
)
def test_refusals_name_the_field(fields, param):
    assert CHAT.refusal(**fields).param == param


@pytest.mark.parametrize(
    ("route", "field", "kind"),
    [
        (CHAT, "messages", "text"),
        (MESSAGES, "messages", "text"),
        (RESPONSES, "input", "input_text"),
    ],
)
def test_the_fields_of_all_messages_have_one_limit(route, field, kind):
    message = user([{"type": kind, "text": "a"}] * (MAX_FIELDS // 20))
    assert route.job(**{field: [message] * 9})
    refusal = route.refusal(**{field: [message] * 10})
    assert refusal.param == field and "100,000 fields" in str(refusal)


def test_empty_lists_that_proxies_add_to_a_message_pass():
    extras = {"images": [], "thinking_blocks": [], "reasoning_details": []}
    assert CHAT.job(messages=[user("Hi") | extras], cache_prompt=True) == CHAT.job()


def test_the_most_that_openai_takes_passes():
    assert len(CHAT.parse(tools=[tool(f"f{i}") for i in range(128)], n=32).jobs) == 32


@pytest.mark.parametrize(
    ("prompt", "expected"), [([0, 2], [[0, 2]]), ([[0], [2, 3]], [[0], [2, 3]])]
)
def test_prompts_of_token_ids(prompt, expected):
    jobs = TEXT.parse(prompt=prompt).jobs
    assert [(job.prompt, job.prompt_ids) for job in jobs] == [(None, ids) for ids in expected]


def test_an_echoed_prompt_has_log_probabilities_from_its_second_token():
    assert [TEXT.job(echo=True, max_tokens=n).echo for n in (0, 1)] == ["only", "first"]
    entries = (Logprob("Hi", None), Logprob("!", -3, [("\ufffd", -1), ("\ufffd", -2)]))
    events = [Begun("w"), token("Hi!", logprobs=entries, tokens=0), Finished("length", None)]
    _, whole = TEXT.answer(events, prompt="Hi!", echo=True, logprobs=2, max_tokens=0)
    assert whole["choices"][0]["text"] == "Hi!"
    assert whole["choices"][0]["logprobs"] == {
        "tokens": ["Hi", "!"],
        "token_logprobs": [None, -3],
        "top_logprobs": [None, {"\ufffd": -1, "!": -3}],
        "text_offset": [0, 2],
    }


@pytest.mark.parametrize(("cached", "details"), [(4, {"cached_tokens": 4}), (None, None)])
def test_cached_tokens_are_reported_where_the_server_does(cached, details):
    usage = Usage(5, 1, cached)
    _, whole = CHAT.answer([Begun("w"), Finished("eos_token", usage)], usage)
    assert whole["usage"].get("prompt_tokens_details") == details


def test_a_model_card_has_the_length_and_the_features_that_a_client_can_ask_for():
    card = model_card(ServedModel("m", 1, 4096, frozenset({"tools", "images", "resume"})))
    assert (card.context_length, card.features) == (4096, ["images", "tools"])
