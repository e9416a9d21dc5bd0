"""One request means the same on every kind of server."""

import json

import pytest

from tests.support import dialects, templates
from tests.support.coordinator import wait_until
from tests.support.daemon import bench, job
from tests.support.scripted_server import DROP, FOREVER, GREETING, End, Http, always, event, in_turn
from tests.support.vocabularies import llama_like_tokenizer, save_model

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "seed": 2**64 - 2, "max_new_tokens": 33}


@pytest.fixture(scope="module", params=dialects.ALL)
def dialect_bench(request):
    with bench(request.param) as running:
        running.connect(USE_STOP_SEQUENCES="true").accept_extensions()
        running.dialect = request.param
        yield running


@pytest.fixture
def server(dialect_bench):
    dialect_bench.server.reset()
    return dialect_bench.server


@pytest.fixture
def link(dialect_bench):
    return dialect_bench.link


def sent_parameters(server):
    body = server.calls[-1].body
    return body | body.get("parameters", {}) | json.loads(body.get("generation_config", "{}"))


def test_it_is_detected(dialect_bench):
    assert f"is healthy ({dialect_bench.dialect})" in dialect_bench.daemon.log


@pytest.mark.parametrize("end, reason, extra", [("eos", "eos_token", 1), ("length", "length", 0)])
def test_text_finish_reason_and_usage(server, link, end, reason, extra):
    text = "Naïve 🦙 漢字 <|im"
    server.script = always(text, End(end))
    reply = link.send(job())
    assert (reply.text, reply.last["finish_reason"]) == (text, reason)
    assert reply.last["usage"] == {
        "prompt_tokens": len(server.calls[0].prompt_ids),
        "completion_tokens": len(list(server.pieces(text))) + extra,
    }


def test_a_stop_inside_a_token_aborts_the_generation(server, link):
    server.script = always("It is unbelievable", FOREVER)
    reply = link.send(job(stop=["liev"]))
    assert (reply.text, reply.last["finish_reason"]) == ("It is unbe", "stop_sequence")
    wait_until(lambda: server.calls[0].was_aborted)


def test_a_special_token_stops_the_answer_and_any_other_is_hidden(server, link):
    server.script = always("One<repo_name> two<|im_start|>user", FOREVER)
    assert link.send(job()).text == "One two"


def test_sampling_and_seed(dialect_bench, server, link):
    assert link.send(job(sampling=SAMPLING)).text == GREETING
    seed, neutral = {
        "tgi": (2**64 - 2, {"do_sample": True}),
        "llamacpp": (2**32 - 2, {"top_k": 0, "min_p": 0, "repeat_penalty": 1}),
        "vllm": (-2, {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "model": "served-name"}),
        "transformers": (2**64 - 2, {"do_sample": True, "top_k": 0, "model": "served-name"}),
        "openai": (-2, {"model": "served-name"}),
    }[dialect_bench.dialect]
    expected = {"temperature": 0.7, "top_p": 0.9, "seed": seed} | neutral
    assert expected.items() <= sent_parameters(server).items()
    assert server.calls[0].max_tokens == 33


def test_no_seed_is_mistaken_for_a_random_one(server, link):
    assert link.send(job(sampling={"seed": 2**64 - 1})).text
    assert sent_parameters(server)["seed"] not in (-1, 2**32 - 1)


def test_greedy_switches_every_sampler_off(server, link):
    assert link.send(job(sampling={"temperature": 0, "top_k": 5, "top_p": 0.5})).text
    sent = sent_parameters(server)
    assert not sent.get("temperature") and not sent.get("do_sample")
    assert sent.get("top_k", 0) <= 0 and sent.get("top_p", 1) == 1


def test_what_the_server_lacks_is_refused_by_name_but_not_for_open_assistant(dialect_bench, link):
    reply = link.send(job(sampling={"typical_p": 0.5}))
    assert reply.last.get("param") == {"vllm": "typical_p", "openai": "typical_p"}.get(
        dialect_bench.dialect
    )
    assert link.ask(sampling={"typical_p": 0.5}).text == GREETING


def test_log_probabilities(dialect_bench, server, link):
    server.script = always("One two", End("length"))
    reply = link.send(job(top_logprobs=1))
    if dialect_bench.dialect == "transformers":
        assert reply.last["param"] == "logprobs"
        return
    assert reply.text == "One two"
    assert [frame["logprobs"] for frame in reply.of_type("token")] == [
        [{"token": token, "logprob": dialects.LOGPROB, "top": [[token, dialects.LOGPROB]]}]
        for token in ("One", " two")
    ]


def test_a_refusal_is_reported_at_once_in_the_servers_words(server, link):
    server.script = always(Http(400, {"error": {"message": "that is too odd"}}))
    assert "that is too odd" in link.send(job()).error
    assert len(server.calls) == 1


@pytest.mark.parametrize(
    "fault",
    [[DROP], [], [event({"error": {"message": "boom", "code": 500}})], [b"data: <html>\n\n"]],
    ids=["cut", "no finish", "error", "garbage"],
)
def test_an_interrupted_answer_is_continued_and_stops_carry_across_the_seam(server, link, fault):
    server.script = in_turn(["One two ST", *fault], ["OP three", End()])
    assert link.send(job(stop=["STOP"], sampling={"max_new_tokens": 50})).text == "One two "
    first, second = server.calls
    assert (second.prompt, second.max_tokens) == (first.prompt + "One two ST", 47)


def test_connections_are_reused_where_the_server_allows(dialect_bench, server, link):
    assert [link.send(job()).text for _ in range(8)] == [GREETING] * 8
    connections = len({call.client_port for call in server.calls})
    assert connections == 8 if dialect_bench.dialect == "llamacpp" else connections <= 3


@pytest.mark.parametrize("dialect", dialects.ALL)
def test_a_sentencepiece_model_gets_one_bos_and_keeps_its_spaces(dialect, tmp_path):
    tokenizer = llama_like_tokenizer()
    folder = save_model(tmp_path, tokenizer, templates.STRICT, bos_token="<s>", eos_token="</s>")
    with bench(dialect, tokenizer) as running:
        running.server.script = always("one two 🦙 three", End())
        assert running.connect(MODEL_ID=folder).ask().text == "one two 🦙 three"
        ids = running.server.calls[0].prompt_ids
        assert (ids[0], ids.count(1)) == (1, 1)
