import json

import pytest

from tests.support.coordinator import wait_until
from tests.support.daemon import PLAIN
from tests.support.daemon import bench as new_bench
from tests.support.scripted_server import FOREVER, GREETING, End, Http, always
from tests.support.vocabularies import save_model, smol_folder, smol_tokenizer


def test_lorem_needs_no_server_and_no_download(bench):
    bench.server.stop()
    link = bench.connect(PLAIN, MODEL_CONFIG_NAME="_lorem", MODEL_ID="", HF_HUB_OFFLINE=1)
    first, again = (link.ask("word " * 900, sampling={"max_new_tokens": 9}) for _ in range(2))
    assert first.text == again.text and len(first.text.split()) == 9


def test_it_waits_for_the_server_then_takes_the_model_and_limits_from_it(bench):
    info = {"max_input_tokens": 200, "max_total_tokens": 300, "max_concurrent_requests": 2}
    bench.server.pages["/info"] = Http(200, info | {"model_id": str(smol_folder())})
    bench.server.pages["/health"] = Http(503)
    daemon = bench.launch(MODEL_ID="")
    wait_until(lambda: "/health answered HTTP 503" in daemon.log)
    assert bench.links.empty()
    bench.server.pages["/health"] = Http(200)

    config = bench.next_link().info["config"]
    assert list(config["model_config"].values()) == [str(smol_folder()), 200, 300, False]
    assert config["max_parallel_requests"] == 2
    assert bench.link.ask("word " * 900).text == GREETING
    (call,) = bench.server.calls
    assert call.prompt.startswith("<|im_start|>system\n")
    assert (len(call.prompt_ids), call.max_tokens) == (200, 100)


def test_a_named_config_is_advertised_while_a_smaller_limit_is_enforced():
    with new_bench("llamacpp") as bench:
        props = {"total_slots": 4, "default_generation_settings": {"n_ctx": 400}}
        bench.server.pages |= {
            "/props": Http(200, props),
        }
        link = bench.connect(MODEL_CONFIG_NAME="OA_SFT_Llama_13Bq")
        assert list(link.info["config"]["model_config"].values())[1:] == [1024, 2048, True]
        assert link.ask("word " * 900).text == GREETING
        (call,) = bench.server.calls
        assert (len(call.prompt_ids), call.max_tokens) == (300, 100)
        assert "enforcing real limits" in bench.daemon.log


def test_a_server_without_a_health_route_is_found_by_its_models():
    with new_bench("openai") as bench:
        del bench.server.pages["/health"]
        assert bench.connect(INFERENCE_SERVER_URL=bench.server.url + "/v1/").ask().text == GREETING


def test_a_server_that_wants_a_key_is_not_mistaken_for_tgi(bench):
    bench.server.pages["/v1/models"] = Http(401)
    daemon = bench.launch()
    wait_until(lambda: "check BEARER_TOKEN" in daemon.log)
    assert bench.links.empty()


def test_eos_tokens_of_the_generation_config_stop_the_answer(bench, tmp_path):
    folder = save_model(tmp_path, smol_tokenizer(), eos_token="<|endoftext|>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 3]}))
    bench.server.script = always("Done<repo_name> and on", FOREVER)
    reply = bench.connect(MODEL_ID=folder, MODEL_PROMPT_FORMAT="oasst").ask()
    assert (reply.text, reply.last["finish_reason"]) == ("Done", "eos_token")


def test_forced_stop_words_replace_the_models(bench):
    bench.server.script = always("One<|im_end|> two", End())
    assert bench.connect(FORCE_STOP_WORDS="true", STOP_WORDS_STR='["x"]').ask().text == "One two"


@pytest.mark.parametrize(
    "name, value",
    [
        ("MAX_PARALLEL_REQUESTS", "many"),
        ("MODEL_ID", "/no/such/folder"),
        ("STOP_WORDS_LIST", "[[999999]]"),
    ],
)
def test_a_bad_setting_exits_2_with_its_name(bench, name, value):
    daemon = bench.launch(**{name: value})
    assert daemon.exit_code() == 2
    assert name in daemon.log and "Traceback" not in daemon.log.title()


def test_a_server_that_shows_its_models_but_refuses_our_key_gets_no_work():
    with new_bench("llamacpp") as bench:
        bench.server.pages |= {
            "/props": Http(401),
            "/v1/models": Http(200, {"data": [{"id": "model"}]}),
            "/v1/completions": Http(401),
        }
        daemon = bench.launch()
        wait_until(lambda: "/v1/completions answered HTTP 401; check BEARER_TOKEN" in daemon.log)
        assert bench.links.empty()


def test_room_for_the_answer_is_kept_under_tgis_default_input_limit(bench):
    bench.server.pages["/info"] = Http(200, {"max_input_tokens": 399, "max_total_tokens": 400})
    assert bench.connect().ask("word " * 900).text == GREETING
    assert bench.server.calls[0].max_tokens == 100


def test_the_log_level_is_ours_to_read_not_logurus(bench):
    assert bench.connect(MODEL_CONFIG_NAME="_lorem", LOGURU_LEVEL="debug").ping()
    daemon = bench.launch(LOGURU_LEVEL="loud")
    assert daemon.exit_code() == 2
    assert "LOGURU_LEVEL" in daemon.log and "Traceback" not in daemon.log
