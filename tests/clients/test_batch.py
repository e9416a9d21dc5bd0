"""What `batch` asks, writes and counts as a failure."""

import gzip
import json
import threading
from pathlib import Path

import pytest

from tests.clients.commands import asking, ids_in, read_jsonl, started, write_jsonl
from tests.clients.fake_server import MODEL, HangUp, Refuse, Say, echo
from tests.support.coordinator import PATIENCE
from tests.support.templates import STRICT
from tests.support.vocabularies import llama_like_tokenizer, save_model
from worker.clients.batch import main

FAILURES = "out.jsonl.failures"


def turns(**contents):
    return [{"role": role, "content": content} for role, content in contents.items()]


def failures():
    return [(f["conversation_id"], f["retryable"], f["error_type"]) for f in read_jsonl(FAILURES)]


@pytest.mark.parametrize("key", ["conversations", "messages"])
@pytest.mark.parametrize(
    ("fields", "roles"),
    [
        (("from", "value"), ["System", "HUMAN", "gpt", "human", "GPT"]),
        (("role", "content"), ["system", "User", "Assistant", "user", "assistant"]),
    ],
)
def test_each_user_turn_is_answered_with_the_new_history(batch, server, key, fields, roles):
    said = zip(roles, ["S", "A", "old", "B", "old"], strict=True)
    write_jsonl("in.jsonl", [{key: [dict(zip(fields, turn, strict=True)) for turn in said]}])
    assert batch("--output_path", "new/folder/out.jsonl").code == 0
    expected = turns(system="S", user="A", assistant="Re: A") + turns(user="B", assistant="Re: B")
    assert read_jsonl("new/folder/out.jsonl") == [{"conversation_id": 0, "conversations": expected}]
    assert [body["messages"] for body in server.bodies] == [expected[:2], expected[:4]]


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ([], {"model": MODEL, "temperature": 0, "max_tokens": 2048}),
        (
            ["--model", "a_b", "--temperature=0.5", "--max-tokens", 0, '--extra_body={"top_k": 2}'],
            {"model": "a_b", "temperature": 0.5, "top_k": 2},
        ),
    ],
)
def test_the_request(batch, server, flags, fields):
    write_jsonl("in.jsonl", [asking("A")])
    batch("--api_key", "secret", *flags)
    assert server.bodies == [fields | {"messages": turns(user="A")}]
    assert server.authorization == "Bearer secret"


@pytest.mark.parametrize(
    ("flags", "priority"), [([], "low"), (["--extra_body", '{"priority": "normal"}'], "normal")]
)
def test_it_gives_way_where_the_server_has_priorities(batch, server, flags, priority):
    server.listing["extensions"] = ["truncate", "priority"]
    write_jsonl("in.jsonl", [asking("A")])
    batch("--model", MODEL, *flags)
    assert server.bodies[0]["priority"] == priority


def test_a_row_that_must_not_be_retried_is_rejected_and_the_rest_run(batch, server):
    server.script(A=[Refuse(502, headers={"x-should-retry": "false"})])
    write_jsonl("in.jsonl", [asking("A"), asking("B")])
    assert batch().code == 0
    assert (sorted(server.questions), ids_in("out.jsonl")) == (["A", "B"], [1])
    assert failures() == [(0, False, "http_502")]


def test_rows_run_together(batch, server):
    everyone = threading.Barrier(8, timeout=PATIENCE)

    def reply(body):
        everyone.wait()
        return echo(body)

    server.reply = reply
    write_jsonl("in.jsonl", [asking("A")] * 16)
    batch("--num_threads", 8, "--retries", 0)
    assert ids_in("out.jsonl") == list(range(16))


def test_a_system_prompt_overrides_with_one_warning(batch, server):
    write_jsonl("in.jsonl", [{"messages": turns(system="old", user="A")}] * 2 + [asking("A")])
    assert batch("--system_prompt", "Be", "brief.").err.count("Warning") == 1
    assert [body["messages"] for body in server.bodies] == [turns(system="Be brief.", user="A")] * 3


@pytest.mark.parametrize(
    ("column", "message", "flags", "sent"),
    [
        ("S", {}, [], {"system": "S"}),
        ("S", {"system": "S"}, [], {"system": "S"}),
        ("S", {"system": "T"}, [], {"system": "S\n\nT"}),
        ("S", {"system": "T"}, ["--system_prompt", "U"], {"system": "U"}),
        ("", {"system": "T"}, [], {"system": "T"}),
        (None, {}, [], {}),
    ],
)
def test_a_system_column_is_the_system_message(batch, server, column, message, flags, sent):
    write_jsonl("in.jsonl", [{"system": column, "messages": turns(**message, user="A")}])
    batch(*flags)
    assert server.bodies[0]["messages"] == turns(**sent, user="A")
    assert read_jsonl("out.jsonl")[0]["conversations"][:-1] == turns(**sent, user="A")


def test_a_rows_id_is_carried_into_an_output_that_resumes(batch, server):
    server.script(B=[Say("so so", "length")])
    rows = [asking("A") | {"id": 0}, asking("B") | {"id": "b"}, asking() | {"id": "b"}, asking("C")]
    write_jsonl("in.jsonl", rows)
    for _ in range(2):
        assert batch("--log_empty_conversations").code == 0
        assert [line.get("id", "none") for line in read_jsonl("out.jsonl")[:-1]] == [
            0,
            "b",
            "b",
            "none",
        ]
    assert server.questions == ["A", "B", "C"]


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        (["--chat", "false", "--max_tokens", 0], True),
        (["--chat", "false", "--max_tokens", 0, "--extra_body", '{"max_tokens": 99}'], False),
        (["--chat", "false"], False),
        (["--max_tokens", 0], False),
    ],
)
def test_a_raw_completion_without_a_limit_gets_a_warning(batch, monkeypatch, flags, warns):
    monkeypatch.setattr("worker.clients.batch.raw_prompts.RawPromptRenderer", lambda *_: None)
    write_jsonl("in.jsonl", [asking("A")])
    assert ("16 tokens" in batch(*flags).err) == warns


def test_a_compressed_input_is_refused(batch):
    Path("in.jsonl").write_bytes(gzip.compress(json.dumps(asking("A")).encode()))
    code, _, said = batch()
    assert (code, "not compressed" in said, Path("out.jsonl").exists()) == (2, True, False)


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_answers_are_stripped_and_keep_their_reasoning(batch, server, name):
    server.script(A=[Say("\n é\u2028\x1b. ", message={name: "Hmm."})])
    write_jsonl("in.jsonl", [asking("A")])
    batch()
    [line] = read_jsonl("out.jsonl")
    answer = {"role": "assistant", "content": "é\u2028\x1b.", "reasoning_content": "Hmm."}
    assert line["conversations"][1] == answer


@pytest.mark.parametrize(
    ("finish", "stop"), [("length", None), ("repetition", None), ("stop", "repetition_detected")]
)
def test_a_cut_answer_ends_its_conversation(batch, server, finish, stop):
    server.script(A=[Say("so so", finish, stop)])
    write_jsonl("in.jsonl", [asking("A", "B")])
    batch()
    line = {"conversation_id": 0, "conversations": turns(user="A", assistant="so so")}
    ending = {"truncated": True, "finish_reason": finish, "stop_reason": stop}
    assert read_jsonl("out.jsonl") == [line | ending]


def test_a_conversation_without_an_answer_is_logged_on_request(batch):
    write_jsonl("in.jsonl", [{"messages": []}, {"messages": turns(system="S", assistant="old")}])
    assert batch("--fail_on_error").code == 0
    assert read_jsonl("out.jsonl") == []
    batch("--log_empty_conversations")
    expected = [{"conversation_id": 0}, {"conversation_id": 1}, {"finished": True}]
    assert read_jsonl("out.jsonl") == expected


def test_chat_false_completes_the_rendered_first_turn(batch_command, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = save_model(tmp_path / "model", llama_like_tokenizer(), STRICT, bos_token="<s>")
    server.reply = lambda _: Say(" Yes. ")
    write_jsonl("in.jsonl", [asking("A", "B"), {"messages": turns(system="S", user="A")}])
    with started(*batch_command, "--chat", "false", "--model", model) as process:
        _, said = process.communicate()
    assert process.returncode == 0, said
    assert server.questions == ["[INST] A [/INST]"]  # The server adds the BOS.
    assert read_jsonl("out.jsonl") == [{"conversation_id": 0, "text": "<s>[INST] A [/INST]Yes."}]
    assert failures() == [(1, False, "template_error")]


@pytest.mark.parametrize(
    ("line", "error_type"),
    [
        ('{"messages": [', "malformed_row"),
        ("7", "malformed_row"),
        ('{"text": "A"}', "malformed_row"),
        ('{"messages": [{"role": "user"}]}', "malformed_row"),
        ('{"messages": [{"role": "user", "content": 7}]}', "malformed_row"),
        ('{"messages": [{"role": "narrator", "content": "A"}]}', "unknown_role"),
        ('{"messages": [{"role": "tool", "content": "A"}]}', "tool_call"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "tool_call"),
    ],
)
def test_a_bad_row_is_rejected_with_its_line_and_the_rest_run(batch, line, error_type):
    good = json.dumps(asking("A"))
    Path("in.jsonl").write_text(f"{good}\n\n{line}\n{good}\n")
    assert batch().code == 0
    assert (ids_in("out.jsonl"), failures()) == ([0, 2], [(1, False, error_type)])
    assert read_jsonl(FAILURES)[0]["error"].startswith("line 3")


@pytest.mark.parametrize(
    ("reply", "error_type"),
    [
        (Refuse(400), "http_400"),
        (Refuse(422), "http_422"),
        (Say(" "), "empty_answer"),
        (Say(None, message={"tool_calls": [{}]}), "tool_call"),
        (Say("Half", "content_filter"), "content_filter"),
    ],
)
def test_a_rejection_is_tried_again_only_on_request(batch, server, reply, error_type):
    server.script(A=[reply])
    write_jsonl("in.jsonl", [asking("A"), asking("B")])
    assert (batch().code, batch("--fail_on_error").code) == (0, 1)
    assert (server.questions, failures()) == (["A", "B"], [(0, False, error_type)])
    assert batch("--retry_failed", "--fail_on_error").code == 0
    assert (ids_in("out.jsonl"), Path(FAILURES).exists()) == ([0, 1], False)


@pytest.mark.parametrize(
    ("reply", "error_type"),
    [
        *((Refuse(status), f"http_{status}") for status in (408, 409, 429, 500, 503)),
        (HangUp(), "connection_error"),
        (Say(""), "empty_answer"),
        (Say("Half", "abort"), "generation_failed"),
    ],
)
def test_a_passing_failure_is_tried_again_now_and_on_resume(batch, server, reply, error_type):
    server.script(A=[reply] * 3)
    write_jsonl("in.jsonl", [asking("A")])
    flags = "--retries", 1, "--temperature", 1, "--fail_on_error"
    assert (batch(*flags).code, failures()) == (1, [(0, True, error_type)])
    assert (batch(*flags).code, ids_in("out.jsonl"), len(server.bodies)) == (0, [0], 4)


def test_waits_grow_and_heed_retry_after(batch, server, waits):
    server.script(A=[Refuse(503)] * 3 + [Refuse(429, headers={"Retry-After": "30"})])
    write_jsonl("in.jsonl", [asking("A")])
    batch()
    assert 0 < waits[0] < waits[1] < waits[2] < 30 < waits[3]


def test_a_request_has_a_deadline(batch, server):
    server.stall_on("A")
    write_jsonl("in.jsonl", [asking("A")])
    batch("--request_timeout", 0.05, "--retries", 0, "--model", MODEL)
    assert failures() == [(0, True, "timeout")]


@pytest.mark.parametrize("status", [401, 404])
def test_any_other_refusal_stops_the_run(batch, server, status):
    server.script(B=[Refuse(status, "no \x1b[2J")])
    write_jsonl("in.jsonl", map(asking, "ABC"))
    code, _, said = batch("--log_empty_conversations")
    assert (code, server.questions, len(read_jsonl("out.jsonl"))) == (1, ["A", "B"], 1)
    assert f"Conversation 1 stopped the run: HTTP {status}: no \\x1b[2J" in said


def test_a_dead_server_stops_the_run(batch, server, monkeypatch):
    monkeypatch.setattr(main, "_UNREACHED_IN_A_ROW", 2)
    server.script(A=[HangUp()], C=[HangUp()], D=[HangUp()])
    write_jsonl("in.jsonl", map(asking, "ABCDE"))
    assert (batch("--retries", 0).code, server.questions) == (1, list("ABCD"))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--data_path", "missing"], "Cannot read missing"),
        (["--output_path", "in.jsonl"], "is an input too"),
        (["--output_path", "."], "must be a file"),
        (["--extra_body", "[]"], "expected a JSON object"),
        (["--extra_body", '{"stream": true}'], "cannot set stream"),
        (["--num_threads", 0], "expected a whole number"),
        (["--temperature", "nan"], "expected a number"),
        (["--chat", "maybe"], "expected true or false"),
    ],
)
def test_a_bad_flag_is_named_before_any_request(batch, server, flags, complaint):
    write_jsonl("in.jsonl", [asking("A")])
    code, _, said = batch(*flags)
    assert (code, complaint in said, server.bodies) == (2, True, [])
    assert read_jsonl("in.jsonl") == [asking("A")]
