"""`served_as` and `fallbacks`, from the configuration file to the client's response."""

import pytest

from tests.support.coordinator import PATIENCE, wait_until
from worker.coordinator.access.config import read_config
from worker.runtime.exits import ConfigError

CONFIG = """
[keys.narrow]
key = "secret-narrow"
models = ["large", "tiny"]

[workers.bound]
key = "secret-bound"
models = ["owl"]

[models.owl]
served_as = ["owl:8b", "Owl.gguf"]
aliases = ["bird"]

[models.large]
fallbacks = ["bird", "tiny"]
"""
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "team.toml").write_text(CONFIG)
    return path


def offer(hub, model, pool, name, key="worker-secret", **features):
    hub.model, worker = model, hub.link(key)
    worker.register(hub.info(name, **features))
    wait_until(lambda: name in hub.workers(pool))
    return worker


def post(hub, route, key="client-secret", **body):
    headers = {"Authorization": f"Bearer {key}"}
    return hub.later(hub.http.post, hub.url + route, json=body, headers=headers, timeout=PATIENCE)


def test_one_model_has_several_names_and_answers_for_another(new_hub, config):
    hub = new_hub(COORDINATOR_CONFIG_FILE=config)
    owls = [
        offer(hub, "owl:8b", "owl", "a"),
        offer(hub, "Owl.gguf", "owl", "bound", "secret-bound"),
    ]
    assert hub.models() == ["owl", "bird"]
    answers = [hub.ask_later(model=model) for model in ("owl", "Owl.gguf")]
    for work in [owl.take() for owl in owls]:
        work.answer("Hoot")
    assert [answer.result().model for answer in answers] == ["owl", "Owl.gguf"]

    owls.pop().leave()
    wait_until(lambda: hub.workers("owl") == ["a"])
    tiny = offer(hub, "tiny", "tiny", "c")
    for route, body in [
        ("/v1/chat/completions", {"messages": HI}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/messages", {"messages": HI, "max_tokens": 5}),
        ("/v1/responses", {"input": "Hi"}),
    ]:
        for stream in (False, True):
            reply = post(hub, route, model="large", stream=stream, **body)
            owls[0].take().answer("Hoot")
            assert '"model":"owl"' in reply.result().text and "large" not in reply.result().text
    reply = post(hub, "/v1/chat/completions", "secret-narrow", model="large", messages=HI)
    tiny.take().answer("Peep")
    assert reply.result().json()["model"] == "tiny"

    config.write_text(CONFIG.replace('"Owl.gguf"', '"tiny"'))
    assert tiny.is_dismissed()
    offer(hub, "tiny", "owl", "c")


def test_a_name_in_the_file_also_stands_for_ollamas_latest(new_hub, config):
    hub = new_hub(COORDINATOR_CONFIG_FILE=config)
    tiny = offer(hub, "tiny:latest", "tiny:latest", "a")
    for model in ("tiny", "large"):  # As the key's model, and as a fallback.
        reply = post(hub, "/v1/chat/completions", "secret-narrow", model=model, messages=HI)
        tiny.take().answer("Peep")
        assert "Peep" in reply.result().text

    large = offer(hub, "large:latest", "large", "b")
    reply = post(hub, "/v1/chat/completions", "secret-narrow", model="large", messages=HI)
    large.take().answer("Roar")
    assert "Roar" in reply.result().text


def test_a_name_stands_for_one_model(config):
    config.write_text(CONFIG + 'served_as = ["bird"]')
    with pytest.raises(ConfigError, match="'bird' stands for two models"):
        read_config(config)
