"""Any server with OpenAI's routes. Most other dialects build on this."""

import base64
import dataclasses
import math
import struct
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from worker.engine import failures
from worker.engine.dialects.dialect import (
    CallDelta,
    ChatRoute,
    Chunk,
    CompletionRequest,
    Dialect,
    EmbeddingRoute,
    Inquiry,
    Json,
    ServerInfo,
    Vectors,
    first_positive,
    without_none,
)
from worker.protocol import codec
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import EmbedJob, GenerateJob, Image, Message, Sampling
from worker.protocol.to_coordinator import FinishReason, Logprob

CHAT_ROUTE = "/v1/chat/completions"
ROUTE = "/v1/completions"
_MAX_STOPS = 4
_FINISH_REASONS: dict[str, FinishReason] = {
    "stop": "eos_token",
    "tool_calls": "eos_token",
    "eos": "eos_token",
    "eos_token": "eos_token",
    "stop_sequence": "stop_sequence",
    "length": "length",
    "repetition": "length",  # Cut off by the server; asking again would only repeat more.
}


class _Candidate(Struct):
    token: str
    logprob: float | None = None


class Probability(_Candidate):
    """The newer shape, which llama.cpp uses on all its routes."""

    top_logprobs: list[_Candidate] = []

    def entry(self, alternatives: int) -> Logprob:
        top = [(t.token, _finite(t.logprob)) for t in self.top_logprobs[:alternatives]]
        return Logprob(self.token, _finite(self.logprob), top)


class _Logprobs(Struct):
    content: list[Probability] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def entries(self, alternatives: int) -> tuple[Logprob, ...]:
        if self.content:
            return tuple(probability.entry(alternatives) for probability in self.content)
        tops = self.top_logprobs or [None] * len(self.tokens)
        return tuple(
            Logprob(token, _finite(logprob), _ranked(top or {})[:alternatives])
            for token, logprob, top in zip(self.tokens, self.token_logprobs, tops, strict=True)
        )


class _Function(Struct):
    name: str | None = None
    arguments: str | Json | None = None


class ReceivedCall(Struct):
    function: _Function = msgspec.field(default_factory=_Function)
    index: int | None = None

    def delta(self) -> CallDelta:
        arguments = self.function.arguments or ""
        text = arguments if isinstance(arguments, str) else codec.encode(arguments).decode()
        return CallDelta(self.index, self.function.name or "", text)


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ReceivedCall] | None = None


class _Choice(Struct):
    text: str | None = None
    token_ids: list[int] | None = None
    delta: _Delta | None = None
    message: _Delta | None = None  # From a server that does not stream.
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _OpenAiEvent(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    prompt_progress: Json | None = None  # llama.cpp's.


class _Row(Struct):
    embedding: str | list[float | None]  # llama.cpp writes NaN as null.
    index: int = 0


class _Rows(Struct):
    data: list[_Row]
    usage: _Usage | None = None


_EVENT = msgspec.json.Decoder(_OpenAiEvent)
_ROWS = msgspec.json.Decoder(_Rows)


def _finite(logprob: float | None) -> float:
    return -9999.0 if logprob is None else max(logprob, -9999.0)  # JSON has no infinity.


def _ranked(top: dict[str, float | None]) -> list[tuple[str, float]]:
    return sorted(((token, _finite(p)) for token, p in top.items()), key=lambda pair: -pair[1])


def models(server: Inquiry) -> list[Json]:
    listed = server.get("/v1/models").get("data")
    if not isinstance(listed, list):
        return []
    return [model for model in listed if isinstance(model, dict) and "id" in model]


def describe(server: Inquiry) -> ServerInfo | None:
    if "data" not in server.get("/v1/models"):
        return None
    names = [model["id"] for model in models(server)]
    name = server.choose(names)
    meta = next((model.get("meta") for model in models(server) if model["id"] == name), None)
    fingerprint = fingerprint_in(meta) if isinstance(meta, dict) else Fingerprint()
    return ServerInfo(names[0] if len(names) == 1 else None, names, name, fingerprint=fingerprint)


def fingerprint_in(meta: Json) -> Fingerprint:
    """llama.cpp lists this with its model, also through a gateway that hides its other routes."""
    return Fingerprint(
        parameters=first_positive(meta.get("n_params")) or 0,
        width=first_positive(meta.get("n_embd")) or 0,
        vocabulary_size=first_positive(meta.get("n_vocab")) or 0,
    )


def signed(seed: int | None) -> int | None:
    if seed is None:
        return None
    wrapped = (seed + 2**63) % 2**64 - 2**63
    return 2**63 - 1 if wrapped == -1 else wrapped  # -1 would mean a random seed.


def biases(sampling: Sampling) -> dict[str, float] | None:
    return {str(token): bias for token, bias in sampling.logit_bias.items()} or None


def response_format(schema: Json | None) -> Json | None:
    if schema is None:
        return None
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def common_fields(sampling: Sampling, model: str) -> Json:
    """What every server takes, on both routes."""
    return without_none(
        model=model,
        stream=True,
        stream_options={"include_usage": True},
        max_tokens=sampling.max_new_tokens or None,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
    )


def standard_fields(sampling: Sampling, model: str) -> Json:
    return common_fields(sampling, model) | without_none(
        seed=signed(sampling.seed),
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=biases(sampling),
    )


def body(request: CompletionRequest, model: str, info: ServerInfo) -> Json:
    return standard_fields(request.sampling, model) | without_none(
        prompt=request.ids if request.is_from_ids else request.text,
        logprobs=None if request.top_logprobs is None else max(1, request.top_logprobs),
        stop=list(request.stop_tokens.values())[:_MAX_STOPS] or None,
    )


def parse(data: str, request: CompletionRequest | GenerateJob) -> Chunk:
    """An event of either route."""
    if data.strip() == "[DONE]":
        return Chunk()
    event = codec.decode(data, _EVENT)
    if event.choices is None and event.usage is None:
        raise failures.from_event(data)
    chunk = Chunk()
    if usage := event.usage:
        chunk.total_tokens = usage.completion_tokens or None
        chunk.prompt_tokens = usage.prompt_tokens or None
        if usage.prompt_tokens_details:
            chunk.cached_tokens = usage.prompt_tokens_details.cached_tokens
    if not event.choices:
        return chunk
    choice = event.choices[0]
    if choice.finish_reason == "content_filter":
        raise failures.ServerError(failures.Kind.REFUSAL, "its content filter ended the answer")
    if choice.finish_reason:
        chunk.finish = _FINISH_REASONS.get(choice.finish_reason)
        chunk.ends_in_call = choice.finish_reason == "tool_calls"
        if chunk.finish is None:
            raise failures.broken("the server broke off the answer", choice.finish_reason)
    if delta := choice.delta or choice.message:
        chunk.text = delta.content or ""
        chunk.reasoning = delta.reasoning_content or delta.reasoning or ""
        chunk.calls = [call.delta() for call in delta.tool_calls or ()]
    else:
        chunk.text, chunk.ids = choice.text or "", choice.token_ids or ()
    chunk.tokens = len(chunk.ids) or int(bool(chunk.text or chunk.reasoning or chunk.calls))
    chunk.is_reading = bool(event.prompt_progress) and not (chunk.tokens or chunk.finish)
    if choice.logprobs and request.top_logprobs is not None:
        chunk.logprobs = choice.logprobs.entries(request.top_logprobs)
    return chunk


def conversation(job: GenerateJob) -> Json:
    """The fields of a chat request that are not about sampling."""
    has_tools = bool(job.tools) and job.tool_choice != "none"
    choice: Any = "required" if job.tool_choice == "required" else None
    if job.tool_name:
        choice = {"type": "function", "function": {"name": job.tool_name}}
    return without_none(
        messages=list(map(_message, job.messages)),
        tools=job.tools if has_tools else None,
        tool_choice=choice,
        response_format=response_format(job.json_schema),
        logprobs=job.top_logprobs is not None or None,
        top_logprobs=None if job.top_logprobs is None else max(1, job.top_logprobs),
    )


def prefill_fields(job: GenerateJob) -> Json:
    """Without them, vLLM and SGLang begin a new turn after a last message by the assistant."""
    return {"continue_final_message": True, "add_generation_prompt": False} if job.partial else {}


def template_variables(job: GenerateJob) -> Json:
    """For a server that hands `chat_template_kwargs` to the model's template."""
    variables: Json = {}
    if job.reasoning_effort == "none":
        variables = {"enable_thinking": False, "thinking": False}
    elif job.reasoning_effort:
        variables = {"reasoning_effort": job.reasoning_effort}
    return without_none(chat_template_kwargs=variables | job.template_kwargs or None)


def _message(message: Message) -> Json:
    fields: Json = msgspec.to_builtins(message)
    if fields.pop("parts", None):
        fields["content"] = [
            {"type": "image_url", "image_url": msgspec.to_builtins(part)}
            if isinstance(part, Image)
            else {"type": "text", "text": part}
            for part in message.parts
        ]
    return fields


def chat_body(job: GenerateJob, model: str, info: ServerInfo) -> Json:
    effort = without_none(reasoning_effort=job.reasoning_effort)
    return standard_fields(job.sampling, model) | conversation(job) | effort


def embedding_body(embedding: EmbedJob, model: str, info: ServerInfo) -> Json:
    return without_none(
        model=model,
        input=embedding.inputs,
        dimensions=embedding.dimensions,
        encoding_format="base64",
    )


def packed(vector: str | Sequence[float | None]) -> bytes:
    """Some servers send numbers even when they are asked for base64."""
    if isinstance(vector, str):
        return base64.b64decode(vector, validate=True)
    return struct.pack(f"<{len(vector)}f", *(math.nan if x is None else x for x in vector))


def parse_embeddings(data: str) -> Vectors:
    reply = codec.decode(data, _ROWS)
    rows = sorted(reply.data, key=lambda row: row.index)
    tokens = reply.usage.prompt_tokens if reply.usage else None
    return Vectors([packed(row.embedding) for row in rows], tokens)


EMBEDDINGS = EmbeddingRoute("/v1/embeddings", embedding_body, parse_embeddings)
_NOT_STANDARD = frozenset(
    {"top_k", "typical_p", "repetition_penalty", "min_p", "min_tokens", "ignore_eos"}
)

DIALECT = Dialect(
    "openai",
    ROUTE,
    describe,
    body,
    parse,
    lacks=_NOT_STANDARD | {"json_schema", "forced_call", "echo"},
    streams_ids=False,
    shows_special_tokens=False,
    chat=ChatRoute(CHAT_ROUTE, chat_body, parse, lacks=_NOT_STANDARD | {"template_kwargs"}),
    embeddings=EMBEDDINGS,
    may_ignore_stop_tokens=True,
    may_hide_output=True,
)
CHAT_ONLY = dataclasses.replace(DIALECT, lacks=DIALECT.lacks | {"messages", "prompt", "prompt_ids"})
