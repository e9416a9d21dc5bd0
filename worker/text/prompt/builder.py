"""Builds a job's prompt: defused, rendered and within the budget."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from worker.protocol.job import Job, JobError, Message, invalid
from worker.text import tags
from worker.text.prompt import tools
from worker.text.prompt.budget import Budget, Fit
from worker.text.prompt.formats import Chat, Format
from worker.text.prompt.markers import Defuser
from worker.text.vocabulary import Vocabulary

RenderUserTemplate = Callable[[str, Chat, Mapping[str, Any]], str]
Defuse = Callable[[Any], Any]
Opening = Callable[[str], str]  # Given a rendered prompt, how the answer is to begin.

_LONG_CHARACTERS = 2**16
_LONG_CHARACTERS_PER_TOKEN = 8

# These would steer the renderer itself or replace its markers, not fill in the template.
_RESERVED_VARIABLES = frozenset(
    {"messages", "conversation", "conversations", "tools", "chat_template", "add_generation_prompt"}
    | {"continue_final_message", "return_assistant_tokens_mask"}
)


class PromptBuilder:
    """Turns a job's conversation into the text and ids that the model reads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_format: Format,
        render_user_template: RenderUserTemplate | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._format = prompt_format
        self._render_user_template = render_user_template
        markers = prompt_format.markers | set(vocabulary.special.values())
        self.defuser = Defuser(markers, vocabulary.normalize)
        self._tags_calls = tags.TOOL_CALL in prompt_format.markers

    def build(
        self, job: Job, tokens: int, instruction: str = "", opening: Opening | None = None
    ) -> Fit:
        """`instruction` goes before the last user message and is never cut. Raises JobError."""
        if job.prompt is not None:
            return self._raw(job.prompt, tokens, job.truncate)
        if job.partial:
            _require_plain_prefill(job)
        shorten = functools.cache(functools.partial(self._shortened, tokens=tokens))
        defuse = functools.partial(self.defuser.tree, shorten=shorten)
        variables = defuse(self._variables(job))

        def render(messages: Sequence[Message]) -> str:
            return self._render(
                job, _with_instruction(messages, instruction), variables, defuse, opening
            )

        budget = Budget(tokens, self._vocabulary, render)
        return budget.truncate(job.messages) if job.truncate else budget.whole(job.messages)

    def output_schema(self, job: Job) -> dict[str, Any] | None:
        """The schema that the server has to enforce. Raises JobError."""
        if job.json_schema is not None and tools.tool_names(job):
            raise invalid("response_format", "cannot be enforced while tools may be called")
        if job.tool_choice == "required":
            return tools.call_schema(job, "arguments" if self._tags_calls else "parameters")
        return job.json_schema

    def _raw(self, text: str, tokens: int, truncate: bool) -> Fit:
        room = tokens
        while room > 0:
            kept = self._vocabulary.tail(text, room + 1)  # One more: it may start with the BOS.
            if kept != text and not truncate:
                break
            prompt = self._vocabulary.prompt(kept)
            if len(prompt.ids) <= tokens:
                return Fit(prompt, (), truncated=kept != text)
            room -= len(prompt.ids) - tokens
        problem = f"the prompt is longer than the {tokens} tokens that this model takes"
        raise JobError("context_length_exceeded", problem, "prompt")

    def _variables(self, job: Job) -> dict[str, Any]:
        if job.user_template is not None and self._render_user_template is None:
            raise invalid("user_template", "is off: the worker needs ALLOW_USER_TEMPLATE=true")
        for name in job.template_kwargs:
            if name in _RESERVED_VARIABLES or name.endswith("_token"):
                raise invalid("chat_template_kwargs", f"may not set {name}")
        variables = job.template_kwargs | ({"tools": job.tools} if tools.tool_names(job) else {})
        uses_tools = "tools" in variables or any(
            message.role == "tool" or message.tool_calls for message in job.messages
        )
        if uses_tools and not self._format.renders_tools and job.user_template is None:
            raise invalid("tools", "are ignored by this model's prompt format")
        return variables

    def _shortened(self, text: str, tokens: int) -> str:
        """Drop the middle of a text whose ends are each over the budget.

        No prompt that shows it can fit either way, and defusing megabytes would hold the GIL.
        """
        if len(text) <= max(_LONG_CHARACTERS, _LONG_CHARACTERS_PER_TOKEN * tokens):
            return text
        if len(head := self._vocabulary.head(text, tokens + 1)) > len(text) // 2:
            return text
        return head + self._vocabulary.tail(text[len(head) :], tokens + 1)

    def _render(
        self,
        job: Job,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        defuse: Defuse,
        begin: Opening | None,
    ) -> str:
        opening = ""
        if job.partial:
            messages, opening = messages[:-1], defuse(messages[-1].content)
        if job.user_template is None:
            messages = [self._with_visible_name(message) for message in messages]
        chat = [_defused(message, defuse) for message in messages]
        if job.tool_choice == "required" and self._tags_calls and not begin:
            opening += tags.TOOL_CALL + "\n"
        if job.user_template is not None and self._render_user_template:
            text = self._render_user_template(job.user_template, chat, variables)
        else:
            text = self._format.render(chat, variables)
        if begin:
            return text + begin(text) + opening
        answers_at_once = (
            job.partial or job.json_schema is not None or job.tool_choice == "required"
        )
        if answers_at_once and text.rstrip().endswith(tags.THINK):
            text += tags.CLOSE_THINKING
        return text + opening

    def _with_visible_name(self, message: Message) -> Message:
        # A result's name only repeats the call's, and a model would copy a name before its calls.
        is_speech = message.role != "tool" and not message.tool_calls
        if not (message.name and is_speech) or message.role in self._format.named_roles:
            return message
        return replace(message, content=f"{message.name}: {message.content}", name=None)


def _defused(message: Message, defuse: Defuse) -> dict[str, Any]:
    fields = msgspec.to_builtins(message)
    if message.tool_calls:
        fields["tool_calls"] = list(map(tools.with_parsed_arguments, message.tool_calls))
    else:
        fields.pop("tool_calls", None)  # Templates test for the key.
    return {name: value if name == "role" else defuse(value) for name, value in fields.items()}


def _require_plain_prefill(job: Job) -> None:
    if job.messages[-1].reasoning_content or job.messages[-1].tool_calls:
        raise invalid("partial", "continues only content, not reasoning_content or tool_calls")
    if job.json_schema is not None or job.tool_choice == "required":
        # The server's grammar would start afresh after the prefill.
        raise invalid("partial", "cannot be combined with response_format or a forced tool_choice")


def _with_instruction(messages: Sequence[Message], instruction: str) -> Sequence[Message]:
    if not instruction:
        return messages
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    last = questions[-1] if questions else 0
    instructed = replace(messages[last], content=instruction + messages[last].content)
    return [*messages[:last], instructed, *messages[last + 1 :]]
