"""The body of a chat completion request, and the jobs that it becomes."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from worker.coordinator.frontends import conversation, fields
from worker.coordinator.frontends.common_fields import Effort, ReasoningOptions, TemplateVariables
from worker.coordinator.frontends.completions import writer
from worker.coordinator.frontends.completions.text_request import (
    MAX_CHOICES,
    CompletionFields,
    TokenLimit,
)
from worker.coordinator.frontends.completions.writer import CallStyle
from worker.coordinator.frontends.conversation import MAX_MESSAGES, Part
from worker.coordinator.frontends.fields import Checked, NonNegative, Object, Positive, note
from worker.coordinator.frontends.frontend import OneEventWriter, ParsedRequest, ParseOptions
from worker.coordinator.service import Begun
from worker.protocol.job import MAX_TOOLS, GenerateJob, Image, Message, Role, invalid

MAX_COPIED_TOOLS = 4 * MAX_TOOLS  # Each choice's worker renders and compiles them all.

Tools = Annotated[list[Object], Meta(max_length=MAX_TOOLS)]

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


class ImageUrl(Struct):
    url: Annotated[str, note("A base64 data URL. No other URL is fetched.")]
    detail: str | None = None


class ImagePart(Struct, tag="image_url"):
    image_url: str | ImageUrl


class FileContent(Struct):
    file_data: str = ""


class FilePart(Struct, tag="file"):
    file: Annotated[FileContent, note("A plain-text document.")]


ContentPart = TextPart | RefusalPart | ImagePart | FilePart


class FunctionCall(Struct):
    name: str
    arguments: str


class EarlierToolCall(Struct, tag="function"):
    id: str
    function: FunctionCall


class ChatMessage(Checked):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | list[ContentPart] | None, note("Texts are joined by newlines.")] = None
    refusal: str | None = None
    name: Annotated[str | None, note("Who speaks.")] = None
    reasoning_content: str | None = None
    reasoning: Annotated[str | None, note("Another name for `reasoning_content`.")] = None
    tool_calls: list[EarlierToolCall] = []
    tool_call_id: Annotated[str | None, note("The call that a tool's message answers.")] = None
    function_call: FunctionCall | None = None
    partial: Annotated[bool, note("On a last assistant message: continue its content.")] = False
    prefix: Annotated[bool, note("Another name for `partial`.")] = False


class ExtraConfigs(Checked, omit_defaults=True):
    """rtp-llm's defaults, which the request's own fields override."""

    max_new_tokens: Annotated[Positive | None, note("For `max_tokens`.")] = None
    max_thinking_tokens: NonNegative | None = None
    num_return_sequences: Annotated[int, Meta(ge=0, le=MAX_CHOICES), note("For `n`.")] = 0
    do_sample: Annotated[bool, note("false is temperature 0.")] = True
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    random_seed: Annotated[int | None, note("For `seed`.")] = None
    stop_words_str: Annotated[list[str] | None, note("For `stop`.")] = None
    chat_id: str | None = None
    chat_template_kwargs: Object | None = None


class ExtendFields(Struct):
    """Any other field is only a note for rtp-llm's log, and is ignored."""

    max_thinking_tokens: NonNegative | None = None


class FunctionName(Struct):
    name: str


class NamedTool(Struct, tag="function"):
    function: FunctionName


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[
        list[NamedTool], Meta(max_length=MAX_TOOLS), note("The model sees only these.")
    ]


class AllowedToolsChoice(Struct, tag="allowed_tools"):
    allowed_tools: Annotated[AllowedTools, note("Some of the request's tools.")]


class JsonSchema(Struct):
    schema: Object | None = None


class ResponseFormat(Checked):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Annotated[JsonSchema | None, note("With the type `json_schema`.")] = None
    schema: Annotated[Object | None, note("Where llama.cpp's clients put the schema.")] = None


class ChatRequest(CompletionFields, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(max_length=MAX_MESSAGES)]
    max_tokens: Annotated[TokenLimit, note("-1 is all that the context leaves.")] = -1
    max_completion_tokens: Annotated[TokenLimit | None, note("Overrides `max_tokens`.")] = None
    logprobs: Annotated[bool, note("Report each token's log probability.")] = False
    top_logprobs: Annotated[int, note("Up to 20 alternatives. Needs `logprobs`.")] = 0
    response_format: Annotated[ResponseFormat | None, note("Makes the answer JSON.")] = None
    # Tools stay as they came: the template writes them into the prompt, key order and all.
    tools: Annotated[Tools, note("Function tools, in OpenAI's shape.")] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[Tools, note("The older form of `tools`.")] = []
    function_call: Annotated[
        Literal["auto", "none"] | FunctionName, note("The older form of `tool_choice`.")
    ] = "auto"
    reasoning_effort: Effort = None
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    max_thinking_tokens: Annotated[int | None, note("Closes the thinking after so many.")] = None
    continue_final_message: Annotated[bool, note("As `partial` on the last message.")] = False
    add_generation_prompt: Annotated[
        bool | None, note("false goes with `continue_final_message`.")
    ] = None
    chat_template_kwargs: TemplateVariables = {}
    user_template: Annotated[str | None, note("A Jinja template, if the worker allows it.")] = None
    debug_info: Annotated[bool, note("Describe the prompt, as /v1/chat/render does.")] = False
    extra_configs: Annotated[ExtraConfigs | None, note("Defaults, as rtp-llm takes them.")] = None
    extend_fields: Annotated[ExtendFields | None, note("As rtp-llm takes them.")] = None


def parse(body: bytes, options: ParseOptions) -> ParsedRequest:
    """Raises JobError."""
    given = {name: value for name, value in fields.decode(body).items() if value is not None}
    given = _rtp_llm_defaults(given, options.ignored_fields) | given
    request = fields.read(given, ChatRequest, options.ignored_fields)
    if request.n * len(request.tools or request.functions) > MAX_COPIED_TOOLS:
        raise invalid("n", f"times the number of tools may be at most {MAX_COPIED_TOOLS}")

    budget = request.max_thinking_tokens
    job = replace(
        _with_tools(request.base_job(options, _max_tokens(request), request.stops), request),
        messages=_job_messages(request.messages),
        partial=_is_partial(request),
        top_logprobs=_top_logprobs(request),
        json_schema=_json_schema(request.response_format or ResponseFormat("text")),
        reasoning_effort=request.reasoning_effort or request.reasoning.job_effort,
        max_thinking_tokens=request.reasoning.max_tokens if budget is None else budget,
        template_kwargs=request.chat_template_kwargs,
        user_template=request.user_template,
        debug=request.debug_info,
    )
    style = _call_style(request)
    choices = [writer.ChatChoiceWriter(i, style, request.logprobs) for i in range(request.n)]
    return request.completion(request.fan_out(job, len(body)), choices)


def parse_render(body: bytes, options: ParseOptions) -> ParsedRequest:
    """The same body, as one job that ends when its prompt is built. Raises JobError."""
    return parse(body, options).render_only(OneEventWriter(Begun, _description))


def _description(begun: Begun) -> Object:
    return (begun.debug or {}) | {"truncated": begun.truncated}


def _max_tokens(request: ChatRequest) -> int:
    for name in ("max_tokens", "max_completion_tokens"):
        if getattr(request, name) == 0:
            raise invalid(name, "must be above 0, or -1 for no limit")
    return request.max_completion_tokens or request.max_tokens


def _with_tools(job: GenerateJob, request: ChatRequest) -> GenerateJob:
    if request.functions and (request.tools or request.tool_choice != "auto"):
        raise invalid("functions", "cannot be combined with tools or tool_choice")
    if request.tools and request.function_call != "auto":
        raise invalid("function_call", "goes with functions. With tools, use tool_choice")
    tools = request.tools or [{"type": "function", "function": f} for f in request.functions]
    choice = request.tool_choice if request.function_call == "auto" else request.function_call
    if isinstance(choice, AllowedToolsChoice):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return conversation.with_tools(job, tools, choice.allowed_tools.mode, allowed=names)
    if isinstance(choice, NamedTool):
        choice = choice.function
    if isinstance(choice, FunctionName):
        return conversation.with_tools(job, tools, "required", choice.name)
    return conversation.with_tools(job, tools, choice)


def _call_style(request: ChatRequest) -> CallStyle:
    if request.functions:
        return "function"
    return "tools" if request.parallel_tool_calls else "one_tool"


def _is_partial(request: ChatRequest) -> bool:
    is_partial = request.continue_final_message or any(
        message.partial or message.prefix for message in request.messages[-1:]
    )
    if request.add_generation_prompt == is_partial:
        raise invalid("add_generation_prompt", "must be the opposite of continue_final_message")
    return is_partial


def _top_logprobs(request: ChatRequest) -> int | None:
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    return request.top_logprobs if request.logprobs else None


def _json_schema(wanted: ResponseFormat) -> Object | None:
    places = (wanted.json_schema and wanted.json_schema.schema, wanted.schema)
    schemas = [schema for schema in places if isinstance(schema, dict)]
    if len(schemas) > (wanted.type != "text"):
        raise invalid("response_format", "takes one schema, and only with a JSON type")
    if not schemas and (wanted.type == "json_schema" or wanted.json_schema):
        problem = 'must hold the schema under the key "schema". For any JSON, use json_object'
        raise invalid("response_format.json_schema", problem)
    if wanted.type == "text":
        return None
    return schemas[0] if schemas else {"type": "object"}


def _job_messages(messages: list[ChatMessage]) -> list[Message]:
    """Raises JobError."""
    converted = []
    older_call_id = None  # The older calls have no ids, but templates pair results with calls.
    for index, message in enumerate(messages):
        role, text = message.role, message.content
        is_only_text = message == ChatMessage(role=role, content=text) and role != "function"
        if isinstance(text, str) and is_only_text:  # Most are, and a long chat has hundreds.
            converted.append(Message(_ROLES[role], text))
            continue
        _validate_message(message, f"messages[{index}].", is_last=index == len(messages) - 1)
        calls = [(call.id, call.function) for call in message.tool_calls]
        if message.function_call:
            older_call_id = f"call{index:05}"
            calls.append((older_call_id, message.function_call))
        converted.append(
            conversation.message_of(
                _ROLES[role],
                _parts(message, f"messages[{index}].content"),
                name=message.name or None,
                reasoning_content=message.reasoning_content or message.reasoning or None,
                tool_calls=[conversation.earlier_call(i, f.name, f.arguments) for i, f in calls]
                or None,
                tool_call_id=older_call_id if role == "function" else message.tool_call_id,
            )
        )
    return conversation.results_in_call_order(converted)


def _parts(message: ChatMessage, path: str) -> list[Part]:
    content, role = message.content or [], _ROLES[message.role]
    given = [TextPart(content)] if isinstance(content, str) else content
    parts = [_part(part, role, f"{path}[{place}]") for place, part in enumerate(given)]
    return [*parts, message.refusal] if message.refusal else parts


def _part(part: ContentPart, role: Role, path: str) -> Part:
    if isinstance(part, FilePart):
        return conversation.data_url_text(part.file.file_data, role, f"{path}.file")
    if not isinstance(part, ImagePart):
        return part.text
    image = part.image_url
    return Image(image) if isinstance(image, str) else Image(image.url, image.detail)


def _validate_message(message: ChatMessage, prefix: str, is_last: bool) -> None:
    for name in ("partial", "prefix"):
        if getattr(message, name) and not (is_last and message.role == "assistant"):
            raise invalid(prefix + name, "is only for a last message by the assistant")
    if message.role == "assistant":
        return
    if message.content is None and message.role != "function":
        raise invalid(prefix + "content", "is required")
    for name in ("tool_calls", "function_call", "reasoning_content", "reasoning", "refusal"):
        if getattr(message, name):
            raise invalid(prefix + name, "is only for the assistant's messages")


def _rtp_llm_defaults(request: Object, ignored: frozenset[str]) -> Object:
    """Raises JobError. A wrong type is left for the request's own conversion to name."""
    values: dict[str, Any] = {}
    if isinstance(extra := request.get("extra_configs"), dict) and "extra_configs" not in ignored:
        configs = msgspec.to_builtins(fields.read(extra, ExtraConfigs, ignored, "extra_configs."))
        if not configs.pop("do_sample", True):
            configs["temperature"] = 0
        values = {_RTP_LLM_NAMES.get(name, name): value for name, value in configs.items()}
    if isinstance(more := request.get("extend_fields"), dict) and "extend_fields" not in ignored:
        budget = fields.read(more, ExtendFields, ignored, "extend_fields.").max_thinking_tokens
        if budget is not None:
            values["max_thinking_tokens"] = budget
    return values
