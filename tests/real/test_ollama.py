"""Ollama answers through the fleet as it does directly."""

import openai
import psutil
import pytest
import requests

from tests.real.fleet import FRANCE, SLOW_MODEL_PATIENCE, about_a_circle, fleet_of, outcome
from tests.support.real_servers import MODEL_ID, ollama_server

OLLAMAS_NAME = "smol:latest"


@pytest.fixture(scope="module")
def ollama():
    with ollama_server({OLLAMAS_NAME: MODEL_ID}) as server:
        yield server


@pytest.fixture(scope="module")
def rendered(ollama):
    with fleet_of(ollama, MODEL_ID=MODEL_ID) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def native(ollama):
    with fleet_of(ollama, MODEL_ID=OLLAMAS_NAME) as fleet:
        yield fleet


def test_a_hub_name_gets_the_models_own_template_and_no_second_one(rendered):
    prompt = (
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    )
    options = {"temperature": 0, "num_predict": 16}
    direct = requests.post(
        f"{rendered.server.url}/api/generate",
        json={
            "model": OLLAMAS_NAME,
            "prompt": prompt,
            "raw": True,
            "stream": False,
            "options": options,
        },
        timeout=SLOW_MODEL_PATIENCE,
    ).json()
    assert "Paris" in direct["response"]
    assert outcome(rendered.chat([{"role": "system", "content": "Be brief."}, *FRANCE])) == tuple(
        direct[field] for field in ("response", "done_reason", "prompt_eval_count", "eval_count")
    )


def test_ollamas_own_name_gets_ollamas_own_chat(native):
    direct = outcome(native.chat_directly(FRANCE))
    assert "Paris" in direct[0]
    assert outcome(native.chat(FRANCE)) == direct


@pytest.mark.parametrize("lane", ["rendered", "native"])
def test_what_ollama_would_drop_in_silence_is_refused(lane, request):
    fleet = request.getfixturevalue(lane)
    with pytest.raises(openai.BadRequestError, match=r"longer|context"):
        fleet.chat([{"role": "user", "content": "word " * 5000}])
    with pytest.raises(openai.BadRequestError, match="image"):
        fleet.chat(about_a_circle("red"))


def test_an_answer_goes_on_when_ollamas_runner_is_killed(rendered):
    numbers = ", ".join(map(str, range(1, 60)))
    stream = rendered.client.completions.create(
        model=rendered.hub.model,
        prompt=numbers[:34],
        temperature=0,
        max_tokens=100,
        stream=True,
        extra_body={"repetition_penalty": 1},  # Ollama's default would end the count at 20.
    )
    text = ""
    while len(text) < 10:
        text += next(stream).choices[0].text
    [runner] = psutil.Process(rendered.server.process.pid).children()
    runner.kill()
    text += "".join(chunk.choices[0].text for chunk in stream)
    assert text == numbers[34:134]  # Each character is a token.
    [successor] = psutil.Process(rendered.server.process.pid).children()
    assert successor != runner
