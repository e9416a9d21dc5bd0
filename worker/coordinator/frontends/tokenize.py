"""/tokenize and /detokenize, in vLLM's shapes. llama.cpp's `content` works too."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Struct
from msgspec.structs import replace

from worker.coordinator.frontends import fields
from worker.coordinator.frontends.common_fields import TemplateVariables
from worker.coordinator.frontends.completions import chat_request
from worker.coordinator.frontends.fields import Checked, Object, TokenId, note
from worker.coordinator.frontends.frontend import (
    OneEventWriter,
    ParsedRequest,
    ParseOptions,
    affinity_key,
)
from worker.coordinator.service import Begun
from worker.protocol import codec
from worker.protocol.job import GenerateJob, Job, TokenizeJob, invalid

Model = Annotated[str | None, note("A name from /v1/models. Unset: the only one there is.")]
_OF_A_CHAT = (
    *("messages", "tools", "chat_template_kwargs"),
    *("continue_final_message", "add_generation_prompt"),
)


class TokenizeRequest(Checked):
    model: Model = None
    prompt: Annotated[str | None, note("The text.")] = None
    content: Annotated[str | None, note("llama.cpp's `prompt`.")] = None
    messages: Annotated[list[Object] | None, note("Instead of a text: a chat's prompt.")] = None
    tools: Annotated[list[Object], note("With `messages`: as in a chat.")] = []
    chat_template_kwargs: TemplateVariables = {}
    continue_final_message: Annotated[bool, note("With `messages`: as in a chat.")] = False
    add_generation_prompt: Annotated[bool | None, note("With `messages`: as in a chat.")] = None
    add_special_tokens: Annotated[
        bool | None, note("Add what a prompt gets, such as BOS. Unset: unless it is `content`.")
    ] = None
    add_special: Annotated[bool | None, note("llama.cpp's `add_special_tokens`.")] = None


class DetokenizeRequest(Checked):
    tokens: Annotated[list[TokenId], note("Token ids.")]
    model: Model = None


class Tokens(Struct):
    count: Annotated[int, note("How many tokens there are.")]
    max_model_len: Annotated[int, note("The context of the worker that counted them.")]
    tokens: Annotated[list[int], note("Their ids.")]


class Detokenized(Struct):
    prompt: Annotated[str, note("The text, with any special tokens.")]
    content: Annotated[str, note("llama.cpp's name for `prompt`.")]


def parse_tokenize(body: bytes, options: ParseOptions) -> ParsedRequest:
    """Raises JobError."""
    request = fields.read(fields.decode(body), TokenizeRequest, options.ignored_fields)
    if [request.prompt, request.content, request.messages].count(None) != 2:
        raise invalid("prompt", "or content or messages is required, and only one of them")
    if request.messages is not None:
        return _parsed(request.model, _chat_job(request, options), _tokens)
    wishes = (request.add_special_tokens, request.add_special, request.content is None)
    adds_special = next(wish for wish in wishes if wish is not None)
    job = TokenizeJob(request.prompt or request.content or "", adds_special)
    return _parsed(request.model, job, _tokens)


def parse_detokenize(body: bytes, options: ParseOptions) -> ParsedRequest:
    """Raises JobError."""
    request = fields.read(fields.decode(body), DetokenizeRequest, options.ignored_fields)
    return _parsed(request.model, TokenizeJob(request.tokens), _text)


def _chat_job(request: TokenizeRequest, options: ParseOptions) -> Job:
    chat = codec.encode({name: getattr(request, name) for name in _OF_A_CHAT} | {"model": ""})
    [job] = chat_request.parse_render(chat, options).jobs
    assert isinstance(job, GenerateJob)
    return replace(job, truncate=False, best_effort=True, debug=True)  # Even over the context.


def _parsed(model: str | None, job: Job, read: Callable[[Object], object]) -> ParsedRequest:
    """`read` makes the response from the worker's description of a prompt."""
    job.validate()
    writer = OneEventWriter(Begun, lambda begun: read(begun.debug or {}))
    return ParsedRequest(model, [job], affinity_key("", is_under_way=False), writer)


def _tokens(description: Object) -> Tokens:
    ids = description["input_ids"]
    return Tokens(len(ids), description["max_seq_len"], ids)


def _text(description: Object) -> Detokenized:
    return Detokenized(description["input_prompt"], description["input_prompt"])
