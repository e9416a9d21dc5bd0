import json
import threading
from pathlib import Path

import pytest

from tests.clients.commands import let_run_until, press_ctrl_c, started
from tests.clients.fake_server import MODEL, Refuse, Say, echo, question_of
from tests.support.coordinator import PATIENCE
from worker.runtime import golden
from worker.runtime.golden import Case

GOLDEN, PROMPTS = Path("golden.json"), Path("prompts.txt")
WITH_PROMPTS = "--prompt_txt", PROMPTS


@pytest.fixture
def command(run, server):
    PROMPTS.write_text("A\nB\n")
    return ["verify", "--url", server.url, "--golden_json", GOLDEN]


@pytest.fixture
def verify(run, command):
    return lambda *flags: run(*command, *flags)


def expect(*answers):
    """A golden file as other tools write it."""
    GOLDEN.write_text(json.dumps([{"output_prompt": [answer], "other": 1} for answer in answers]))


@pytest.mark.parametrize(
    ("a", "b", "score"),
    [
        ("", " \n", 1),
        ("a", "", 0),
        ("a b\nc", "c  b a", 1),
        ("a b", "A b", 1 / 3),
        ("a a a b", "a b", 1 / 2),
    ],
)
def test_similarity(a, b, score):
    assert golden.similarity(a, b) == golden.similarity(b, a) == score


def test_prompts_are_greedy_chats_that_run_together_with_their_line_feeds(verify, server):
    both = threading.Barrier(2, timeout=PATIENCE)

    def reply(body):
        both.wait()
        return echo(body)

    server.reply = reply
    expect("Re: A", "Re: B")
    code, printed, _ = verify(*WITH_PROMPTS)
    assert (code, printed) == (0, "PASS: mean similarity 1.0000 over 2 prompts, threshold 0.97\n")
    fields = {"model": MODEL, "temperature": 0, "max_tokens": 4096}
    assert sorted(server.bodies, key=question_of) == [
        fields | {"messages": [{"role": "user", "content": prompt}]} for prompt in ("A\n", "B\n")
    ]


def test_a_low_mean_fails_and_shows_the_difference_as_text(verify, server):
    server.reply = lambda body: Say("Re: B \x1b[2J x") if "B" in question_of(body) else echo(body)
    expect("Re: A", "Re: B")
    code, printed, _ = verify(*WITH_PROMPTS)
    assert code == 1
    assert printed.splitlines() == [
        "Prompt 2 scores 0.5000: B",
        "  golden: Re: B",
        "  now:    Re: B \\x1b[2J x",
        "FAIL: mean similarity 0.7500 over 2 prompts, threshold 0.97",
    ]
    assert verify(*WITH_PROMPTS, "--threshold", 0.75).code == 0


def test_too_few_entries_is_an_error_unless_fewer_prompts_are_asked(verify, server):
    expect("Re: A")
    code, _, said = verify(*WITH_PROMPTS)
    assert (code, "too few entries: 1 for 2" in said, server.bodies) == (2, True, [])
    assert verify(*WITH_PROMPTS, "--num-input-prompt", 1).code == 0


@pytest.mark.parametrize("answers", [["Re: A", "Re: B"], ["Re: A", "to the blank line", "Re: B"]])
def test_a_blank_line_shifts_no_answer(verify, answers):
    PROMPTS.write_text("A\r\n\r\nB", encoding="utf-16")
    expect(*answers)
    assert verify(*WITH_PROMPTS).code == 0


def test_a_recorded_file_holds_all_that_a_check_needs(verify, server):
    assert verify(*WITH_PROMPTS, "--record", "--max_seq_len", 9).code == 0
    cases = [Case("A\n", "Re: A\n", 9), Case("B\n", "Re: B\n", 9)]
    assert golden.read_recorded(GOLDEN) == cases
    assert (verify().code, server.bodies[-1]["max_tokens"]) == (0, 9)
    PROMPTS.write_text("A\nC\n")
    assert "Prompt 2 of prompts.txt is not the one recorded" in verify(*WITH_PROMPTS).err


def test_a_limit_beyond_the_context_is_left_to_the_server(verify, server):
    refusal = Refuse(400, "The maximum context length is 2048 tokens")
    server.reply = lambda body: refusal if "max_tokens" in body else echo(body)
    expect("Re: A", "Re: B")
    assert verify(*WITH_PROMPTS).code == 0


def test_a_failed_prompt_fails_the_run_and_spares_the_old_file(verify, server):
    expect("old")
    before = GOLDEN.read_text()
    server.script(B=[Refuse(503), Refuse(400, "bad")])
    code, _, said = verify(*WITH_PROMPTS, "--record")
    assert (code, GOLDEN.read_text()) == (1, before)
    assert "Prompt 2 failed: HTTP 400: bad" in said


def test_ctrl_c_records_nothing(command, server):
    server.stall_on("B")
    with started(*command, *WITH_PROMPTS, "--record") as process:
        let_run_until(process, lambda: "B\n" in server.questions)
        press_ctrl_c(process)
    assert not GOLDEN.exists()


@pytest.mark.parametrize(
    ("content", "flags", "complaint"),
    [
        ("[]", WITH_PROMPTS, "holds no golden answers"),
        ('[{"output_prompt": []}]', WITH_PROMPTS, "entry 1"),
        ('[{"output_prompt": ["A"]}]', [], "Pass --prompt_txt"),
        ("[]", ["--record"], "needs --prompt_txt"),
        ("[]", ["--record", "--prompt_txt", GOLDEN], "is an input too"),
    ],
)
def test_bad_files_are_named(verify, content, flags, complaint):
    GOLDEN.write_text(content)
    code, _, said = verify(*flags)
    assert (code, complaint in said) == (2, True)
