"""The worker finds out which model it has, and guesses nothing."""

import pytest

from tests.support.coordinator import wait_until
from tests.support.daemon import bench as new_bench
from tests.support.scripted_server import GREETING, Http
from tests.support.vocabularies import smol_folder


def listing(*cards):
    return Http(200, {"data": list(cards)})


def test_the_wrong_model_is_kept_out_until_the_server_has_the_right_one():
    card = {"id": "served", "owned_by": "vllm", "max_model_len": 4096}
    with new_bench("vllm") as bench:
        bench.server.pages["/v1/models"] = listing(card | {"root": "org/other"})
        link = bench.connect(MODEL_ID="org/ours", TOKENIZER_ID=smol_folder())
        assert link.info["features"]["is_out"]
        ready = bench.status("/readyz")
        assert ready.status_code == 503 and not bench.server.calls
        for words in ("org/other", "org/ours", "MODEL_ID"):
            assert words in ready.text and words in bench.daemon.log

        bench.server.pages["/v1/models"] = listing(card | {"root": "else/ours-AWQ"})
        link = bench.next_link()
        assert link.info["features"]["fingerprint"]["hub_name"] == "else/ours-AWQ"
        assert link.ask().text == GREETING


def test_a_servers_label_that_names_another_model_keeps_nothing_out():
    with new_bench("llamacpp") as bench:
        props = {"total_slots": 1, "model_alias": str(smol_folder()), "eos_token": "<other>"}
        bench.server.pages["/props"] = Http(200, props)
        bench.server.chat_script = bench.server.script
        link = bench.connect(MODEL_ID="")
        assert link.ask().text == GREETING
        assert "through the server's own chat route" in bench.daemon.log


def test_a_server_that_names_no_model_exits_2(bench):
    bench.server.pages.pop("/info", None)
    daemon = bench.launch(MODEL_ID="")
    assert daemon.exit_code() == 2 and "does not name its model: set MODEL_ID" in daemon.log


@pytest.mark.parametrize("count", [1, 2])
def test_a_server_that_lists_no_model_yet_is_waited_for(count):
    names = [str(smol_folder()), "second"][:count]
    with new_bench("openai") as bench:
        bench.server.pages["/v1/models"] = listing()
        daemon = bench.launch(MODEL_ID="")
        wait_until(lambda: "lists no model yet" in daemon.log)
        bench.server.pages["/v1/models"] = listing(*({"id": name} for name in names))
        configs = [bench.next_link().info["config"]["model_config"] for _ in names]
        assert {config["model_id"] for config in configs} == set(names)


@pytest.mark.parametrize(
    "dialect, pages",
    [
        ("ollama", {"/api/tags": {"models": [{"name": "first"}, {"name": "second"}]}}),
        ("llamacpp", {"/props": {"role": "router", "default_generation_settings": {}}}),
        ("openai", {"/v1/models/no/model": {"data": []}}),
    ],
    ids=["ollama", "router", "mlx-lm"],
)
def test_settings_for_one_model_beside_several_exit_2(dialect, pages):
    with new_bench(dialect) as bench:
        bench.server.pages["/v1/models"] = listing({"id": "first"}, {"id": "second"})
        bench.server.pages |= {route: Http(200, page) for route, page in pages.items()}
        daemon = bench.launch(MODEL_ID="", TOKENIZER_ID=smol_folder())
        assert daemon.exit_code() == 2 and "(first, second): set MODEL_ID" in daemon.log
