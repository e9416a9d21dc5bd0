"""One worker for all models of a real server with room for one. It has no hub and no settings."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import requests

from tests.real.fleet import SLOW_MODEL_PATIENCE
from tests.support.coordinator import WORKER_KEY, coordinator, wait_until
from tests.support.daemon import daemon
from tests.support.real_servers import (
    EMBEDDING_MODEL_ID,
    MODEL_ID,
    TOOL_MODEL_ID,
    llama_router,
    ollama_server,
)

CHAT_MODELS = {"smol": MODEL_ID, "granite": TOOL_MODEL_ID}
# The two models split a number into different tokens.
QUESTION = [{"role": "user", "content": "Is 123456789 a number?"}]


@contextlib.contextmanager
def machine(server, folder, models):
    no_hub = {"HF_HUB_OFFLINE": 1, "HF_HOME": folder, "HF_HUB_CACHE": folder}
    with coordinator() as hub:
        link = {"BACKEND_URL": hub.backend_url, "API_KEY": WORKER_KEY}
        with daemon(INFERENCE_SERVER_URL=server.url, **link, **no_hub):
            wait_until(lambda: len(hub.models()) == models, 90)
            yield hub.openai.with_options(timeout=2 * SLOW_MODEL_PATIENCE)


def say(client, model):
    answer = client.chat.completions.create(
        model=model, messages=QUESTION, temperature=0, max_tokens=2
    )
    return answer.choices[0].message.content, answer.usage.prompt_tokens


def ask_interleaved(client, server):
    """Every answer has to be its own model's, as the server gives it directly."""
    names = [*CHAT_MODELS] * 4
    with ThreadPoolExecutor(len(names)) as pool:
        answers = list(pool.map(lambda name: say(client, name), names))
    log, direct = server.log, client.with_options(base_url=f"{server.url}/v1")
    expected = [say(direct, name) for name in CHAT_MODELS]
    assert answers == expected * 4 and expected[0] != expected[1]
    return log


def test_ollama_with_two_chat_models_and_an_embedder(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MAX_LOADED_MODELS", "1")
    models = CHAT_MODELS | {"minilm": EMBEDDING_MODEL_ID}
    with ollama_server(models) as server, machine(server, tmp_path, 3) as client:
        assert requests.get(f"{server.url}/api/ps").json()["models"] == []
        assert 2 <= ask_interleaved(client, server).count("llama runner started") <= 4
        assert len(client.embeddings.create(model="minilm", input="Hi").data[0].embedding) == 384


def test_llama_cpps_router_with_room_for_one(tmp_path):
    flags = ["--models-max", "1", "--ctx-size", "1024", "--parallel", "2"]
    with llama_router(CHAT_MODELS, *flags) as server, machine(server, tmp_path, 2) as client:
        listed = requests.get(f"{server.url}/models").json()["data"]
        assert [model["status"]["value"] for model in listed] == ["unloaded"] * 2
        assert 2 <= ask_interleaved(client, server).count("spawning server instance with") <= 4
