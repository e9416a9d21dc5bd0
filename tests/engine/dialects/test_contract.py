"""One request means the same on every kind of server."""

import json

import pytest

from tests.support import dialects, templates
from tests.support.coordinator import wait_until
from tests.support.daemon import bench, job, work
from tests.support.scripted_server import DROP, FOREVER, GREETING, End, Http, always, in_turn
from tests.support.vocabularies import llama_like_tokenizer, save_model
from worker.engine.dialects import NAMES, lookalikes
from worker.engine.dialects.dialect import Dialect

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "seed": 2**64 - 2, "max_new_tokens": 33}
OPTIONAL_SAMPLING = {"top_k": 7, "typical_p": 0.5, "repetition_penalty": 1.25, "min_p": 0.125}
OPTIONAL_SAMPLING |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "min_tokens": 2}
OPTIONAL_SAMPLING |= {"ignore_eos": True, "logit_bias": {"198": -100}}


@pytest.fixture(scope="module", params=dialects.ALL)
def dialect_bench(request):
    with bench(request.param) as running:
        running.connect(USE_STOP_SEQUENCES="true")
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
    return (
        body
        | body.get("parameters", {})
        | body.get("options", {})
        | json.loads(body.get("generation_config", "{}"))
    )


def test_every_dialect_has_a_scripted_stream():
    plain = {each.name for each in vars(lookalikes).values() if isinstance(each, Dialect)}
    assert set(NAMES) - plain <= set(dialects.ALL) <= set(NAMES)


def test_it_is_detected(dialect_bench):
    assert f"is healthy ({dialect_bench.dialect})" in dialect_bench.daemon.log


@pytest.mark.parametrize("end, reason, extra", [("eos", "eos_token", 1), ("length", "length", 0)])
def test_text_finish_reason_and_usage(server, link, end, reason, extra):
    text = "Naïve 🦙 漢字 <|im"
    server.script = always(text, End(end))
    reply = link.send(job())
    assert (reply.text, reply.last["finish_reason"]) == (text, reason)
    cached = {"cached_tokens": dialects.CACHED_TOKENS} if server.dialect.reports_cache else {}
    assert reply.last["usage"] == cached | {
        "prompt_tokens": len(server.calls[0].prompt_ids),
        "completion_tokens": len(list(server.pieces(text))) + extra,
    }


def test_an_answer_that_was_cut_at_its_limit_is_not_called_finished():
    last = {"token": {"id": 827, "text": " two"}, "details": {"finish_reason": "eos_token"}}
    with bench("tgi") as running:
        running.server.script = always("One", dialects.event(last))
        reply = running.connect().ask(sampling={"max_new_tokens": 2})
        assert (reply.text, reply.last["finish_reason"]) == ("One two", "length")


def test_a_stop_inside_a_token_aborts_the_generation(server, link):
    server.script = always("It is unbelievable", FOREVER)
    reply = link.send(job(stop=["liev"]))
    assert (reply.text, reply.last["finish_reason"]) == ("It is unbe", "stop_sequence")
    wait_until(lambda: server.calls[0].was_aborted)


def test_a_special_token_stops_the_answer_and_any_other_is_hidden(server, link):
    server.script = always("One<repo_name> two<|im_start|>user", FOREVER)
    assert link.send(job()).text == "One two"


def test_sampling_and_seed(server, link):
    assert link.send(job(sampling=SAMPLING)).text == GREETING
    expected = {"temperature": 0.7, "top_p": 0.9, "seed": server.dialect.seed}
    expected |= server.dialect.needed
    assert expected.items() <= sent_parameters(server).items()
    assert server.calls[0].max_tokens == 33


def test_unset_sampling_is_not_sent(server, link):
    assert link.send(job()).text == GREETING
    sampling = {*SAMPLING, *OPTIONAL_SAMPLING, *server.dialect.takes.values()} - {"max_new_tokens"}
    assert not sent_parameters(server).keys() & {*sampling, "samplers", "repeat_last_n"}


def test_open_assistant_gets_none_of_the_servers_defaults(server, link):
    assert link.send(work("Hi")).text == GREETING
    sent = sent_parameters(server)
    assert {name: sent.get(name) for name in server.dialect.neutral} == server.dialect.neutral
    assert sent["temperature"] == 1


def test_a_neutral_value_is_never_refused(link):
    neutral = {"top_k": 0, "typical_p": 1, "min_p": 0, "presence_penalty": 0}
    assert link.send(job(sampling=neutral)).text == GREETING


def test_no_seed_is_mistaken_for_a_random_one(server, link):
    assert link.send(job(sampling={"seed": 2**64 - 1})).text
    assert sent_parameters(server)["seed"] not in (-1, 2**32 - 1)


def test_greedy_switches_every_sampler_off(server, link):
    assert link.send(job(sampling={"temperature": 0, "top_k": 5, "top_p": 0.5})).text
    sent = sent_parameters(server)
    assert not sent.get("temperature") and not sent.get("do_sample")
    assert sent.get("top_k", 0) <= 0 and sent.get("top_p", 1) == 1


@pytest.mark.parametrize("name, value", OPTIONAL_SAMPLING.items())
def test_sampling_is_passed_on_or_refused_by_name(server, link, name, value):
    reply = link.send(job(sampling={name: value, "max_new_tokens": 33}))
    if name not in server.dialect.takes:
        assert (reply.last["param"], server.calls) == (name, [])
        return
    spellings = {"logit_bias": [value, [[198, -100]]], "ignore_eos": [True, 33]}
    assert reply.text == GREETING
    assert sent_parameters(server)[server.dialect.takes[name]] in spellings.get(name, [value])


def test_what_the_server_lacks_is_left_out_for_open_assistant(link):
    assert link.send(work("Hi", sampling={"typical_p": 0.5})).text == GREETING


def test_a_prompt_of_token_ids_passes_untouched_or_is_refused(server, link):
    ids = [88, 89, 90]  # "hij", which a tokenizer would split otherwise.
    reply = link.send(job(messages=[], prompt_ids=ids))
    if server.dialect.takes_ids:
        assert (reply.text, server.calls[0].body["prompt"]) == (GREETING, ids)
    else:
        assert (reply.last["param"], server.calls) == ("prompt", [])


@pytest.mark.parametrize("echo, answer", [("first", [" on", " it"]), ("only", [])])
def test_the_prompts_log_probabilities_are_given_or_refused(server, link, echo, answer):
    server.script = always(" on it", End("length"))
    reply = link.send(job(prompt="The cat sat", echo=echo, top_logprobs=1))
    if not server.dialect.has_echo:
        assert reply.last["param"] in ("echo", "logprobs")
        return
    assert reply.text == "The cat sat" + "".join(answer)
    entries = [entry for frame in reply.of_type("token") for entry in frame.get("logprobs", ())]
    assert [entry["token"] for entry in entries] == ["The", " cat", " sat", *answer]
    assert [entry["logprob"] for entry in entries[:2]] == [None, dialects.LOGPROB]


def test_log_probabilities(server, link):
    server.script = always("One two", End("length"))
    reply = link.send(job(top_logprobs=1))
    if not server.dialect.has_logprobs:
        assert reply.last["param"] == "logprobs"
        return
    assert reply.text == "One two"
    assert [frame["logprobs"] for frame in reply.of_type("token")] == [
        [{"token": token, "logprob": dialects.LOGPROB, "top": [[token, dialects.LOGPROB]]}]
        for token in ("One", " two")
    ]


def test_a_refusal_is_reported_at_once_in_the_servers_words(server, link):
    server.script = always(Http(400, {"error": {"message": "that is too odd"}}))
    reply = link.send(job())
    assert "that is too odd" in reply.error and "odd" not in reply.last["cause"]
    assert (reply.code, len(server.calls)) == ("refused", 1)


@pytest.mark.parametrize(
    "fault",
    [[DROP], [], [{"error": {"message": "boom", "code": 500}}], [b"data: <html>\n\n"]],
    ids=["cut", "no finish", "error", "garbage"],
)
def test_an_interrupted_answer_is_continued_and_stops_carry_across_the_seam(server, link, fault):
    fault = [server.dialect.frame(step) if isinstance(step, dict) else step for step in fault]
    server.script = in_turn(["One two ST", *fault], ["OP three", End()])
    fields = {"stop": ["STOP"], "sampling": {"max_new_tokens": 50}}
    cut = link.send(job(**fields))
    assert cut.code == "server_error"
    rest = link.send(job(**fields, resume=cut.resume, dispatch={"is_retry": True}))
    assert cut.streamed + rest.text == "One two "
    first, second = server.calls
    assert (second.prompt, second.max_tokens) == (first.prompt + "One two ST", 47)


def test_connections_are_reused_where_the_server_allows(server, link):
    assert [link.send(job()).text for _ in range(8)] == [GREETING] * 8
    connections = len({call.client_port for call in server.calls})
    assert connections <= 3 if server.dialect.keeps_connections else connections == 8


@pytest.mark.parametrize("dialect", dialects.ALL)
def test_a_sentencepiece_model_gets_one_bos_and_keeps_its_spaces(dialect, tmp_path):
    tokenizer = llama_like_tokenizer()
    folder = save_model(tmp_path, tokenizer, templates.STRICT, bos_token="<s>", eos_token="</s>")
    with bench(dialect, tokenizer) as running:
        running.server.script = always("one two 🦙 three", End())
        assert running.connect(MODEL_ID=folder).ask().text == "one two 🦙 three"
        ids = running.server.calls[0].prompt_ids
        assert (ids[0], ids.count(1)) == (1, 1)
