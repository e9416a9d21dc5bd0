"""The body of a chat completion request, and the jobs that it becomes."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from worker.coordinator.frontends import fields
from worker.coordinator.frontends.completions import writer
from worker.coordinator.frontends.completions.text_request import MAX_CHOICES, CompletionFields
from worker.coordinator.frontends.completions.writer import CallStyle, FunctionCall
from worker.coordinator.frontends.fields import NonNegative, Positive, note
from worker.coordinator.frontends.frontend import ParsedRequest, ParseOptions
from worker.protocol.job import Job, Message, Role, invalid, require_shallow

Object = dict[str, Any]

MAX_MESSAGES = 16_384

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_RTP_LLM_NAMES = {
    "max_new_tokens": "max_tokens",
    "num_return_sequences": "n",
    "random_seed": "seed",
    "stop_words_str": "stop",
}


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    text: str = field(name="refusal")


class EarlierToolCall(Struct, kw_only=True):
    id: str
    type: Literal["function"] | None = None  # Null where a client joined a stream's deltas.
    function: FunctionCall


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        str | list[TextPart | RefusalPart] | None, note("Parts are joined by newlines.")
    ] = None
    refusal: Annotated[str | None, note("Read as more content.")] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierToolCall] = []
    tool_call_id: str | None = None
    function_call: Annotated[FunctionCall | None, note("The older form of `tool_calls`.")] = None
    partial: Annotated[bool, note("On a last assistant message: continue its content.")] = False


class ExtraConfigs(Struct, omit_defaults=True):
    """rtp-llm's defaults, which the request's own fields override."""

    max_new_tokens: Positive | None = None
    max_thinking_tokens: NonNegative | None = None
    num_return_sequences: Annotated[int, Meta(ge=0, le=MAX_CHOICES)] = 0
    do_sample: Annotated[bool, note("false is temperature 0.")] = True
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    random_seed: int | None = None
    stop_words_str: list[str] | None = None
    chat_id: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ExtendFields(Struct):
    """Any other field is only a note for rtp-llm's log, and is ignored."""

    max_thinking_tokens: NonNegative | None = None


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


class ChatRequest(CompletionFields, kw_only=True):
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


def parse(body: bytes, options: ParseOptions) -> ParsedRequest:
    """Raises JobError."""
    given = fields.supported(fields.decode(body), ChatRequest)
    given = _rtp_llm_defaults(given) | given
    if isinstance(given.get("extra_configs"), dict):
        del given["extra_configs"]
    if "messages" in given:
        given["messages"] = _supported_messages(given["messages"])
    if isinstance(wanted := given.get("response_format"), dict):
        given["response_format"] = fields.supported(wanted, ResponseFormat, "response_format.")
    for name in ("tools", "functions", "response_format", "chat_template_kwargs"):
        require_shallow(name, given.get(name))
    request = fields.convert(given, ChatRequest)
    request.max_tokens = request.max_completion_tokens or request.max_tokens

    job = replace(
        _with_tools(request.base_job(options.truncate), request),
        messages=_job_messages(request.messages),
        partial=any(message.partial for message in request.messages),
        top_logprobs=_top_logprobs(request),
        json_schema=_json_schema(request.response_format),
        max_thinking_tokens=request.max_thinking_tokens,
        template_kwargs=request.chat_template_kwargs,
        user_template=request.user_template,
        debug=request.debug_info,
    )
    opening = _opening(job.messages)
    style = _call_style(request)
    choices = [writer.ChatChoiceWriter(i, style, request.logprobs) for i in range(request.n)]
    return request.parsed(request.fan_out(job), choices, opening, len(job.messages) > len(opening))


def parse_render(body: bytes, options: ParseOptions) -> ParsedRequest:
    """The same body, as one job that ends when its prompt is built. Raises JobError."""
    chat = parse(body, options)
    job = replace(chat.jobs[0], render_only=True)
    return ParsedRequest(chat.model, [job], chat.affinity, writer.RenderWriter())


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


def _supported_messages(messages: Any) -> Any:
    """`fields.supported` for each message. A wrong type is left for `fields.convert` to name."""
    if not isinstance(messages, list):
        return messages
    if len(messages) > MAX_MESSAGES:
        raise invalid("messages", f"takes at most {MAX_MESSAGES} messages")
    return [
        fields.supported(message, ChatMessage, f"messages[{index}].")
        if isinstance(message, dict)
        else message
        for index, message in enumerate(messages)
    ]


def _job_messages(messages: list[ChatMessage]) -> list[Message]:
    """Raises JobError."""
    converted = []
    older_call_id = None  # The older calls have no ids, but templates pair results with calls.
    for index, message in enumerate(messages):
        _validate_message(message, f"messages[{index}].", is_last=index == len(messages) - 1)
        calls = message.tool_calls
        if message.function_call:
            older_call_id = f"call{index:05}"
            calls = [*calls, EarlierToolCall(id=older_call_id, function=message.function_call)]
        converted.append(
            Message(
                _ROLES[message.role],
                _text(message),
                name=message.name or None,
                reasoning_content=message.reasoning_content or None,
                tool_calls=[msgspec.to_builtins(call) | {"type": "function"} for call in calls]
                or None,
                tool_call_id=older_call_id if message.role == "function" else message.tool_call_id,
            )
        )
    return converted


def _text(message: ChatMessage) -> str:
    content = message.content or []
    texts = [content] if isinstance(content, str) else [part.text for part in content]
    return "\n".join([*texts, message.refusal] if message.refusal else texts)


def _validate_message(message: ChatMessage, prefix: str, is_last: bool) -> None:
    if message.partial and not (is_last and message.role == "assistant"):
        raise invalid(prefix + "partial", "is only for a last message by the assistant")
    if message.role == "assistant":
        return
    if message.content is None and message.role != "function":
        raise invalid(prefix + "content", "is required")
    for name in ("tool_calls", "function_call", "reasoning_content", "refusal"):
        if getattr(message, name):
            raise invalid(prefix + name, "is only for the assistant's messages")


def _rtp_llm_defaults(request: dict[str, Any]) -> dict[str, Any]:
    """Raises JobError. A wrong type is left for the request's own conversion to name."""
    values: dict[str, Any] = {}
    if isinstance(extra := request.get("extra_configs"), dict):
        prefix = "extra_configs."
        given = fields.supported(extra, ExtraConfigs, prefix)
        require_shallow("extra_configs", given)
        configs = msgspec.to_builtins(fields.convert(given, ExtraConfigs, prefix))
        if not configs.pop("do_sample", True):
            configs["temperature"] = 0
        values = {_RTP_LLM_NAMES.get(name, name): value for name, value in configs.items()}
    if isinstance(extended := request.get("extend_fields"), dict):
        budget = fields.convert(extended, ExtendFields, "extend_fields.").max_thinking_tokens
        if budget is not None:
            values["max_thinking_tokens"] = budget
    return values
