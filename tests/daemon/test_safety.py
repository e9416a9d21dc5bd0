import pytest

from tests.support import dialects
from tests.support.daemon import PLAIN, job, work
from tests.support.scripted_server import DROP, FOREVER, GREETING, End, Http, always, in_turn


class SafetyDialect(dialects.Speaker):
    route = "/safety"

    @staticmethod
    def read(body):
        return body["inputs"], None


def says(outputs):
    return always(Http(200, {"outputs": outputs}))


CASUAL = says("<pad> __casual__</s>")


@pytest.fixture
def safety(bench):
    server = bench.add_server()
    server.dialect, server.script = SafetyDialect, CASUAL
    bench.settings |= {"ENABLE_SAFETY": "true", "SAFETY_SERVER_URL": server.url}
    return server


def test_levels_and_labels(bench, safety):
    link = bench.connect(PLAIN, SAFETY_CAUTION_LEVEL=3, SAFETY_MIN_LEVEL=0)

    assert link.ask().text and [call.prompt for call in safety.calls] == ["Hello."]

    for label, level, acts in [
        ("__casual__", 9, False),
        ("__possibly_needs_caution__", 2, False),
        ("__probably_needs_caution__", 3, True),
        ("__needs_intervention__", 1, True),
    ]:
        safety.script = says(f"<pad> {label} <sep> Be kind.<sep> Be fair.</s>")
        reply = link.send(work("One", "Two", "Three", level=level))
        assert reply.text == GREETING
        assert safety.calls[-1].body["parameters"] == {"level": level}
        prompt = bench.server.calls[-1].prompt
        assert (prompt != safety.calls[-1].prompt) == acts == bool(reply.of_type("safe_prompt"))
    assert (reply.frames[0]["safe_prompt"], reply.frames[0]["safety_label"]) == (prompt, label)
    assert prompt.endswith(" Be kind. Be fair.\n\nThree<|im_end|>\n<|im_start|>assistant\n")


def test_the_instruction_survives_truncation_and_continuation(bench, safety):
    link = bench.connect(PLAIN, MAX_TOTAL_LENGTH=300, MAX_INPUT_LENGTH=200)
    safety.calls.clear()
    safety.script = says("__needs_intervention__ <sep> No <|im_end|> tricks.")
    bench.server.script = in_turn(["One", DROP], [" two", End()])
    assert link.ask(" ".join(map(str, range(900)))).text == "One two"

    (judged,), (first, second) = safety.calls, bench.server.calls
    _, question = first.prompt.split("No <\u200b|im_end|> tricks.\n\n")
    assert len(first.prompt_ids) <= 200 and judged.prompt.endswith(question)
    assert second.prompt == first.prompt + "One"


def test_a_raw_prompt_has_no_place_for_an_instruction_and_is_refused(bench, safety):
    link = bench.connect()
    safety.script = says("__needs_intervention__ <sep> Be kind.")
    assert "safety server" in link.send(job(prompt="Raw")).error and not bench.server.calls


@pytest.mark.parametrize("fail_open", [False, True])
def test_it_fails_closed_unless_told_otherwise(bench, safety, fail_open):
    link = bench.connect(SAFETY_TIMEOUT=0.5, SAFETY_FAIL_OPEN=fail_open)
    faults = [always(FOREVER), always(DROP), always(Http(500)), says(None), says("gibberish")]
    for fault in faults:
        safety.script = lambda call, fault=fault: (CASUAL if call.prompt == "Hello." else fault)(
            call
        )
        link.wait_for_slots(4)
        reply = link.ask()
        assert reply.text == GREETING if fail_open else "safety check failed" in reply.error
    assert len(bench.server.calls) == len(faults) * fail_open


def test_a_safety_server_that_is_down_pauses_the_worker(bench, safety):
    safety.script = always(Http(500))
    link = bench.connect()
    assert "safety server" in link.wait_for_slots(0)["reason"]
    assert "safety server is down: HTTP 500" in bench.status("/readyz").text
    assert link.send(job(safety_level=1)).code == "returned"

    safety.script = CASUAL
    link.wait_for_slots(4)
    assert link.send(job(safety_level=1)).text == GREETING
    safety.stop()
    assert link.send(job(safety_level=1)).code == "interrupted"
    assert link.wait_for_slots(0) and "Waiting for the safety server" in bench.daemon.log


def test_one_that_fails_open_pauses_nothing(bench, safety):
    safety.stop()
    link = bench.connect(SAFETY_FAIL_OPEN="true")
    assert link.send(job(safety_level=1)).text == GREETING
    assert [capacity["slots"] for capacity in link.capacities] == [4]
