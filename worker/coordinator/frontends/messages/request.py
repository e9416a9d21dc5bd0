"""The body of a request for a message, and the job that it becomes."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from worker.coordinator.frontends import conversation, fields
from worker.coordinator.frontends.common_fields import (
    Effort,
    GenerationFields,
    Stops,
    TemplateVariables,
)
from worker.coordinator.frontends.conversation import MAX_MESSAGES, Part
from worker.coordinator.frontends.fields import Checked, NonNegative, Object, Positive, note
from worker.coordinator.frontends.frontend import ParsedRequest, ParseOptions
from worker.coordinator.frontends.messages.writer import (
    MessageWriter,
    TextBlock,
    ThinkingBlock,
    TokenCount,
    ToolUseBlock,
)
from worker.coordinator.tool_images import IMAGE_NOTE
from worker.protocol import codec
from worker.protocol.job import MAX_TOOLS, GenerateJob, Image, Message, Role, invalid

_THINKING_ON = {"enable_thinking": True, "thinking": True}  # Templates read one or the other.
# Claude Code's first system block is a note for Anthropic's servers. It differs between
# conversations, so in a prompt it would keep them from sharing the server's cache.
_BILLING_NOTE = "x-anthropic-billing-header:"


class Base64Source(Struct, tag="base64"):
    media_type: Annotated[str, note("Such as `image/png`.")]
    data: Annotated[str, note("The file, in base64.")]


class UrlSource(Struct, tag="url"):
    """Never fetched. In a tool's result it becomes a note, and elsewhere it is refused."""


class FileSource(Struct, tag="file"):
    """No file is stored. In a tool's result it becomes a note, and elsewhere it is refused."""


class ImageBlock(Checked, tag="image"):
    source: Annotated[Base64Source | UrlSource | FileSource, note("The image itself.")]
    transformations: Annotated[Object, note("No effect: the server scales as it must.")] = {}


class TextSource(Struct, tag="text"):
    data: Annotated[str, note("The document's text.")]


class ContentSource(Struct, tag="content"):
    content: str | list[TextBlock | ImageBlock]


class DocumentBlock(Checked, tag="document"):
    source: Annotated[
        TextSource | ContentSource | Base64Source | UrlSource | FileSource,
        note("Plain text. Any other file is refused, or in a tool's result becomes a note."),
    ]
    title: Annotated[str, note("Goes before the text.")] = ""
    context: Annotated[str, note("Goes before the text.")] = ""
    citations: Annotated[Object, note("None are made, so only a tool may enable them.")] = {}


class SearchResultBlock(Struct, tag="search_result"):
    title: Annotated[str, note("Goes before the text.")]
    source: Annotated[str, note("Goes before the text.")]
    content: list[TextBlock]


class ToolReferenceBlock(Struct, tag="tool_reference"):
    tool_name: Annotated[str, note("A tool that the client's search found.")]


Content = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: Annotated[str, note("The call that this answers.")]
    content: str | list[Content] = ""
    is_error: Annotated[bool, note("The model sees `Error:` before the content.")] = False
    status: Annotated[Literal["completed", "failed"], note("`failed` is `is_error`.")] = "completed"


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    """Left out, as only Anthropic's models can read it."""


Block = Content | ToolUseBlock | ToolResultBlock | ThinkingBlock | RedactedThinkingBlock


class TurnConfig(Checked):
    effort: Effort = None


class AnthropicMessage(Checked):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block] | None = None
    output_config: Annotated[TurnConfig | None, note("The effort from here on.")] = None
    clear_at: Annotated[
        Literal["never", "next_user_message"], note("When the model no longer sees the message.")
    ] = "never"


class CustomTool(Checked, tag="custom"):
    name: str
    input_schema: Annotated[Object, note("The JSON Schema of the arguments.")]
    description: str | None = None
    input_examples: Annotated[list[Object], note("They follow the description.")] = []
    strict: bool = False


class ToolUseChoice(Checked):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Annotated[str | None, note("With the type `tool`: the one to call.")] = None
    disable_parallel_tool_use: Annotated[bool, note("Keeps only the first call.")] = False


class ThinkingOptions(Checked):
    type: Annotated[
        Literal["enabled", "disabled", "adaptive", "between_tools"],
        note("The last two leave it to the model."),
    ] = "adaptive"
    budget_tokens: Annotated[NonNegative | None, note("Closes the thinking after so many.")] = None
    display: Annotated[str | None, note("No effect: the thinking comes in full.")] = None


class OutputFormat(Checked, tag="json_schema"):
    schema: Object


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None


class KeepThinking(Checked, tag="clear_thinking_20251015"):
    keep: Annotated[Literal["all"] | Object, note("No effect: the template decides.")] = "all"


class ContextManagement(Checked):
    edits: Annotated[list[KeepThinking], note("Only the one that Claude Code sends.")] = []


class CountRequest(GenerationFields, kw_only=True):
    messages: Annotated[
        list[AnthropicMessage],
        Meta(max_length=MAX_MESSAGES),
        note("The conversation. The answer continues a last message by the assistant."),
    ]
    system: Annotated[str | list[TextBlock], note("The system prompt.")] = ""
    max_tokens: Positive | None = None
    stop_sequences: Annotated[Stops, note("Texts that end the answer.")] = []
    tools: Annotated[list[CustomTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolUseChoice = field(default_factory=ToolUseChoice)
    thinking: Annotated[ThinkingOptions, note("Whether and how long the model thinks.")] = field(
        default_factory=ThinkingOptions
    )
    output_config: Annotated[OutputConfig, note("The answer's form.")] = field(
        default_factory=OutputConfig
    )
    output_format: Annotated[OutputFormat | None, note("The older `output_config.format`.")] = None
    context_management: Annotated[ContextManagement | None, note("No effect.")] = None
    chat_template_kwargs: TemplateVariables = {}


class MessageRequest(CountRequest, kw_only=True):
    max_tokens: Positive


def parse(body: bytes, options: ParseOptions) -> ParsedRequest:
    """Raises JobError."""
    request = fields.read(fields.decode(body), MessageRequest, options.ignored_fields)
    job = _job(request, options)
    if job.partial and not _has_plain_prefill(job):
        problem = "may end with the assistant's turn only if it is all text and follows a question"
        raise invalid("messages", f"{problem}, and neither a call nor a format is forced")
    parallel_calls = not request.tool_choice.disable_parallel_tool_use
    return request.parsed([job], MessageWriter(request.model, parallel_calls, request.stream))


def parse_count(body: bytes, options: ParseOptions) -> ParsedRequest:
    """One job that ends when its prompt is built. Raises JobError."""
    request = fields.read(fields.decode(body), CountRequest, options.ignored_fields)
    job = _job(request, options)
    # Clients also count what could not be answered: a whole transcript, or one over the context.
    job = replace(job, partial=_has_plain_prefill(job), truncate=False, best_effort=True)
    return request.count(job, TokenCount)


def _job(request: CountRequest, options: ParseOptions) -> GenerateJob:
    job = request.base_job(options, request.max_tokens, request.stop_sequences)
    messages = conversation.turns(_pieces(request), joined_roles={"user", "assistant"})
    if request.output_config.format and request.output_format:
        raise invalid("output_format", "cannot be combined with output_config.format")
    thinking, wanted = request.thinking, request.output_config.format or request.output_format
    budget = thinking.budget_tokens
    if budget is not None and request.max_tokens and budget >= request.max_tokens - 1:
        budget = None  # It could never act, so no worker should be passed over for lacking it.
    variables = _THINKING_ON if thinking.type == "enabled" else {}
    return replace(
        _with_tools(job, request),
        messages=messages,
        partial=bool(messages) and messages[-1].role == "assistant",
        report_stop=bool(job.stop),
        json_schema=wanted.schema if wanted else None,
        reasoning_effort=_effort(request),
        max_thinking_tokens=budget,
        template_kwargs=variables | request.chat_template_kwargs,
    )


def _has_plain_prefill(job: GenerateJob) -> bool:
    if not job.partial or job.is_constrained or len(job.messages) == 1:
        return False
    return not (job.messages[-1].tool_calls or job.messages[-1].reasoning_content)


def _effort(request: CountRequest) -> str | None:
    if request.thinking.type == "disabled":
        return "none"
    configs = [request.output_config, *(message.output_config for message in request.messages)]
    return next((each.effort for each in reversed(configs) if each and each.effort), None)


def _with_tools(job: GenerateJob, request: CountRequest) -> GenerateJob:
    tools = [
        conversation.function_tool(tool.name, _description(tool), tool.input_schema, tool.strict)
        for tool in request.tools
    ]
    choice = request.tool_choice
    if (choice.type == "tool") != (choice.name is not None):
        raise invalid("tool_choice.name", "goes with the type tool, which requires it")
    if choice.type == "any" or choice.type == "tool":
        return conversation.with_tools(job, tools, "required", choice.name)
    return conversation.with_tools(job, tools, choice.type)


def _description(tool: CustomTool) -> str | None:
    examples = [f"Example input: {codec.encode(each).decode()}" for each in tool.input_examples]
    return "\n".join(filter(None, [tool.description, *examples])) or tool.description


def _pieces(request: CountRequest) -> Iterator[Message]:
    system = [TextBlock(request.system)] if isinstance(request.system, str) else request.system
    if texts := [b.text for b in system if b.text and not _is_billing_note(b.text)]:
        yield conversation.message_of("system", texts)
    last_question = max((i for i, m in enumerate(request.messages) if m.role == "user"), default=0)
    for index, message in enumerate(request.messages):
        content, path = message.content or "", f"messages[{index}].content"
        if message.role == "system":
            if not content or (message.clear_at != "never" and index < last_question):
                continue
        elif message.content is None:
            raise invalid(path, "is required")
        blocks = [TextBlock(content)] if isinstance(content, str) else content
        for place, block in enumerate(blocks):
            yield _piece(block, message.role, f"{path}[{place}]")


def _is_billing_note(text: str) -> bool:
    return text.startswith(_BILLING_NOTE) and "\n" not in text.strip()


def _piece(block: Block, role: Role, path: str) -> Message:
    match block, role:
        case TextBlock(), _:
            return Message(role, block.text)
        case ImageBlock() | DocumentBlock() | SearchResultBlock(), _:
            return conversation.message_of(role, _parts(block, role, path))
        case ToolResultBlock(), "user":
            parts = _all_parts(block.content, "tool", f"{path}.content")
            if block.is_error or block.status == "failed":
                parts.insert(0, "Error:")
            return conversation.message_of("tool", parts, tool_call_id=block.tool_use_id)
        case ToolUseBlock(), "assistant":
            arguments = codec.encode(block.input).decode()
            call = conversation.earlier_call(block.id, block.name, arguments)
            return Message(role, "", tool_calls=[call])
        case ThinkingBlock(), "assistant":
            return Message(role, "", reasoning_content=block.thinking)
        case RedactedThinkingBlock(), "assistant":
            return Message(role, "")
    raise invalid(path, f"cannot be in a message of the role {role}")


def _all_parts(content: str | Sequence[Content], role: Role, path: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [part for i, block in enumerate(content) for part in _parts(block, role, f"{path}[{i}]")]


def _parts(block: Content, role: Role, path: str) -> list[Part]:
    match block:
        case TextBlock():
            return [block.text]
        case ToolReferenceBlock():  # Its definition is in the prompt with the others.
            return [f"You can now call the tool {block.tool_name}."]
        case SearchResultBlock():
            return [block.title, block.source, *_all_parts(block.content, role, path)]
        case DocumentBlock(citations={"enabled": True}) if role != "tool":
            raise invalid(f"{path}.citations", "is not supported")
        case DocumentBlock():
            heading = filter(None, [block.title, block.context])
            return [*heading, *_document(block, role, f"{path}.source")]
        case ImageBlock(source=Base64Source() as source):
            return [Image(f"data:{source.media_type};base64,{source.data}")]
    if role == "tool":
        return [IMAGE_NOTE]
    raise invalid(f"{path}.source.type", "must be base64. No URL or file is ever fetched")


def _document(block: DocumentBlock, role: Role, path: str) -> list[Part]:
    match block.source:
        case TextSource(data):
            return [data]
        case ContentSource(content):
            return _all_parts(content, role, f"{path}.content")
        case Base64Source(media_type, data):
            return [conversation.file_text(media_type, data, role, path)]
    return [conversation.file_text("", "", role, path)]
