"""With only a GGUF file, a server that is killed in mid-answer changes nothing in the answer."""

import contextlib
import json

import psutil
import pytest
import requests

from tests.real.fleet import SLOW_MODEL_PATIENCE, about_a_circle, fleet_of
from tests.support.coordinator import CLIENT_KEY, wait_until
from tests.support.ports import free_port
from tests.support.real_servers import MODEL_ID, VISION_MODEL_ID, llama_server, ollama_server

DAYS = [{"role": "user", "content": "List the days of the week."}]
# Any model thinks, once its template opens a thought.
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.fixture
def no_hub(tmp_path):
    return {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}


def streamed(fleet, messages, disturb=lambda: None, after=5):
    """The reasoning, the text and the prompt's tokens."""
    reasoning = text = ""
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for count, chunk in enumerate(fleet.chat(messages, max_tokens=24, **options)):
        if chunk.choices:
            delta = chunk.choices[0].delta
            reasoning += getattr(delta, "reasoning_content", None) or ""
            text += delta.content or ""
        if count == after:
            disturb()
    return reasoning, text, chunk.usage.prompt_tokens


def require_continued(fleet):
    wait_until(lambda: "continuations=1" in fleet.worker.log)
    assert "continuation" in fleet.client.models.list().data[0].features


@pytest.mark.parametrize("kind", ["text", "reasoning", "image"])
def test_llama_cpp_goes_on_after_a_restart(kind, no_hub):
    port, model = free_port(), VISION_MODEL_ID if kind == "image" else MODEL_ID
    flags = ["--parallel", "1", "--ctx-size", "2048", "--alias", "smol"]
    if kind == "reasoning":
        flags += ["--chat-template", THINKING_TEMPLATE]
    messages = DAYS
    if kind == "image":
        messages = about_a_circle("red")
        messages[0]["content"][1]["text"] = "Describe this image in detail."
    with contextlib.ExitStack() as cleanup:

        def start():
            return cleanup.enter_context(llama_server(*flags, model=model, port=port))

        def restart():
            server.process.kill()
            server.process.wait()
            start()

        server = start()
        fleet = cleanup.enter_context(fleet_of(server, **no_hub))
        reasoning, text, prompt_tokens = streamed(fleet, messages)
        assert len(reasoning if kind == "reasoning" else text) > 40
        again = streamed(fleet, messages, restart, after=3)
        # The server does not stream a count, so `max_tokens` may let one more piece through.
        assert again[0].startswith(reasoning) and again[1:] == (text, prompt_tokens)
        require_continued(fleet)


@pytest.fixture(scope="module")
def ollama():
    modelfiles = {
        "thinker": "RENDERER qwen3.5\nPARSER qwen3.5",
        "pirate": "SYSTEM You are a pirate.\nMESSAGE user Hi\nMESSAGE assistant Arr!\n"
        "PARAMETER num_predict 7\nPARAMETER temperature 0",
    }
    with ollama_server(dict.fromkeys(["plain", *modelfiles], MODEL_ID), modelfiles) as server:
        yield server


@pytest.mark.parametrize("name", ["plain", "thinker"])
def test_ollama_goes_on_when_its_runner_is_killed(ollama, name, no_hub):
    """Neither template continues a last message: one begins a new turn, one ends the thought."""

    def kill_runners():
        for runner in psutil.Process(ollama.process.pid).children():
            runner.kill()

    with fleet_of(ollama, OFFER_MODELS=name, **no_hub) as fleet:
        undisturbed = streamed(fleet, DAYS)
        assert len(undisturbed[name == "plain"]) > 40
        again = streamed(fleet, DAYS, kill_runners)
        assert again[0].startswith(undisturbed[0]) and again[1:] == undisturbed[1:]
        require_continued(fleet)


@pytest.mark.parametrize("settings", [{}, {"TOKENIZER_ID": MODEL_ID}], ids=["native", "rendered"])
def test_a_modelfile_holds_in_either_lane(ollama, settings):
    direct = requests.post(
        f"{ollama.url}/api/chat",
        json={"model": "pirate", "messages": DAYS, "stream": False},
        timeout=SLOW_MODEL_PATIENCE,
    ).json()
    with fleet_of(ollama, MODEL_ID="pirate", **settings) as fleet:
        ours = fleet.client.chat.completions.create(model=fleet.hub.model, messages=DAYS)
    assert ours.choices[0].message.content == direct["message"]["content"]
    assert ours.usage.prompt_tokens == direct["prompt_eval_count"]
    assert ours.usage.completion_tokens == 7


def test_llama_cpps_own_template_counts_and_cuts_a_chat_and_raw_prompts_work(no_hub):
    with (
        llama_server("--parallel", "1", "--ctx-size", "256", "--alias", "smol") as server,
        fleet_of(server, **no_hub) as fleet,
    ):
        counted = requests.post(
            f"{fleet.hub.url}/tokenize",
            data=json.dumps({"model": fleet.hub.model, "messages": DAYS}),
            headers={"Authorization": f"Bearer {CLIENT_KEY}", "Content-Type": "application/json"},
            timeout=SLOW_MODEL_PATIENCE,
        ).json()
        short = fleet.chat_directly(DAYS)
        assert counted["count"] == short.usage.prompt_tokens
        old = [{"role": "user", "content": "word " * 300}, {"role": "assistant", "content": "Yes."}]
        cut = fleet.chat([*old, *DAYS], extra_body={"truncate": True})
        assert cut.truncated and cut.choices[0].message.content == short.choices[0].message.content
        raw = {"model": fleet.hub.model, "prompt": "1, 2, 3,", "max_tokens": 6, "temperature": 0}
        ours, direct = (each.completions.create(**raw) for each in (fleet.client, fleet.direct))
        assert ours.choices[0].text == direct.choices[0].text == " 4, 5,"
        assert ours.usage.prompt_tokens == direct.usage.prompt_tokens
