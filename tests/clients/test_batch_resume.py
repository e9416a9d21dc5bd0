"""However `batch` was stopped, a rerun gives each id exactly once."""

import random
from pathlib import Path

import pytest

from tests.clients.commands import (
    asking,
    ids_in,
    let_run_until,
    press_ctrl_c,
    read_jsonl,
    started,
    write_jsonl,
)
from tests.clients.fake_server import Refuse, echo, question_of

OUTPUT, FAILURES = Path("out.jsonl"), Path("out.jsonl.failures")


def test_each_id_appears_once_after_many_kills(batch, batch_command, server):
    kills, size, rejected = 8, 400, range(3, 400, 10)
    chance = random.Random(0)

    def reply(body):
        if int(question_of(body)) in rejected:
            return Refuse(400)
        if len(server.bodies) > allowed:
            server.closing.wait()  # So that no run can finish before it is killed.
        return Refuse(503) if chance.random() < 0.1 else echo(body)

    server.reply = reply
    write_jsonl("in.jsonl", [asking(str(number)) for number in range(size)])
    flags = "--num_threads", 8, "--retries", 0, "--log_empty_conversations"
    for kill in range(kills):
        allowed = len(server.bodies) + 40
        with started(*batch_command, *flags) as process:
            let_run_until(process, lambda enough=allowed - 25: len(server.bodies) >= enough)
        # A kill seldom lands within a write, so leave what one would.
        torn = [OUTPUT, FAILURES][kill % 2]
        if torn.exists():
            torn.write_bytes(torn.read_bytes()[: -chance.randint(1, 60)])
    assert 0 < OUTPUT.read_text().count("\n") < size - len(rejected)

    allowed = float("inf")
    assert batch(*flags, "--retries", 20).code == 0
    *lines, last = read_jsonl(OUTPUT)
    assert last == {"finished": True}
    answers = [(line["conversation_id"], line["conversations"][1]["content"]) for line in lines]
    assert sorted(answers) == [(n, f"Re: {n}") for n in range(size) if n not in rejected]
    assert ids_in(FAILURES) == list(rejected)


def test_ctrl_c_keeps_what_is_done_without_waiting_for_the_rest(batch, batch_command, server):
    server.stall_on("B")
    write_jsonl("in.jsonl", map(asking, "ABC"))
    with started(*batch_command) as process:
        let_run_until(process, lambda: "B" in server.questions)
        assert "1 of 3" in press_ctrl_c(process)
    server.reply = echo
    batch()
    assert (ids_in(OUTPUT), server.questions) == ([0, 1, 2], list("ABBC"))


def test_one_run_at_a_time_holds_an_output(batch, batch_command, server):
    server.stall_on("A")
    write_jsonl("in.jsonl", [asking("A")])
    with started(*batch_command) as process:
        let_run_until(process, lambda: server.bodies)
        code, _, said = batch()
    assert (code, "Another run" in said, len(server.bodies)) == (1, True, 1)


def test_a_changed_input_is_refused(batch):
    write_jsonl("in.jsonl", map(asking, "AB"))
    batch()
    before = OUTPUT.read_bytes()
    write_jsonl("in.jsonl", map(asking, "BA"))
    code, _, said = batch()
    assert (code, "the input changed" in said, OUTPUT.read_bytes()) == (2, True, before)


def test_an_input_that_changes_during_the_run_stops_it(batch, server):
    def reply(body):
        write_jsonl("in.jsonl", map(asking, "XYZ"))
        return echo(body)

    server.reply = reply
    write_jsonl("in.jsonl", map(asking, "AB"))
    code, _, said = batch()
    assert (code, "changed during the run" in said, server.questions) == (1, True, ["A"])


@pytest.mark.parametrize("first_row", [asking("A"), {}])
def test_failures_go_with_an_output_that_is_deleted_or_empty(batch, first_row):
    write_jsonl("in.jsonl", [first_row, {}])
    batch()
    if read_jsonl(OUTPUT):
        OUTPUT.unlink()
    write_jsonl("in.jsonl", map(asking, "AB"))
    assert (batch("--fail_on_error").code, ids_in(OUTPUT)) == (0, [0, 1])


def test_the_files_of_another_program_are_resumed(batch, server):
    write_jsonl("in.jsonl", map(asking, "ABC"))
    write_jsonl(OUTPUT, [{"conversation_id": 1, "conversations": []}])
    history = [(0, True), (1, False), (2, True), (2, False), (2, False)]
    write_jsonl(FAILURES, [{"conversation_id": n, "retryable": again} for n, again in history])
    batch()
    assert (server.questions, ids_in(OUTPUT), ids_in(FAILURES)) == (["A"], [0, 1], [2])


@pytest.mark.parametrize("content", ['{"conversation_id": 9}\n', '{"other": "data"}', "notes\n"])
def test_a_file_that_is_not_this_output_is_left_alone(batch, content):
    write_jsonl("in.jsonl", [asking("A")])
    OUTPUT.write_text(content)
    assert (batch().code, OUTPUT.read_text()) == (2, content)


def test_finished_comes_once_last_and_only_with_nothing_left_to_retry(batch, server):
    def marks(*flags):
        batch("--log_empty_conversations", "--retries", 0, *flags)
        return [line.get("conversation_id", "finished") for line in read_jsonl(OUTPUT)]

    server.script(A=[Refuse(503)], B=[Refuse(400)])
    write_jsonl("in.jsonl", map(asking, "AB"))
    assert marks() == []
    assert marks() == marks() == [0, "finished"]
    assert marks("--retry_failed") == marks("--retry_failed") == [0, 1, "finished"]


def test_finished_does_not_hide_rows_that_are_missing(batch, server):
    write_jsonl("in.jsonl", map(asking, "AB"))
    batch("--log_empty_conversations")
    write_jsonl(OUTPUT, read_jsonl(OUTPUT)[1:])  # The user deletes a bad answer,
    write_jsonl("in.jsonl", map(asking, "ABC"))  # and adds a row.
    Path("out.jsonl.origin").unlink()
    batch("--log_empty_conversations")
    assert [line.get("conversation_id") for line in read_jsonl(OUTPUT)] == [1, 0, 2, None]
