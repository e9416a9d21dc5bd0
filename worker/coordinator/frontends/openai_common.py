"""What OpenAI's APIs have in common: the list of models, errors and the framing of streams."""

from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Struct, field

from worker.coordinator.frontends import lazy_json
from worker.coordinator.frontends.fields import note
from worker.coordinator.frontends.frontend import Frontend, ParsedRequest, ParseOptions, Problem
from worker.coordinator.service import ServedModel
from worker.protocol.features import Task

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
# The features in which workers differ, and that a client can ask for.
_FEATURES = (
    {"tools", "forced_call", "json_schema", "schema_beside_tools", "images", "top_logprobs"}
    | {"partial", "prompt", "prompt_ids", "echo", "max_thinking_tokens", "reasoning_effort"}
    | {"top_k", "top_p", "min_p", "typical_p", "seed", "logit_bias", "min_tokens", "ignore_eos"}
    | {"repetition_penalty", "presence_penalty", "frequency_penalty", "continuation"}
)


class ModelCard(Struct):
    id: str
    created: int
    object: Literal["model"] = "model"
    owned_by: Annotated[str, note("Always `workers`.")] = "workers"
    context_length: Annotated[int | None, note("The longest of any worker, in tokens.")] = None
    max_model_len: Annotated[int | None, note("vLLM's name for `context_length`.")] = None
    task: Annotated[Task, note("Whether it generates, embeds or reranks.")] = "generate"
    features: Annotated[list[str], note("What at least one of its workers can do.")] = []


class ModelCardList(Struct):
    data: Annotated[list[ModelCard], note("The models.")]
    object: Literal["list"] = "list"
    # Other servers refuse unknown fields, so a client needs to know before it sends ours.
    extensions: Annotated[list[str], note("Request fields that are ours alone.")] = field(
        default_factory=lambda: ["truncate", "priority"]
    )


class ErrorObject(Struct):
    message: Annotated[str, note("What went wrong.")]
    type: str
    param: Annotated[str | None, note("The field at fault.")]
    code: str


class ErrorResponse(Struct):
    error: ErrorObject


def model_card(model: ServedModel) -> ModelCard:
    length = model.context_length or None
    features = model.features & _FEATURES if model.task == "generate" else ()
    return ModelCard(
        model.name,
        model.created,
        context_length=length,
        max_model_len=length,
        task=model.task,
        features=sorted(features),
    )


def error_body(problem: Problem) -> ErrorResponse:
    usual = "server_error" if problem.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(problem.status, usual)
    return ErrorResponse(ErrorObject(problem.message, kind, problem.param, problem.code))


def frontend(parse: Callable[[bytes, ParseOptions], ParsedRequest] | None) -> Frontend:
    return Frontend(
        parse,
        encode_event=lambda chunk: b"data: %b\n\n" % lazy_json.encode(chunk),
        keep_alive=b": keep-alive\n\n",
        end_of_stream=b"data: [DONE]\n\n",
        error_body=error_body,
        error_type=ErrorResponse,
    )
