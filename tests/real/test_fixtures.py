import psutil
import pytest
import requests

from tests.support.real_servers import MODEL_ID, llama_server


@pytest.mark.parametrize("fixture", ["llama", "transformers_serve"])
def test_the_model_knows_the_capital_of_france(fixture, request):
    server = request.getfixturevalue(fixture)
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"model": MODEL_ID, "messages": [question], "temperature": 0, "max_tokens": 16}

    response = requests.post(f"{server.url}/v1/chat/completions", json=body, timeout=60)

    assert "Paris" in response.json()["choices"][0]["message"]["content"]


def test_a_server_ends_with_its_block():
    with llama_server() as server:
        assert psutil.pid_exists(server.process.pid)

    assert not psutil.pid_exists(server.process.pid)


def test_a_failed_start_shows_the_log():
    with pytest.raises(RuntimeError, match="invalid argument"), llama_server("--no-such-flag"):
        pass
