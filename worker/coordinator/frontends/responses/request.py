"""The body of a request for a response, and the job that it becomes."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from worker.coordinator.frontends import conversation, fields
from worker.coordinator.frontends.common_fields import (
    GenerationFields,
    ReasoningOptions,
    TemplateVariables,
)
from worker.coordinator.frontends.conversation import MAX_MESSAGES, Part
from worker.coordinator.frontends.fields import Checked, Object, Positive, note
from worker.coordinator.frontends.frontend import ParsedRequest, ParseOptions
from worker.coordinator.frontends.responses.shapes import (
    InputTokens,
    OutputText,
    ReasoningText,
    ResponseBody,
)
from worker.coordinator.frontends.responses.writer import OutputWriter, OwnName
from worker.protocol.job import MAX_TOOLS, GenerateJob, Image, Message, Role, invalid


class InputText(Struct, tag="input_text"):
    text: str


class InputRefusal(Struct, tag="refusal"):
    text: str = field(name="refusal")


class InputImage(Checked, tag="input_image"):
    image_url: str = ""
    file_id: Annotated[str, note("No file is stored: refused, or from a tool, a note.")] = ""
    detail: str | None = None


class InputFile(Struct, tag="input_file"):
    file_data: str = ""


ContentPart = InputText | OutputText | InputRefusal | InputImage | InputFile
InputContent = str | list[ContentPart]


class InputMessage(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: InputContent


class InputCall(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class InputCallOutput(Struct, tag="function_call_output"):
    call_id: str
    output: Annotated[InputContent, note("What the function returned.")]


class SummaryText(Struct, tag="summary_text"):
    text: str


class InputReasoning(Struct, tag="reasoning"):
    content: list[ReasoningText] = []
    summary: Annotated[list[SummaryText], note("Stands in for a missing `content`.")] = []


class ItemReference(Struct, tag="item_reference"):
    id: Annotated[str, note("Of an item of a stored response.")]


InputItem = InputMessage | InputCall | InputCallOutput | InputReasoning | ItemReference


class FunctionTool(Checked, tag="function"):
    name: str
    description: str | None = None
    parameters: Annotated[Object | None, note("The JSON Schema of the arguments.")] = None
    strict: bool = False


class NamespaceTool(Checked, tag="namespace"):
    """A group of functions. The model sees each as NAMESPACE__NAME."""

    name: Annotated[str, Meta(max_length=256), note("The group's name.")]
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)]
    description: Annotated[str, note("Goes before the first function's description.")] = ""


class FunctionChoice(Checked, tag="function"):
    name: str


class AllowedFunctions(Checked, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: Annotated[
        list[FunctionChoice], Meta(max_length=MAX_TOOLS), note("The model sees these.")
    ]


class TextFormat(Checked):
    type: Literal["text", "json_object", "json_schema"]
    schema: Object | None = None
    name: Annotated[str | None, note("No effect.")] = None
    description: Annotated[str | None, note("No effect: the model does not see it.")] = None
    strict: Annotated[bool, note("No effect: the schema always holds.")] = True


class TextOptions(Checked):
    format: TextFormat | None = None


class ResponseRequest(GenerationFields, kw_only=True):
    input: Annotated[
        str | Annotated[list[InputItem], Meta(max_length=MAX_MESSAGES)],
        note("A question, or the whole conversation, with the items of earlier responses."),
    ] = []
    instructions: str | None = None
    store: Annotated[bool, note("Keep the response, so that it can be referred to.")] = True
    background: bool = False
    previous_response_id: str | None = None
    max_output_tokens: Positive | None = None
    tools: Annotated[list[FunctionTool | NamespaceTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    text: Annotated[TextOptions, note("The answer's form.")] = field(default_factory=TextOptions)
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    truncation: Literal["auto", "disabled"] | None = None
    include: Annotated[list[str], note("No effect. Log probabilities are refused.")] = []
    stream_options: Annotated[Object, note("No effect.")] = {}
    max_tool_calls: Annotated[int | None, note("No effect: it limits hosted tools.")] = None
    image: Annotated[Object, note("No effect: images are not compressed.")] = {}
    metadata: Object = {}
    chat_template_kwargs: TemplateVariables = {}

    @property
    def items(self) -> list[InputItem]:
        return [InputMessage("user", self.input)] if isinstance(self.input, str) else self.input


def read(body: bytes, options: ParseOptions) -> ResponseRequest:
    """Raises JobError."""
    given = fields.decode(body)
    for item in given["input"] if isinstance(given.get("input"), list) else ():
        if isinstance(item, dict) and item.keys() | {"type"} == {"id", "type"}:
            item["type"] = item.get("type") or "item_reference"
    request = fields.read(given, ResponseRequest, options.ignored_fields)
    if "message.output_text.logprobs" in request.include:
        raise invalid("include", "cannot have log probabilities. Use /v1/chat/completions")
    if request.truncation:
        request.truncate = request.truncation == "auto"
    return request


def build(
    request: ResponseRequest, options: ParseOptions, response_id: str, created_at: int
) -> tuple[ParsedRequest, OutputWriter]:
    """For a request whose input is the whole conversation, with no reference. Raises JobError."""
    job = _job(request, options)
    empty = _empty_response(request, job, response_id, created_at)
    writer = OutputWriter(empty, _own_names(request.tools))
    return dataclasses.replace(request.parsed([job], writer), keep_alive=writer.keep_alive), writer


def build_count(request: ResponseRequest) -> ParsedRequest:
    """The same as one job that ends when its prompt is built, even one over the context."""
    return request.count(replace(_job(request, ParseOptions()), best_effort=True), InputTokens)


def _job(request: ResponseRequest, options: ParseOptions) -> GenerateJob:
    messages = conversation.turns(_pieces(request), joined_roles={"assistant"})
    if not messages:
        raise invalid("input", "is required")
    return replace(
        _with_tools(request.base_job(options, request.max_output_tokens, []), request),
        messages=messages,
        json_schema=_json_schema(request.text.format or TextFormat("text")),
        reasoning_effort=request.reasoning.job_effort,
        max_thinking_tokens=request.reasoning.max_tokens,
        template_kwargs=request.chat_template_kwargs,
    )


def _pieces(request: ResponseRequest) -> Iterator[Message]:
    if request.instructions:
        yield Message("system", request.instructions)
    for index, item in enumerate(request.items):
        match item:
            case InputMessage():
                role: Role = "system" if item.role == "developer" else item.role
                parts = _parts(item.content, role, f"input[{index}].content")
                yield conversation.message_of(role, parts)
            case InputCall():
                name = _full_name(item.namespace, item.name)
                call = conversation.earlier_call(item.call_id, name, item.arguments)
                yield Message("assistant", "", tool_calls=[call])
            case InputCallOutput():
                parts = _parts(item.output, "tool", f"input[{index}].output")
                yield conversation.message_of("tool", parts, tool_call_id=item.call_id)
            case InputReasoning():
                if thought := "\n".join(part.text for part in item.content or item.summary):
                    yield Message("assistant", "", reasoning_content=thought)


def _parts(content: InputContent, role: Role, path: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [_part(part, role, f"{path}[{place}]") for place, part in enumerate(content)]


def _part(part: ContentPart, role: Role, path: str) -> Part:
    if isinstance(part, InputFile):
        return conversation.data_url_text(part.file_data, role, f"{path}.file_data")
    if not isinstance(part, InputImage):
        return part.text
    if part.file_id and role != "tool":
        problem = "is not supported. No file is stored, so send an image as a data URL"
        raise invalid(f"{path}.file_id", problem)
    return Image(part.image_url, part.detail)


def _with_tools(job: GenerateJob, request: ResponseRequest) -> GenerateJob:
    tools = [
        conversation.function_tool(tool.name, tool.description, tool.parameters, tool.strict)
        for _, tool in _functions(request.tools)
    ]
    choice = request.tool_choice
    if isinstance(choice, AllowedFunctions):
        names = [tool.name for tool in choice.tools]
        return conversation.with_tools(job, tools, choice.mode, allowed=names)
    if isinstance(choice, FunctionChoice):
        return conversation.with_tools(job, tools, "required", choice.name)
    return conversation.with_tools(job, tools, choice)


def _functions(tools: list[FunctionTool | NamespaceTool]) -> Iterator[tuple[OwnName, FunctionTool]]:
    """Chat templates know no namespaces, so each function stands alone."""
    for tool in tools:
        if isinstance(tool, FunctionTool):
            yield (None, tool.name), tool
            continue
        for index, member in enumerate(tool.tools):
            texts = (tool.description if index == 0 else "", member.description)
            own, description = (tool.name, member.name), "\n".join(filter(None, texts))
            yield own, replace(member, name=_full_name(*own), description=description)


def _own_names(tools: list[FunctionTool | NamespaceTool]) -> dict[str, OwnName]:
    """By the name that the model sees. Raises JobError if a call could mean two functions."""
    names: dict[str, OwnName] = {}
    for own, function in _functions(tools):
        if names.setdefault(function.name, own) != own:
            raise invalid("tools", f"has two functions that are both {function.name[:100]!r}")
    return names


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _json_schema(wanted: TextFormat) -> Object | None:
    if (wanted.type == "json_schema") != (wanted.schema is not None):
        raise invalid("text.format.schema", "goes with the type json_schema, which requires it")
    return {"type": "object"} if wanted.type == "json_object" else wanted.schema


def _empty_response(
    request: ResponseRequest, job: GenerateJob, response_id: str, created_at: int
) -> ResponseBody:
    return ResponseBody(
        id=response_id,
        created_at=created_at,
        store=request.store,
        background=request.background,
        previous_response_id=request.previous_response_id,
        model=request.model,
        instructions=request.instructions,
        max_output_tokens=request.max_output_tokens,
        metadata=request.metadata,
        parallel_tool_calls=request.parallel_tool_calls,
        temperature=request.temperature,
        top_p=request.top_p,
        tool_choice=request.tool_choice,
        tools=request.tools,
        truncation="auto" if job.truncate else "disabled",
    )
