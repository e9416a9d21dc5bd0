"""Ollama, by its own routes. Its OpenAI routes wrap a prompt in a template, and cut it silently."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from worker.engine import failures
from worker.engine.dialects import openai
from worker.engine.dialects.dialect import (
    PENALTIES,
    Ask,
    CallDelta,
    ChatRoute,
    Chunk,
    CompletionRequest,
    Dialect,
    EmbeddingRoute,
    Inquiry,
    Json,
    Preset,
    ServerInfo,
    Vectors,
    first_positive,
    penalty_window,
    refusals_matching,
    seed_of_32_bits,
    unless,
    without_none,
)
from worker.protocol import codec
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import EmbedJob, GenerateJob, Image, Message, decline, fault
from worker.protocol.limits import Limit
from worker.protocol.to_coordinator import FinishReason
from worker.text.prompt.markers import Defuser

_DEFAULT_CONTEXT = 4096
_FINISH_REASONS: dict[str | None, FinishReason] = {"stop": "eos_token", "length": "length"}
# It answers these with 500, though they are the request's fault.
_REFUSALS = "invalid JSON schema|invalid format|exceeds the context|image: unknown"
_IMAGE_SLOTS = Defuser(["[img-", "[img]"])  # With a vision model, these stand for images.
_RUNS_LLAMA_SERVER = (0, 30)  # Since this release, every GGUF runs on llama.cpp's server.
_REFUSES_TYPICAL_P = (0, 34, 1)
# Before that, these architectures ran on Ollama's own engine, whose sampler knows no penalties.
_OWN_ENGINE = re.compile(
    r"bert|deepseek(2|ocr)|gemma[34]|gpt-?oss|llama4|mistral3|mllama|nemotron_h|nomic-bert|olmo3"
    r"|qwen25vl|qwen3|glm4moelite|glmocr|lfm2|laguna"
)


class _Message(Struct):
    content: str = ""
    thinking: str = ""
    tool_calls: list[openai.ReceivedCall] = []


class _OllamaEvent(Struct):
    done: bool | None = None
    response: str = ""
    message: _Message | None = None
    logprobs: list[openai.Probability] = []
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    error: Any = None


class _Embedded(Struct):
    embeddings: list[list[float]]
    prompt_eval_count: int | None = None


_EVENT = msgspec.json.Decoder(_OllamaEvent)
_EMBEDDED = msgspec.json.Decoder(_Embedded)


def describe(server: Inquiry) -> ServerInfo | None:
    if not (version := server.get("/api/version").get("version")):
        return None
    tags = server.get("/api/tags")
    listed = tags.get("models") or openai.models(server)
    names = [model.get("name") or model["id"] for model in listed]
    name = server.choose(names)
    known, digest = server.known, _entry(listed, name or "").get("digest")
    if known.is_cold and server.may_load:
        known = ServerInfo()
    if digest and (name, digest, version) == (known.name, known.weights, known.version):
        return dataclasses.replace(known, names=names)  # /api/show would read the model's file.
    if not name or not (shown := server.post("/api/show", {"model": name})):
        if "models" not in tags:  # Other servers have a version too.
            return None
        if not name:
            return ServerInfo(names=names)
        raise failures.broken(f"it has no model {name}: set SERVED_MODEL_NAME to one of {names}")
    about, can = shown.get("model_info") or {}, shown.get("capabilities") or ["completion"]
    architecture = about.get("general.architecture", "")
    embeds = "completion" not in can
    trained = first_positive(about.get(f"{architecture}.context_length"))
    length = server.wanted_length or (known.name == name and known.limit and known.limit.total)
    length = length or _loaded_length(server, name, embeds) or _DEFAULT_CONTEXT
    release = _release(str(version))
    return ServerInfo(
        model=name,
        names=names,
        name=name,
        weights=digest,
        is_cold=not server.may_load,
        limit=Limit(min(length, trained or length)),
        version=str(version),
        fingerprint=_fingerprint(about, architecture),
        has_vision="vision" in can,
        embeds=embeds,
        hides_special_tokens=release >= _RUNS_LLAMA_SERVER,
        lacks=_ignored_sampling(release, architecture),
        chat_lacks=frozenset(() if "tools" in can else {"tools"}),
        thinks="thinking" in can,
        preset=_preset(shown),
    )


def _preset(shown: Json) -> Preset:
    """Ollama applies the Modelfile's other parameters to every request that leaves them unset."""
    limit = re.search(r"^num_predict +([0-9]+)$", shown.get("parameters") or "", re.MULTILINE)
    messages = [Message(each["role"], each["content"]) for each in shown.get("messages") or ()]
    return Preset(shown.get("system") or "", messages, int(limit[1]) if limit else 0)


def _fingerprint(about: Json, architecture: str) -> Fingerprint:
    end = about.get("tokenizer.ggml.eos_token_id")
    return Fingerprint(
        architecture=architecture,
        parameters=first_positive(about.get("general.parameter_count")) or 0,
        width=first_positive(about.get(f"{architecture}.embedding_length")) or 0,
        layers=first_positive(about.get(f"{architecture}.block_count")) or 0,
        vocabulary_size=first_positive(about.get(f"{architecture}.vocab_size")) or 0,
        end_ids=(end,) if isinstance(end, int) else (),
    )


def _release(version: str) -> tuple[int, ...]:
    """A build from source calls itself 0.0.0, and is taken for the newest."""
    numbers = tuple(map(int, re.findall(r"[0-9]+", version)[:3]))
    return numbers if any(numbers) else _REFUSES_TYPICAL_P


def _ignored_sampling(release: tuple[int, ...], architecture: str) -> frozenset[str]:
    if release < _RUNS_LLAMA_SERVER and _OWN_ENGINE.match(architecture):
        return PENALTIES | {"typical_p"}
    return frozenset({"typical_p"} if release >= _REFUSES_TYPICAL_P else ())


def _loaded_length(server: Inquiry, name: str, embeds: bool) -> int | None:
    """The context that Ollama gives the model. A request without input only loads it."""
    route, nothing = ("/api/embed", "input") if embeds else ("/api/generate", "prompt")
    if server.may_load:
        server.post(route, {"model": name, nothing: "", "stream": False}, loads_model=True)
    loaded = server.get("/api/ps").get("models") or []
    return first_positive(_entry(loaded, name).get("context_length"))


def _entry(models: list[Json], name: str) -> Json:
    spellings = (name.lower(), f"{name.lower()}:latest")
    return next((model for model in models if model.get("name", "").lower() in spellings), {})


def _common_fields(request: CompletionRequest | GenerateJob, model: str, info: ServerInfo) -> Json:
    sampling = request.sampling
    length = info.limit.total if info.limit else _DEFAULT_CONTEXT
    options = {
        "num_ctx": length,  # Another value would make it load the model again.
        "num_predict": sampling.max_new_tokens or length,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "typical_p": unless(sampling.typical_p, 1),
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": penalty_window(sampling, info),
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "seed": seed_of_32_bits(sampling.seed),
    }
    return without_none(
        model=model,
        stream=True,
        truncate=False,
        shift=False,
        options=without_none(**options),
        format=request.json_schema,
        logprobs=request.top_logprobs is not None or None,
        top_logprobs=request.top_logprobs,
    )


def body(request: CompletionRequest, model: str, info: ServerInfo) -> Json:
    fields = _common_fields(request, model, info)
    prompt = request.text
    if request.images:
        if not all(f"[img-{place}]" in prompt for place in range(len(request.images))):
            raise fault("cannot_continue", "this release of Ollama would leave the images out")
        fields["images"] = list(map(_base64, request.images))
    elif info.has_vision:
        prompt = _IMAGE_SLOTS.text(prompt)
    # Unless `think` is off, it takes the reasoning and its markers out of a raw answer too.
    return fields | {"prompt": prompt, "raw": True, "think": False}


def chat_body(job: GenerateJob, model: str, info: ServerInfo) -> Json:
    names = {
        call.get("id"): call["function"]["name"]
        for message in job.messages
        for call in message.tool_calls or ()
    }
    think = {"none": False, "minimal": "low", "xhigh": "high"}.get(
        job.reasoning_effort or "", job.reasoning_effort
    )
    return _common_fields(job, model, info) | without_none(
        messages=[_message(message, names, info) for message in job.messages],
        tools=job.tools if job.tools and job.tool_choice != "none" else None,
        think=think if info.thinks else None,
    )


def _render(ask: Ask, chat: Json) -> str:
    # The field is not documented. A release without it answers instead, so keep that short.
    options = chat["options"] | {"num_predict": 1}
    question = chat | {"_debug_render_only": True, "stream": False, "options": options}
    return str(ask("/api/chat", question)["_debug_info"]["rendered_template"])


def _base64(image: Image) -> str:
    return image.url.partition(",")[2]


def _message(message: Message, call_names: dict[str | None, str], info: ServerInfo) -> Json:
    calls = [
        call | {"function": call["function"] | {"arguments": msgspec.Raw(arguments)}}
        for call in message.tool_calls or ()
        for arguments in [call["function"]["arguments"]]
    ]
    images = [_base64(part) for part in message.parts if isinstance(part, Image)]
    return without_none(
        role=message.role,
        content=_IMAGE_SLOTS.text(message.content) if info.has_vision else message.content,
        thinking=message.reasoning_content,
        images=images or None,
        tool_calls=calls or None,
        tool_call_id=message.tool_call_id,
        tool_name=call_names.get(message.tool_call_id) if message.role == "tool" else None,
    )


def json_lines(body: Iterator[bytes]) -> Iterator[str]:
    rest = b""
    for data in body:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            yield line.decode(errors="replace").strip()
    yield rest.decode(errors="replace").strip()


def parse(data: str, request: CompletionRequest | GenerateJob) -> Chunk:
    """An event of either route."""
    event = codec.decode(data, _EVENT)
    if event.error is not None or event.done is None:
        raise failures.from_event(data)
    chunk = Chunk(event.response)
    if message := event.message:
        chunk.text, chunk.reasoning = message.content, message.thinking
        deltas = (call.delta() for call in message.tool_calls)
        chunk.calls = [CallDelta(None, delta.name, delta.arguments or "{}") for delta in deltas]
    chunk.tokens = len(event.logprobs) or int(bool(chunk.text or chunk.reasoning or chunk.calls))
    if request.top_logprobs is not None:
        chunk.logprobs = tuple(entry.entry(request.top_logprobs) for entry in event.logprobs)
    if event.done:
        chunk.finish = _FINISH_REASONS.get(event.done_reason)
        chunk.total_tokens, chunk.prompt_tokens = event.eval_count, event.prompt_eval_count
    return chunk


def embedding_body(embedding: EmbedJob, model: str, info: ServerInfo) -> Json:
    if not all(isinstance(text, str) for text in embedding.inputs):
        raise decline("input", "must be text: this ollama server takes no token ids")
    return without_none(
        model=model,
        input=embedding.inputs,
        dimensions=embedding.dimensions,
        truncate=embedding.truncate,
        options={"num_ctx": info.limit.total} if info.limit else None,
    )


def parse_embeddings(data: str) -> Vectors:
    reply = codec.decode(data, _EMBEDDED)
    return Vectors(list(map(openai.packed, reply.embeddings)), reply.prompt_eval_count)


_LACKS = frozenset({"min_tokens", "ignore_eos", "logit_bias"})
_CHAT_LACKS = _LACKS | {"forced_call", "schema_beside_tools", "template_kwargs"}

DIALECT = Dialect(
    "ollama",
    "/api/generate",
    describe,
    body,
    parse,
    lacks=_LACKS | {"prompt_ids", "echo"},
    streams_ids=False,
    shows_special_tokens=True,
    chat=ChatRoute("/api/chat", chat_body, parse, _CHAT_LACKS, render=_render),
    embeddings=EmbeddingRoute("/api/embed", embedding_body, parse_embeddings),
    events=json_lines,
    alters_plain_requests=True,
    completes_with_images=True,
    health_routes=("/api/version",),
    correct_error=refusals_matching(_REFUSALS),
    # It loses a slot for good if we hang up while its next line is on the way. The last line
    # follows the last token at once.
    hang_up_delay=0.05,
    queues=True,
)
