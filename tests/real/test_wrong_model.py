"""A real server with SmolLM2, and a worker that is told it has another model."""

import pytest

from tests.support.coordinator import WORKER_KEY, coordinator, wait_until
from tests.support.daemon import daemon
from tests.support.real_servers import MODEL_ID, TOOL_MODEL_ID, llama_router, ollama_server

LARGER_SIBLING = "HuggingFaceTB/SmolLM2-360M-Instruct"  # With the very same tokenizer.


@pytest.fixture(scope="module", params=["llama.cpp", "ollama"])
def server(request):
    if request.param == "llama.cpp":
        yield request.getfixturevalue("llama")
    else:
        with ollama_server({"smol": MODEL_ID}) as running:
            yield running


def test_another_family_is_kept_out_and_shown(server):
    settings = {"INFERENCE_SERVER_URL": server.url, "MODEL_ID": TOOL_MODEL_ID}
    with (
        coordinator(COORDINATOR_QUEUE_TIMEOUT=1) as hub,
        daemon(BACKEND_URL=hub.backend_url, API_KEY=WORKER_KEY, **settings) as worker,
    ):
        hub.model = TOOL_MODEL_ID
        wait_until(lambda: " joined" in hub.log, 90)
        reason = wait_until(lambda: hub.get("/status").json()["models"][0]["workers"][0]["reason"])
        for words in ("hidden size of 576", TOOL_MODEL_ID, "hidden size of 1024", "MODEL_ID"):
            assert words in reason and words in worker.log
        assert hub.ask_later().exception().status_code == 503


def require_failing_check(server, **settings):
    settings |= {"INFERENCE_SERVER_URL": server.url, "MODEL_ID": LARGER_SIBLING}
    with daemon("check", **settings) as check:
        assert check.exit_code(90) == 1
        [line] = [line for line in check.output.splitlines() if server.url in line]
    assert line.startswith("FAILED") and "0.135B parameters" in line and "0.362B" in line


def test_another_size_of_the_family_fails_the_check(server):
    require_failing_check(server)


def test_so_does_a_routers_model_that_was_not_loaded_yet():
    with llama_router({"smol": MODEL_ID}, "--ctx-size", "512") as router:
        require_failing_check(router, SERVED_MODEL_NAME="smol")


def test_so_does_llama_cpp_by_its_openai_routes_alone(llama):
    require_failing_check(llama, INFERENCE_SERVER_API="openai")
