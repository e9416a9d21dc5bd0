import json

import msgspec
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.coordinator import PATIENCE, coordinator, wait_until
from worker.protocol.job import GenerateJob, Message, Sampling

USAGE = {"prompt_tokens": 5, "completion_tokens": 3}


def post(hub, **request):
    return hub.http.post(f"{hub.url}/v1/chat/completions", timeout=PATIENCE, **request)


def test_each_token_reaches_the_client_before_the_next_exists(hub):
    worker = hub.worker()
    pending = hub.ask_later(stream=True, stream_options={"include_usage": True})
    work = worker.take().start()
    stream = pending.result()
    assert next(stream).choices[0].delta.role == "assistant"
    for text in ("Hé", "llo\n\n", " 🙂"):
        work.token("", raw="held back").token(text)
        assert next(stream).choices[0].delta.content == text
    work.finish(usage=USAGE, finish_reason="length")
    end, usage = stream
    assert end.choices[0].finish_reason == "length"
    assert (usage.choices, usage.usage.total_tokens) == ([], 8)


def test_a_whole_completion_is_the_stream_folded(hub):
    worker = hub.worker()
    pending = hub.ask_later(extra_body={"truncate": True})
    work = worker.take().start(truncated=True)
    work.token("", reasoning="Hm.").token("Hel").token("lo")
    work.finish(usage=USAGE, finish_reason="stop_sequence")
    completion = pending.result()
    [choice] = completion.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello")
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Hm.", "stop")
    assert (completion.object, completion.model) == ("chat.completion", hub.model)
    assert (completion.truncated, completion.usage.completion_tokens) == (True, 3)
    assert work.job.get("truncate", True)


def test_the_job_says_what_the_request_said(hub):
    worker = hub.worker()
    sampling = {"temperature": 0, "top_p": 0.5, "seed": -7, "presence_penalty": 1}
    hub.ask_later(
        messages=[
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]},
        ],
        max_completion_tokens=9,
        stop="END",
        extra_body={"top_k": 3, "n": 1, "user": "me", "tools": None},
        **sampling,
    )
    job = worker.take().answer().job | {"dispatch": {}}
    assert msgspec.convert(job, GenerateJob) == GenerateJob(
        [Message("system", "Be brief."), Message("user", "a\nb")],
        sampling=Sampling(**sampling, top_k=3, max_new_tokens=9),
        stop=["END"],
        truncate=False,
        safety_level=1,
    )


def test_what_frameworks_add_to_a_request_passes(hub):
    worker = hub.worker()
    call = {"id": "1", "function": {"name": "now", "arguments": ""}}
    messages = [
        {"role": "user", "content": "Hi", "name": "", "cache_control": {"type": "ephemeral"}},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "refusal": ""},
        {"role": "assistant", "refusal": "Never.", "provider_specific_fields": {"refusal": None}},
        {"role": "assistant", "tool_calls": [call | {"index": 0, "type": None}]},
    ]
    fields = {"max_tokens": 9.0, "verbosity": "medium", "prediction": {}, "tools": []}
    hub.ask_later(messages=messages, extra_body=fields)
    job = msgspec.convert(worker.take().answer().job, GenerateJob)
    assert job.sampling == Sampling(max_new_tokens=9)
    assert job.messages == [
        Message("user", "Hi"),
        Message("assistant", "No."),
        Message("assistant", "Never."),
        Message("assistant", "", tool_calls=[call | {"type": "function"}]),
    ]


def test_extra_configs_are_defaults_that_explicit_fields_override(hub):
    worker = hub.worker()
    configs = {"max_new_tokens": 7, "random_seed": 3, "top_k": 5, "top_p": 0.1, "do_sample": False}
    hub.ask_later(top_p=0.9, extra_body={"extra_configs": configs | {"stop_words_str": ["END"]}})
    job = msgspec.convert(worker.take().answer().job, GenerateJob)
    assert job.sampling == Sampling(temperature=0, top_k=5, top_p=0.9, seed=3, max_new_tokens=7)
    assert job.stop == ["END"]


def test_the_operator_may_truncate_by_default_and_a_request_may_decline():
    with coordinator(COORDINATOR_TRUNCATE="true") as hub:
        worker = hub.worker()
        for fields, truncates in (({}, True), ({"truncate": False}, False)):
            hub.ask_later(extra_body=fields)
            assert worker.take().answer().job.get("truncate", True) is truncates


def test_choices_that_begin_out_of_order_still_accumulate(hub):
    worker = hub.worker(slots=3)
    pending = hub.ask_later(n=3, seed=2**64 - 2, stream=True)
    taken = [worker.take().start().send("progress"), worker.take(), worker.take()]
    works = {work.job["sampling"]["seed"]: work for work in taken}
    for seed, text in [(0, "c"), (2**64 - 1, "b"), (2**64 - 2, "a")]:
        works[seed].answer(text)
    state = ChatCompletionStreamState()
    for chunk in pending.result():
        state.handle_chunk(chunk)
    assert [choice.message.content for choice in state.get_final_completion().choices] == [*"abc"]


def test_one_failed_choice_fails_the_request_and_cancels_the_others(hub):
    worker = hub.worker(slots=2)
    pending = hub.ask_later(n=2)
    first, second = worker.take().start().token("x"), worker.take().start()
    second.fail("invalid_request")
    with pytest.raises(openai.BadRequestError):
        pending.result()
    assert worker.receive("cancel")["id"] == first.id


def test_a_long_wait_is_bridged_by_keep_alives_and_a_late_refusal_is_an_event():
    with coordinator(COORDINATOR_KEEPALIVE_INTERVAL=0.05) as hub:
        worker = hub.worker()
        body = {"model": hub.model, "prompt": "Hi", "stream": True}
        with hub.openai.completions.with_streaming_response.create(**body) as response:
            lines = filter(None, response.iter_lines())
            assert [next(lines), next(lines)] == [": keep-alive"] * 2
            worker.take().fail("context_length_exceeded")
            [last] = [line for line in lines if not line.startswith(":")]
        assert json.loads(last.removeprefix("data:"))["error"]["code"] == "context_length_exceeded"

        stream = hub.ask_later(stream=True).result()
        worker.take().answer("Late")
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "Late"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 33}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        *(
            ({"response_format": {"type": kind, "json_schema": odd}}, "response_format.json_schema")
            for kind in ("json_schema", "json_object", "text")
            for odd in ({"name": "n"}, {"type": "object", "required": ["a"]})
        ),
        ({"response_format": {"type": "text", "schema": {}}}, "response_format"),
        ({"response_format": {"type": "json_object", "regex": "a"}}, "response_format.regex"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"tool_choice": {"type": "custom"}}, "tool_choice.type"),
        ({"tools": [{}], "functions": [{}]}, "functions"),
        (
            {"chat_template_kwargs": json.loads('{"a":' * 70 + "1" + "}" * 70)},
            "chat_template_kwargs",
        ),
        ({"extra_configs": {"num_beams": 4}}, "extra_configs.num_beams"),
        ({"extra_configs": {"max_new_tokens": 0}}, "extra_configs.max_new_tokens"),
        ({"extra_configs": "fast"}, "extra_configs"),
        ({"extend_fields": {"max_thinking_tokens": -1}}, "extend_fields.max_thinking_tokens"),
        ({"messages": [{"role": "user", "content": "", "partial": True}]}, "messages[0].partial"),
        ({"messages": [{"role": "assistant", "partial": True}] * 2}, "messages[0].partial"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{}] * 20_000}, "messages"),
        ({"logit_bias": {"1": 500}}, "logit_bias"),
        ({"logit_bias": {"cat": 5}}, "logit_bias"),
        ({"min_p": 1.1}, "min_p"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"model": None}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "audio": {"id": "1"}}]}, "messages[0].audio"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages[0].content[0].type",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(hub, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        hub.ask_later(extra_body=fields).result()
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"", 400), (b"[]", 400), (b"\xff{", 400), (b"[" * 10**5, 400), (b" " * (2**24 + 1), 413)],
    ids=["empty", "list", "garbage", "deep", "huge"],
)
def test_a_bad_body_gets_an_error_in_openais_shape(hub, body, status):
    response = post(hub, data=body)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_an_unknown_model_lists_the_known_ones(hub):
    hub.worker()
    with pytest.raises(openai.NotFoundError, match=hub.model):
        hub.ask_later(model="other").result()


def test_models_are_listed_while_they_have_a_worker(hub):
    worker = hub.worker()
    assert hub.model in [model.id for model in hub.openai.models.list()]
    assert hub.openai.models.retrieve(hub.model).id == hub.model
    worker.vanish()
    wait_until(lambda: hub.model not in hub.models())
    with pytest.raises(openai.NotFoundError):
        hub.openai.models.retrieve(hub.model)


@pytest.mark.parametrize(
    ("code", "status"),
    [("context_length_exceeded", 400), ("invalid_request", 400), ("failed", 502)],
)
def test_an_error_before_the_start_is_an_http_status_even_when_streaming(hub, code, status):
    worker = hub.worker()
    pending = hub.ask_later(stream=True)
    for _ in range(2 if code == "failed" else 1):
        worker.take().fail(code, "the worker's words")
    with pytest.raises(openai.APIStatusError, match="the worker's words") as failure:
        pending.result()
    assert failure.value.status_code == status


def test_a_refusal_right_after_the_start_is_still_an_http_status(hub):
    worker = hub.worker()
    pending = hub.ask_later(stream=True)
    worker.take().start().fail("invalid_request")
    with pytest.raises(openai.BadRequestError):
        pending.result()


@pytest.mark.parametrize("stream", [True, False])
def test_half_an_answer_is_an_error_and_stays_out_of_the_log(hub, stream):
    worker = hub.worker()
    pending = hub.ask_later("private question", stream=stream)
    for _ in range(1 if stream else 2):
        worker.take().start().token("private answer").fail("failed", "private words")
    with pytest.raises(openai.APIError, match="private words"):
        list(pending.result())
    assert "private" not in hub.log


def test_a_final_text_that_differs_from_the_stream_is_an_error(hub):
    worker = hub.worker()
    pending = hub.ask_later()
    for _ in range(2):
        worker.take().start().token("Hel").finish(text="Hello")
    with pytest.raises(openai.InternalServerError, match="damaged"):
        pending.result()


def test_the_workers_name_is_made_safe_for_its_header(hub):
    worker = hub.worker(name="gpu-1\r\nSet: é")
    body = {"model": hub.model, "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    pending = hub.later(post, hub, json=body)
    worker.take().answer("Hello")
    assert pending.result().headers["X-Worker-Name"] == "gpu-1__Set:_%C3%A9"
    assert pending.result().text.endswith("data: [DONE]\n\n")
