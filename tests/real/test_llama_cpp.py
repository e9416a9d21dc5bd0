"""llama.cpp answers through the fleet as it does directly."""

import json

import openai
import pytest

from tests.real.fleet import FRANCE, about_a_circle, fleet_of, outcome
from tests.support.coordinator import wait_until
from tests.support.real_servers import MODEL_ID, llama_router, llama_server


@pytest.fixture(
    scope="module", params=[{}, {"MODEL_PROMPT_FORMAT": "server"}], ids=["rendered", "native"]
)
def fleet(llama, request):
    with fleet_of(llama, MAX_PARALLEL_REQUESTS=2, **request.param) as running:
        yield running


def test_a_chat_is_the_servers_own_and_a_correct_set_up_does_not_warn(fleet):
    direct = outcome(fleet.chat_directly(FRANCE))
    assert "Paris" in direct[0]
    assert outcome(fleet.chat(FRANCE)) == direct
    assert "INFO" in fleet.worker.log and "WARNING" not in fleet.worker.log


def test_a_repeated_prompt_is_reported_as_cached(fleet):
    fleet.chat(FRANCE, max_tokens=1)
    again = fleet.chat(FRANCE)
    assert again.choices[0].finish_reason == "stop"
    # llama.cpp always reads the last token again.
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1


def test_what_only_another_salt_has_sent_is_not_reported_as_cached(fleet):
    usages = [
        fleet.chat(FRANCE, max_tokens=1, extra_body={"cache_salt": salt}).usage for salt in "abb"
    ]
    cached = [usage.prompt_tokens_details.cached_tokens for usage in usages]
    assert cached == [0, 0, usages[0].prompt_tokens - 1]


def test_a_text_model_refuses_an_image(fleet):
    with pytest.raises(openai.BadRequestError, match="image"):
        fleet.chat(about_a_circle("red"))


def test_a_router_is_asked_for_the_workers_model():
    with (
        llama_router({"first": MODEL_ID, "second": MODEL_ID}, "--ctx-size", "1024") as router,
        fleet_of(router, MODEL_ID=MODEL_ID, SERVED_MODEL_NAME="second") as fleet,
    ):
        assert outcome(fleet.chat(FRANCE)) == outcome(fleet.chat_directly(FRANCE, model="second"))


def test_a_streamed_json_answer_stays_valid_when_its_server_is_killed(llama):
    numbers = {"type": "array", "items": {"type": "integer"}}
    schema = {"type": "object", "properties": {"numbers": numbers}, "required": ["numbers"]}
    response_format = {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}
    messages = [
        {"role": "user", "content": "Count to 6."},
        {"role": "assistant", "content": '{"numbers": [1, 2, 3, 4, 5, 6]}'},
        {"role": "user", "content": "Say that again."},
    ]
    with (
        llama_server("--ctx-size", "2048") as doomed,
        fleet_of(
            doomed, MODEL_ID=MODEL_ID, INFERENCE_SERVER_URL=f"{doomed.url},{llama.url}"
        ) as fleet,
    ):
        wait_until(lambda: fleet.worker.log.count("is healthy") == 2)
        stream = fleet.chat(messages, response_format=response_format, max_tokens=64, stream=True)
        text = ""
        while "[" not in text:
            text += next(stream).choices[0].delta.content or ""
        doomed.process.kill()
        rest = [chunk.choices[0] for chunk in stream]
        wait_until(lambda: "continuations=1" in fleet.worker.log)
    text += "".join(choice.delta.content or "" for choice in rest)
    assert (json.loads(text), rest[-1].finish_reason) == ({"numbers": [*range(1, 7)]}, "stop")


def test_unset_sampling_is_the_servers_own(fleet):
    story = [{"role": "user", "content": "Tell a story."}]
    unset = {"temperature": openai.omit, "seed": 7}
    fleet.chat_directly(story, **unset)  # So that both answers begin from the cache.
    assert outcome(fleet.chat(story, **unset)) == outcome(fleet.chat_directly(story, **unset))
