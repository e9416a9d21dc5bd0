import json
from contextlib import nullcontext
from unittest.mock import MagicMock

import gevent
import pytest
from websocket import ABNF
from websockets.protocol import Protocol, Side

from worker.daemon.outbox import Outbox
from worker.daemon.request import Request
from worker.engine.servers.rush import RUSH
from worker.protocol.job import GenerateJob, JobError
from worker.protocol.to_coordinator import (
    GeneratedText,
    Logprob,
    Progress,
    Started,
    Token,
    ToolCall,
)
from worker.protocol.to_worker import MAX_FRAME_BYTES, JobFrame


def linked_outbox(try_write=len, may_resume=False):
    outbox = Outbox()
    outbox.attach(try_write)
    outbox.start(may_resume)
    return outbox


def taken(outbox, written=b""):
    receiver = Protocol(Side.SERVER, max_size=None)
    receiver.receive_data(written + outbox.take())
    return [json.loads(bytes(frame.data)) for frame in receiver.events_received()]


def test_tokens_are_merged_only_while_the_writer_is_busy():
    outbox = linked_outbox()
    for text in "ab":
        outbox.put_token(Token("x", text, 7, -1.0))
    assert [(frame["text"], frame["token_id"]) for frame in taken(outbox)] == [("a", 7), ("b", 7)]

    outbox.put_token(Token("x", "c", 7, -1.0))
    outbox.put_token(Token("y", "d", 7, -1.0))
    outbox.put_token(Token("x", "e", -1, None, raw="e<", tokens=2))
    merged, other = taken(outbox)
    assert [merged[key] for key in ("text", "raw", "tokens", "token_id")] == ["ce", "ce<", 3, -1]
    assert other["text"] == "d"

    for text in "fg":
        outbox.put_token(Token("x", text, 7, -1.0, logprobs=(Logprob(text, -1.0),)))
    assert [frame["text"] for frame in taken(outbox)] == ["f", "g"]


def busy_outbox():
    outbox = linked_outbox()
    outbox.put(Progress("x"))
    outbox.take()
    return outbox


def test_merging_keeps_reasoning_and_text_apart_so_each_has_its_own_tokens():
    outbox = busy_outbox()
    for reasoning, text in [("a", ""), ("", "b"), ("c", ""), ("d", ""), ("", "e")]:
        outbox.put_token(Token("x", text, -1, None, reasoning))
    frames = [(f.get("reasoning", ""), f["text"], f.get("tokens", 1)) for f in taken(outbox)]
    assert frames == [("a", "", 1), ("", "b", 1), ("cd", "", 2), ("", "e", 1)]


def test_a_rush_merges_tokens_in_order_but_not_for_open_assistant(monkeypatch):
    ours, theirs = linked_outbox(may_resume=True), linked_outbox()
    for text, is_on in zip("abcde", [True, True, False, True, True], strict=True):
        monkeypatch.setattr(RUSH, "is_on", is_on)
        for outbox in (ours, theirs):
            outbox.put_token(Token("x", text, 7, -1.0))
    [batch] = taken(ours)
    assert [(f["text"], f.get("tokens", 1)) for f in batch] == [("ab", 2), ("c", 1), ("de", 2)]
    assert [(f["text"], f["token_id"]) for f in taken(theirs)] == [(text, 7) for text in "abcde"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *((field, "a" * 2**16) for field in ("text", "raw", "reasoning")),
        ("tool_calls", (ToolCall(0, "f", "a" * 2**16),)),
        ("logprobs", (Logprob("a", -1.0, [("b", -2.0)] * 20),) * 256),
    ],
    ids=["text", "raw", "reasoning", "tool_calls", "logprobs"],
)
def test_a_stream_waits_while_the_writer_is_far_behind(field, value):
    outbox = busy_outbox()

    def generate():
        for _ in range(20):
            token = Token("x", "", -1, None)
            setattr(token, field, value)
            outbox.put_token(token)

    stream = gevent.spawn(generate)
    gevent.sleep(0)
    assert not stream.dead
    outbox.take()
    stream.get(timeout=5)


def test_vectors_wait_for_room_and_a_killed_request_has_sent_none():
    outbox = busy_outbox()
    results = [GeneratedText(name, "", "eos_token", embeddings=[bytes(2**20)]) for name in "abc"]
    first, killed, last = [gevent.spawn(outbox.put_result, result) for result in results]
    gevent.sleep(0)
    assert [each.dead for each in (first, killed, last)] == [True, False, False]
    killed.kill()
    assert [frame["request_id"] for frame in taken(outbox)] == ["a"]
    assert [frame["request_id"] for frame in taken(outbox)] == ["c"]


def test_a_prompt_too_long_to_describe_fails_only_its_request():
    worker, outbox = MagicMock(), linked_outbox()
    worker.turn.return_value, worker.hardware.load.return_value = nullcontext(), None
    described = Started("x", 1, debug={"input_prompt": "a" * MAX_FRAME_BYTES})
    worker.pipeline.run.return_value = (frame for frame in [described])
    Request(JobFrame("x", GenerateJob()), worker, outbox).run()
    assert [frame["code"] for frame in taken(outbox)] == ["invalid_request"]


def test_a_frame_that_would_end_the_link_fails_only_its_request():
    outbox = busy_outbox()
    with pytest.raises(JobError, match="over 32 MiB"):
        outbox.put_token(Token("x", "", -1, None, logprobs=(Logprob("a" * MAX_FRAME_BYTES, 0),)))
    outbox.put_token(Token("y", "a", 7, -1.0))
    assert [frame["request_id"] for frame in taken(outbox)] == ["y"]


@pytest.mark.parametrize("room", [0, 50, 10**6])
def test_a_long_batch_leaves_before_the_writers_turn_and_stays_whole(room):
    offered = []

    def try_write(data):
        offered.append(data)
        return min(room, len(data))

    outbox, requests = linked_outbox(try_write), [str(number) for number in range(100)]
    for request in requests:
        outbox.put_token(Token(request, "a", 7, -1.0))
    written = b"".join(data[:room] for data in offered)
    assert offered and [frame["request_id"] for frame in taken(outbox, written)] == requests


@pytest.mark.parametrize("tokens", [1, 100])
def test_nothing_follows_the_closing_frame(tokens):
    wire = bytearray()
    outbox = linked_outbox(lambda data: wire.extend(data) or len(data))
    closing = ABNF.create_frame(b"\x03\xe8", ABNF.OPCODE_CLOSE)
    for _ in range(2):
        outbox.put_control(closing)
        for number in range(tokens):
            outbox.put_token(Token(str(number), "a", 7, -1.0))
        outbox.put_control(ABNF.create_frame(b"", ABNF.OPCODE_PING))
    wire += outbox.take()
    assert len(wire) == len(closing.format())


def test_a_batch_joins_frames_in_order_but_not_across_a_control_frame():
    outbox = linked_outbox(may_resume=True)
    outbox.put(Progress("x"))
    outbox.put_token(Token("y", "a", 7, -1.0))
    outbox.put_control(ABNF.create_frame(b'"mark"', ABNF.OPCODE_PING))
    outbox.put(Progress("z"))
    before, ping, after = taken(outbox)
    assert [frame["request_id"] for frame in before + after] == ["x", "y", "z"]
    assert (len(before), ping) == (2, "mark")


def test_large_frames_are_not_joined_into_a_message_past_the_limit():
    outbox = linked_outbox(may_resume=True)
    for request in "xy":
        outbox.put(GeneratedText(request, "a" * 600_000, "length"))
    assert [frame["request_id"] for frame in taken(outbox)] == ["x", "y"]


def test_a_flush_writes_at_once_but_never_into_the_writers_bytes():
    offered = []
    outbox = linked_outbox(lambda data: offered.append(data) or len(data))
    outbox.put(Progress("x"))
    outbox.flush()
    assert [frame["request_id"] for frame in taken(outbox, *offered)] == ["x"]
    outbox.put(Progress("y"))  # The writer has not come back for more.
    outbox.flush()
    assert len(offered) == 1
    assert [frame["request_id"] for frame in taken(outbox)] == ["y"]


def test_a_new_link_first_carries_what_the_last_one_did_not_deliver():
    outbox = linked_outbox(may_resume=True)
    for request in "ab":
        outbox.put(Progress(request))
        outbox.take()
    outbox.attach(None)
    for text in "cd":
        outbox.put_token(Token("x", text, 7, -1.0))
    outbox.attach(len)
    assert taken(outbox) == [], "nothing flows until the coordinator has given its count"
    outbox.resume(received=1)
    (lost,), (merged,) = taken(outbox)
    assert (lost["request_id"], merged["text"], merged["tokens"]) == ("b", "cd", 2)


def test_a_new_session_gets_nothing_of_the_last():
    outbox = linked_outbox(may_resume=True)
    outbox.put(Progress("sent"))
    outbox.take()
    outbox.attach(None)
    outbox.put_token(Token("x", "old", 7, -1.0))
    outbox.attach(len)
    outbox.start(may_resume=True)
    outbox.put_token(Token("x", "new", 7, -1.0))
    assert [[frame["text"] for frame in batch] for batch in taken(outbox)] == [["new"]]
