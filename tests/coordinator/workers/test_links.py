import json
import signal
import socket
import struct

import openai
import pytest

from tests.support.coordinator import WORKER_KEY, wait_until
from worker.protocol.to_worker import PROTOCOL


@pytest.mark.parametrize(
    ("key", "version", "refusal"),
    [
        ("", "1", "wrong_api_key"),
        ("client-secret", "1", "wrong_api_key"),
        (WORKER_KEY[:-1], "1", "wrong_api_key"),
        (WORKER_KEY, "2", "upgrade_protocol"),
    ],
)
def test_a_refusal_comes_as_a_frame(hub, key, version, refusal):
    link = hub.link(key, version)
    link.receive(refusal)
    assert link.is_dismissed()
    assert "secret" not in hub.log


def test_an_unreadable_info_frame_ends_the_link(hub):
    link = hub.link()
    link.send(config={})
    assert link.is_dismissed()


def test_a_worker_cannot_answer_anothers_request(hub):
    owner = hub.worker()
    pending = hub.ask_later()
    work = owner.take().start()
    other = hub.worker()
    other.send(response_type="token", request_id=work.id, text="Wrong", token_id=1, log_prob=0)
    other.send(response_type="error", request_id=work.id, error="Wrong")
    other.settle()
    work.token("Right").finish()
    assert pending.result().choices[0].message.content == "Right"


def test_one_message_may_carry_the_frames_of_several_requests(hub):
    worker = hub.worker(slots=2)
    first, one = hub.ask_later(), worker.take().start()
    second, other = hub.ask_later(), worker.take().start()
    token = {"response_type": "token", "token_id": -1, "log_prob": None}
    texts = [(one, "A"), (other, "x"), (one, "B"), (other, "y")]
    frames = [token | {"request_id": work.id, "text": text} for work, text in texts]
    worker.socket.send(json.dumps(frames))
    one.finish(text="AB")
    other.finish(text="xy")
    assert [each.result().choices[0].message.content for each in (first, second)] == ["AB", "xy"]


@pytest.mark.parametrize("setting", ["COORDINATOR_HEARTBEAT_TIMEOUT", "COORDINATOR_STALL_TIMEOUT"])
def test_a_silent_workers_request_moves_on(new_hub, setting):
    hub = new_hub(**{setting: 2})
    assert hub.openai  # Its slow import must not count as silence.
    silent = hub.worker()
    pending = hub.ask_later()
    silent.take().start().token("Hel")
    hub.worker().take().answer("lo")
    assert pending.result().choices[0].message.content == "Hello"


def test_a_plain_worker_gets_open_assistants_frame(hub):
    worker = hub.worker(plain=True)
    turns = zip(("system", "user", "assistant", "user"), "SABC", strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    pending = hub.ask_later(messages=messages, temperature=0, seed=-1)
    frame = worker.take().answer("Hel", "lo").frame
    completion = pending.result()
    assert completion.choices[0].message.content == "Hello"
    assert (completion.usage, completion.truncated) == (None, False)

    thread, parameters = frame["thread"]["messages"], frame["parameters"]
    assert [(message["role"], message["content"]) for message in thread] == [
        ("prompter", "A"),
        ("assistant", "B"),
        ("prompter", "C"),
    ]
    assert set(thread[0]) >= {"id", "parent_id", "chat_id", "created_at", "state", "score"}
    assert (parameters["system_prompt"], parameters["do_sample"]) == ("S", False)
    assert parameters["seed"] == 2**64 - 1
    assert parameters["sampling_parameters"]["max_new_tokens"] == 256
    assert frame["safety_parameters"] == {"level": 1}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stop": "END"}, "stop"),
        ({"presence_penalty": 1}, "presence_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"question": "long " * 50}, "truncate"),
        ({"messages": [{"role": role, "content": ""} for role in ("user", "system")]}, "messages"),
    ],
)
def test_what_a_plain_worker_would_drop_goes_to_another_or_is_refused(hub, fields, param):
    hub.worker(plain=True)
    with pytest.raises(openai.BadRequestError) as refusal:
        hub.ask_later(**fields).result()
    assert refusal.value.param == param
    able = hub.worker()
    pending = hub.ask_later(**fields)
    able.take().answer("Yes")
    assert pending.result().choices[0].message.content == "Yes"


def test_a_plain_worker_is_never_sent_a_cancel(hub):
    worker = hub.worker(plain=True)
    pending = hub.ask_later(stream=True)
    work = worker.take().token("Unwanted")
    pending.result().close()
    following = hub.ask_later()
    hub.get("/healthz")
    assert work.token(" still").worker.settle() == 0
    work.finish()
    worker.take().answer("Next")
    assert following.result().choices[0].message.content == "Next"


def test_a_stall_costs_the_link_only_if_the_cancel_is_ignored(new_hub):
    hub = new_hub(COORDINATOR_STALL_TIMEOUT=1)
    worker = hub.worker()
    pending = hub.ask_later()
    stalled = worker.take().start().token("Hel")
    assert worker.receive("cancel")["id"] == stalled.id
    stalled.token(" late").fail("cancelled")
    worker.take().answer("lo")
    assert pending.result().choices[0].message.content == "Hello"

    client = hub.ask_without_reading()
    worker.take()
    worker.receive("cancel")
    assert worker.is_dismissed()
    client.close()


@pytest.mark.parametrize("model", ["m" * 257, "", "two\nlines"], ids=["long", "empty", "lines"])
def test_an_unreasonable_model_id_is_refused(hub, model):
    link = hub.link()
    link.send(config={"model_config": {"model_id": model}}, hardware_info={}, name=hub.model)
    assert "256 printable characters" in link.receive("error")["error"]
    assert link.is_dismissed()
    assert wait_until(lambda: absence_of(hub, hub.model))["state"] == "refused"
    assert model not in [each["name"] for each in hub.get("/status").json()["models"]]


def test_the_status_shows_a_worker_that_left_until_it_is_back(hub):
    hub.worker(hub.model).socket.send("garbage")
    assert wait_until(lambda: absence_of(hub, hub.model))["reason"] == "it sent an unreadable frame"
    hub.worker(hub.model)
    assert absence_of(hub, hub.model) is None


@pytest.mark.parametrize(
    ("greeting", "advice"),
    [
        ({"capabilities": ["job", "cancel"]}, "upgrade the worker"),
        ({"protocol": PROTOCOL + 1, "version": "9.0", "config": 7}, "upgrade the coordinator"),
    ],
    ids=["earlier", "later"],
)
def test_a_worker_of_another_protocol_is_told_which_end_to_upgrade(hub, greeting, advice):
    link = hub.link()
    link.send(**hub.plain_info() | greeting, name=hub.model)
    assert link.receive("upgrade_protocol")["protocol"] == PROTOCOL
    assert link.is_dismissed()
    absence = wait_until(lambda: absence_of(hub, hub.model))
    assert absence["state"] == "refused" and absence["reason"].endswith(advice)
    assert greeting.get("version", "0.1.0") in absence["reason"]
    assert absence["reason"] in hub.employer.log and hub.workers() == []


def test_a_later_release_may_add_fields_to_any_frame(hub):
    new, worker = {"mood": {"is": "fine"}}, hub.link()
    worker.register(hub.info(**new) | new | {"version": "9.0"})
    worker.send(response_type="capacity", slots=2, **new)
    wait_until(hub.workers)
    pending = hub.ask_later()
    work = worker.take().start(prompt={"digest": "d", "budget": 1} | new, **new)
    work.send("progress", **new).token("Fine", **new)
    work.finish(usage={"prompt_tokens": 5, "completion_tokens": 1} | new, **new)
    assert pending.result().choices[0].message.content == "Fine"


def absence_of(hub, name):
    absent = hub.get("/status").json()["absent_workers"]
    return next((each for each in absent if each["name"] == name), None)


def test_a_hang_up_during_the_handshake_is_no_error(hub):
    handshake = (
        "GET /workers/work HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\n"
        "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
        f"Sec-WebSocket-Key: {'A' * 22}==\r\n\r\n"
    )
    earlier = hub.log
    hub.process.send_signal(signal.SIGSTOP)  # So that it reads the request and its end together.
    for _ in range(20):
        with socket.create_connection(
            ("127.0.0.1", int(hub.address.partition(":")[2]))
        ) as connection:
            connection.sendall(handshake.encode())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    hub.process.send_signal(signal.SIGCONT)
    assert hub.worker().settle() == 0 and "ERROR" not in hub.log.removeprefix(earlier)
