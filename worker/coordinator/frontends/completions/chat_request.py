"""The body of a chat completion request, as an order."""

from typing import Annotated, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from worker.coordinator.frontends import fields
from worker.coordinator.frontends.completions import chat_messages, extra_configs
from worker.coordinator.frontends.completions.chat_messages import ChatMessage
from worker.coordinator.frontends.completions.extra_configs import ExtendFields, ExtraConfigs
from worker.coordinator.frontends.completions.order import Order, Positive, Request, note
from worker.coordinator.frontends.completions.writers import CallStyle, ChatWriter
from worker.protocol.job import Job, Message, invalid, require_shallow

Object = dict[str, Any]


class FunctionName(Struct):
    name: str


class NamedTool(Struct):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Struct):
    schema: Object | None = None


class ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: Annotated[Object | None, note("Where llama.cpp's clients put it.")] = None


class ChatRequest(Request, kw_only=True):
    messages: list[ChatMessage]
    max_completion_tokens: Annotated[Positive | None, note("Overrides `max_tokens`.")] = None
    logprobs: bool = False
    top_logprobs: Annotated[int, note("Up to 20 alternatives. Needs `logprobs`.")] = 0
    response_format: ResponseFormat = ResponseFormat("text")
    # Tools stay as they came: the template writes them into the prompt, key order and all.
    tools: Annotated[list[Object], note("Function tools, in OpenAI's shape.")] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: Annotated[bool, note("false keeps only the first call.")] = True
    functions: Annotated[list[Object], note("The older form of `tools`.")] = []
    function_call: Literal["auto", "none"] | FunctionName = "auto"
    max_thinking_tokens: Annotated[int | None, note("Closes the thinking after so many.")] = None
    chat_template_kwargs: Annotated[Object, note("Variables for the chat template.")] = {}
    user_template: Annotated[str | None, note("A Jinja template, if the worker allows it.")] = None
    debug_info: Annotated[bool, note("Describe the prompt, as /v1/chat/render does.")] = False
    extra_configs: ExtraConfigs | None = None
    extend_fields: ExtendFields | None = None


def parse(body: bytes, truncate_by_default: bool) -> Order:
    """Raises JobError."""
    given = fields.supported(fields.decode(body), ChatRequest)
    given = extra_configs.defaults(given) | given
    if isinstance(given.get("extra_configs"), dict):
        del given["extra_configs"]
    if "messages" in given:
        given["messages"] = chat_messages.supported(given["messages"])
    if isinstance(wanted := given.get("response_format"), dict):
        given["response_format"] = fields.supported(wanted, ResponseFormat, "response_format.")
    for name in ("tools", "functions", "response_format", "chat_template_kwargs"):
        require_shallow(name, given.get(name))
    request = fields.convert(given, ChatRequest)
    request.max_tokens = request.max_completion_tokens or request.max_tokens

    job = replace(
        _with_tools(request.base_job(truncate_by_default), request),
        messages=chat_messages.for_job(request.messages),
        partial=any(message.partial for message in request.messages),
        top_logprobs=_top_logprobs(request),
        json_schema=_json_schema(request.response_format),
        max_thinking_tokens=request.max_thinking_tokens,
        template_kwargs=request.chat_template_kwargs,
        user_template=request.user_template,
        debug=request.debug_info,
    )
    opening = _opening(job.messages)
    return Order(
        request,
        request.fan_out(job),
        [ChatWriter(index, _call_style(request), request.logprobs) for index in range(request.n)],
        request.conversation(opening, has_history=len(job.messages) > len(opening)),
    )


def _with_tools(job: Job, request: ChatRequest) -> Job:
    if request.functions and (request.tools or request.tool_choice != "auto"):
        raise invalid("functions", "cannot be combined with tools or tool_choice")
    if request.tools and request.function_call != "auto":
        raise invalid("function_call", "goes with functions. With tools, use tool_choice")
    tools = request.tools or [{"type": "function", "function": f} for f in request.functions]
    choice = request.tool_choice if request.function_call == "auto" else request.function_call
    if isinstance(choice, NamedTool):
        choice = choice.function
    if isinstance(choice, FunctionName):
        return replace(job, tools=tools, tool_choice="required", tool_name=choice.name)
    return replace(job, tools=tools, tool_choice=choice) if tools or choice == "required" else job


def _call_style(request: ChatRequest) -> CallStyle:
    if request.functions:
        return "function"
    return "tools" if request.parallel_tool_calls else "one_tool"


def _top_logprobs(request: ChatRequest) -> int | None:
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    return request.top_logprobs if request.logprobs else None


def _json_schema(wanted: ResponseFormat) -> Object | None:
    places = (wanted.json_schema and wanted.json_schema.schema, wanted.schema)
    schemas = [schema for schema in places if isinstance(schema, dict)]
    if len(schemas) > (wanted.type != "text"):
        raise invalid("response_format", "takes one schema, and only with a JSON type")
    if wanted.type == "text":
        return None
    if wanted.type == "json_schema" and not (wanted.json_schema or schemas):
        raise invalid("response_format.json_schema", "is required")
    return schemas[0] if schemas else {"type": "object"}


def _opening(messages: list[Message]) -> list[Message]:
    """Up to the first question, as a system prompt alone is common to many conversations."""
    questions = (index for index, message in enumerate(messages) if message.role == "user")
    return messages[: next(questions, 0) + 1]
