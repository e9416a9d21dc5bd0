"""What it takes to write a model's prompts and to read its output."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from worker.engine.model import templates
from worker.engine.model.files import ModelFiles
from worker.engine.model.stops import Stops
from worker.engine.threads import in_thread
from worker.protocol.job import FinishReason, Job
from worker.text.prompt import formats
from worker.text.prompt.budget import Fit
from worker.text.prompt.builder import Opening, PromptBuilder
from worker.text.prompt.chat_template import TemplateFormat
from worker.text.vocabulary import Prompt


class RendererOptions(NamedTuple):
    prompt_format: str
    output_format: str | None = None
    allows_user_template: bool = False
    stop_words: Sequence[str] = ()
    stops_at_role_markers: bool = False
    stops_only_at_stop_words: bool = False


class Renderer:
    """A model's tokenizer, prompt format and stops: all that the rendered lane knows of it."""

    def __init__(self, files: ModelFiles, options: RendererOptions) -> None:
        """Raises JobError if the template cannot render a plain chat."""
        self._files = files
        self.vocabulary = files.vocabulary
        self.format = self._format(options.prompt_format)
        self.warnings: list[str] = []  # For the operator, at start-up.
        self.stops = self._stops(options)
        self.prompts = PromptBuilder(
            self.vocabulary,
            self.format,
            self._render_user_template if options.allows_user_template else None,
        )
        self.defuser = self.prompts.defuser

    def build(
        self, job: Job, tokens: int, instruction: str = "", opening: Opening = lambda _: ""
    ) -> Fit:
        """The job's prompt in at most `tokens`, without stalling other streams. Raises JobError."""
        return in_thread(functools.partial(self.prompts.build, job, tokens, instruction, opening))

    def tokenize(self, text: str) -> Prompt:
        """A prompt of this very text, without stalling other streams."""
        return in_thread(lambda: self.vocabulary.prompt(text))

    def _format(self, name: str) -> formats.Format:
        if name != "template":
            return formats.chatml() if name == "chatml" else formats.oasst(self.vocabulary.eos)
        source = "\n".join(self._files.templates.values())
        return TemplateFormat(source, self._render_template, self.vocabulary.added.values())

    def _stops(self, options: RendererOptions) -> Stops:
        vocabulary, stops = self.vocabulary, list(options.stop_words)
        if options.stops_at_role_markers:
            stops += sorted(self.format.role_markers)
        ends: dict[str, FinishReason] = {}
        if not options.stops_only_at_stop_words:
            stops.append(self.format.end_of_turn)
            spelled = (
                vocabulary.added.get(i) or vocabulary.decode([i]) for i in vocabulary.eos_ids
            )
            ends = dict.fromkeys(filter(None, spelled), "eos_token")
        return Stops(ends, vocabulary).plus(stops)

    def _render_template(
        self, chat: formats.Chat, variables: Mapping[str, Any], add_generation_prompt: bool = True
    ) -> str:
        sources = self._files.templates
        source = ("tools" in variables and sources.get("tool_use")) or sources["default"]
        variables = {**self._files.template_tokens, **variables}
        return templates.render(source, chat, variables, add_generation_prompt)

    def _render_user_template(
        self, source: str, chat: formats.Chat, variables: Mapping[str, Any]
    ) -> str:
        return templates.render_untrusted(
            source, chat, {**self._files.template_tokens, **variables}
        )
