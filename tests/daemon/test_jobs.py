"""What only our own coordinator asks for."""

import pytest

from tests.support.coordinator import wait_until
from tests.support.daemon import job
from tests.support.scripted_server import FOREVER, GREETING, End, always, in_turn

SETTINGS = {"MAX_PARALLEL_REQUESTS": 1}


@pytest.fixture
def link(linked):
    return linked.link


@pytest.mark.parametrize("so_far", ["", "One"], ids=["prefill", "mid-answer"])
def test_cancel_reaches_the_server_and_frees_the_slot(linked, link, so_far):
    linked.server.script = in_turn([so_far, FOREVER], [GREETING, End()])
    running, held, waiting = (link.send(job()) for _ in range(3))
    wait_until(lambda: linked.server.calls and running.streamed == so_far)
    for reply in (held, running, running):
        link.send({"id": reply.id, "request_type": "cancel"})
    assert waiting.text == GREETING
    assert (running.code, held.code) == ("cancelled", "cancelled")
    wait_until(lambda: linked.server.calls[0].was_aborted)


def test_a_hand_over_is_replayed_silently_and_continued(linked, link):
    linked.server.script = always("nk>Four", End())
    resume = {"raw": "<think>Hm.</thi", "tokens": 6}
    reply = link.send(job(resume=resume, sampling={"max_new_tokens": 20}))
    assert reply.text == "Four" and not [f for f in reply.frames if "reasoning" in f]
    (call,) = linked.server.calls
    assert call.prompt.endswith("assistant\n<think>Hm.</thi") and call.max_tokens == 14
    assert (
        reply.last["usage"]["completion_tokens"]
        == 6 + len(list(linked.server.pieces("nk>Four"))) + 1
    )
    timings = reply.last["timings"]
    assert 0 <= timings["wait_ms"] <= timings["first_token_ms"] <= timings["total_ms"]


def test_a_thinking_budget_closes_the_thinking_and_goes_on_to_the_answer(linked, link):
    linked.server.script = in_turn(["<think>" + " hm" * 50, FOREVER], ["Four", End()])
    reply = link.send(job(max_thinking_tokens=9))
    assert reply.text == "Four"
    first, second = linked.server.calls
    thought = second.prompt.removeprefix(first.prompt).removesuffix("\n</think>\n\n")
    assert len(list(linked.server.pieces(thought))) == 9
    assert "".join(f.get("reasoning", "") for f in reply.frames) == thought[7:].strip()
