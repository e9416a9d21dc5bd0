"""Builds a job's prompt: defused, rendered and within the budget."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from worker.protocol.job import GenerateJob, JobError, Message, invalid
from worker.text.prompt import tools
from worker.text.prompt.budget import Budget, Fit, too_long
from worker.text.prompt.formats import Chat, Format
from worker.text.prompt.markers import Defuser
from worker.text.vocabulary import Vocabulary, max_characters

RenderUserTemplate = Callable[[str, Chat, Mapping[str, Any]], str]
Defuse = Callable[[Any], Any]
Opening = Callable[[str], str]  # Given a rendered prompt, how the answer is to begin.

MAX_EARLIER_CALLS = 4096  # Some templates go through the whole chat again for each one.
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
        thoughts: Iterable[tuple[str, str]] = (),
        render_user_template: RenderUserTemplate | None = None,
    ) -> None:
        """`thoughts` are the pairs of markers that the model may put around its reasoning."""
        self._vocabulary = vocabulary
        self._format = prompt_format
        self._render_user_template = render_user_template
        markers = prompt_format.markers | set(vocabulary.special.values())
        self.defuser = Defuser(markers, vocabulary.normalize, prompt_format.deleted)
        self._thoughts = list(thoughts)

    def build(
        self,
        job: GenerateJob,
        tokens: int,
        instruction: str = "",
        opening: Opening = lambda _: "",
        check: Callable[[], object] = lambda: None,
    ) -> Fit:
        """`instruction` goes before the last user message and is never cut. Raises JobError.

        `check` is called between steps, and may raise to end the work.
        """
        vocabulary = self._vocabulary.checking(check)
        if job.prompt is not None:
            return _raw(vocabulary, job.prompt, tokens, job.truncate)
        if job.partial:
            _require_plain_prefill(job)
        if sum(len(message.tool_calls or ()) for message in job.messages) > MAX_EARLIER_CALLS:
            problem = f"the conversation has more than {MAX_EARLIER_CALLS} tool calls"
            raise JobError("context_length_exceeded", problem, "messages")
        defuse = functools.partial(self.defuser.tree, limit=max_characters(tokens))
        variables = defuse(self._variables(job))

        def render(messages: Sequence[Message]) -> str:
            check()
            messages, prefill = _with_instruction(messages, instruction), ""
            if job.partial:
                messages, prefill = messages[:-1], messages[-1].content
            text = self._render(job.user_template, messages, variables, defuse)
            return self._begun(text, prefill, opening, defuse)

        budget = Budget(tokens, vocabulary, render, lambda message: self._split(message)[-1])
        return budget.truncate(job.messages) if job.truncate else budget.whole(job.messages)

    def _variables(self, job: GenerateJob) -> dict[str, Any]:
        if job.user_template is not None and self._render_user_template is None:
            raise invalid("user_template", "is off: the worker needs ALLOW_USER_TEMPLATE=true")
        require_plain_variables(job.template_kwargs)
        variables = job.template_kwargs | ({"tools": job.tools} if tools.tool_names(job) else {})
        uses_tools = "tools" in variables or any(
            message.role == "tool" or message.tool_calls for message in job.messages
        )
        if uses_tools and not self._format.renders_tools and job.user_template is None:
            raise invalid("tools", tools.IGNORED_TOOLS)
        if job.reasoning_effort is None:
            return variables
        if job.user_template is not None:
            return {"reasoning_effort": job.reasoning_effort, **variables}
        return {**self._format.effort_variables(job.reasoning_effort), **variables}

    def _render(
        self,
        user_template: str | None,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        defuse: Defuse,
    ) -> str:
        if user_template is not None and self._render_user_template:
            chat = [self._defused(message, defuse) for message in messages]
            return self._render_user_template(user_template, chat, variables)
        chat = [self._defused(self._with_visible_name(message), defuse) for message in messages]
        return self._format.render(chat, variables)

    def _begun(self, prompt: str, prefill: str, opening: Opening, defuse: Defuse) -> str:
        """A prefill may start with a thought, to steer the model's thinking or to skip it."""
        for start, end in self._thoughts:
            if prefill.startswith(start):
                if prompt.rstrip().endswith(start):
                    prompt = prompt.rstrip().removesuffix(start)
                thought, closing, prefill = prefill.removeprefix(start).partition(end)
                prompt += f"{start}{defuse(thought)}{closing}"
                if not closing:
                    return prompt
                break
        return f"{prompt}{opening(prompt)}{defuse(prefill)}"

    def _with_visible_name(self, message: Message) -> Message:
        # A result's name only repeats the call's, and a model would copy a name before its calls.
        is_speech = message.role != "tool" and not message.tool_calls
        if not (message.name and is_speech) or message.role in self._format.named_roles:
            return message
        *thought, said = self._split(message)
        return replace(message, content="".join([*thought, f"{message.name}: {said}"]), name=None)

    def _defused(self, message: Message, defuse: Defuse) -> dict[str, Any]:
        """Fields without a value are left out, because templates test for the key."""
        start, thought, end, said = self._split(message)
        content = start + defuse(thought) + end + defuse(said) if end else defuse(said)
        fields = {"role": message.role, "content": content}
        if message.name is not None:
            fields["name"] = defuse(message.name)
        if message.reasoning_content is not None:
            fields["reasoning_content"] = defuse(message.reasoning_content)
        if message.tool_call_id is not None:
            fields["tool_call_id"] = defuse(message.tool_call_id)
        if message.tool_calls:
            fields["tool_calls"] = defuse([*map(tools.with_parsed_arguments, message.tool_calls)])
        return fields

    def _split(self, message: Message) -> tuple[str, str, str, str]:
        """The content as an old thought's start marker, its text, its end marker and the rest.

        Clients send thoughts back inside the content, and templates look for the markers there.
        """
        content = message.content
        for start, end in self._thoughts if message.role == "assistant" else ():
            before, found, rest = content.partition(end)
            if found and before.lstrip().startswith(start):
                space, _, thought = before.partition(start)
                return space + start, thought, end, rest
            if found and rest.startswith("\n") and start not in before:  # The prompt had opened it.
                return "", before, end, rest
        return "", "", "", content


def require_plain_variables(names: Iterable[str]) -> None:
    for name in names:
        if name in _RESERVED_VARIABLES or name.endswith("_token"):
            raise invalid("chat_template_kwargs", f"may not set {name}")


def _raw(vocabulary: Vocabulary, text: str, tokens: int, truncate: bool) -> Fit:
    if vocabulary.may_fit(text, tokens) and len((whole := vocabulary.prompt(text)).ids) <= tokens:
        return Fit(whole, (), truncated=False)
    room = tokens if truncate else 0
    while room > 0:
        kept = vocabulary.tail(text, room)
        prompt = vocabulary.prompt(kept)
        if len(prompt.ids) <= tokens:
            return Fit(prompt, (), truncated=kept != text)
        room -= len(prompt.ids) - tokens
    raise too_long(text, tokens, vocabulary, "prompt")


def _require_plain_prefill(job: GenerateJob) -> None:
    if job.messages[-1].reasoning_content or job.messages[-1].tool_calls:
        raise invalid("partial", "continues only content, not reasoning_content or tool_calls")
    if job.is_constrained:
        # The server's grammar would start afresh after the prefill.
        raise invalid("partial", "cannot be combined with response_format or a forced tool_choice")


def _with_instruction(messages: Sequence[Message], instruction: str) -> Sequence[Message]:
    if not instruction:
        return messages
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    last = questions[-1] if questions else 0
    instructed = replace(messages[last], content=instruction + messages[last].content)
    return [*messages[:last], instructed, *messages[last + 1 :]]
