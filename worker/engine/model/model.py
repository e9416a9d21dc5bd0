"""Puts together the operator's options, the model's files and what the server says about itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from worker.engine.dialects.dialect import SAMPLE_TEXT, ServerInfo
from worker.engine.dialects.lorem import LOREM
from worker.engine.model import files, templates
from worker.engine.model.stops import Stops
from worker.protocol.job import FinishReason, JobError
from worker.protocol.limits import Context, Limit
from worker.protocol.to_coordinator import ModelConfig
from worker.runtime.exits import ConfigError
from worker.text.prompt import formats
from worker.text.prompt.builder import PromptBuilder
from worker.text.prompt.chat_template import TemplateFormat

_FALLBACK_LENGTH = 2048


@dataclass(frozen=True)
class ModelOptions:
    """Each field is the setting of the same name, which docs/configuration.md explains."""

    model_id: str | None = None
    tokenizer_id: str | None = None
    tokenizer_revision: str | None = None
    served_model_name: str | None = None
    max_input_length: int | None = None
    max_total_length: int | None = None
    model_prompt_format: str | None = None
    allow_user_template: bool = False
    use_stop_sequences: bool = False
    stop_words_str: Sequence[str] = ()
    stop_words_list: Sequence[list[int]] = ()
    force_stop_words: bool = False


class Model:
    """The model that is served: its tokenizer, prompt format, stops and lengths."""

    def __init__(self, options: ModelOptions, identity: str | ModelConfig) -> None:
        """`identity` is an id or a named config. Loading can take long. Raises ExitError."""
        self._options = options
        self._named = None if isinstance(identity, str) else identity
        self.id = identity if isinstance(identity, str) else identity.model_id
        self.tokenizer_id = options.tokenizer_id or options.model_id or self.id
        self._files = (
            files.for_lorem()
            if self.id == LOREM
            else files.load(self.tokenizer_id, options.tokenizer_revision)
        )
        self.vocabulary = self._files.vocabulary
        self.format = self._format()
        self.stops = self._stops()
        self.prompts = PromptBuilder(
            self.vocabulary,
            self.format,
            self._render_user_template if options.allow_user_template else None,
        )
        self._sample_ids = self.vocabulary.encode(SAMPLE_TEXT)

    @property
    def max_length(self) -> int | None:
        """What the model's own files say."""
        return self._files.max_length

    def context(self, server_limits: Sequence[Limit]) -> Context:
        """The lengths to enforce."""
        limits = list(server_limits)
        if self._named:
            limits.append(Limit(self._named.max_total_length, self._named.max_input_length))
        totals = [limit.total for limit in limits] or [self.max_length or _FALLBACK_LENGTH]
        total = self._options.max_total_length or min(totals)
        max_input = self._options.max_input_length
        if self._options.max_total_length or not limits or (max_input and max_input < total):
            limits.append(Limit(total, max_input))
        return Context(limits)

    def advertised(self, server_limits: Sequence[Limit]) -> ModelConfig:
        """A named config never changes: its coordinator routes by its lengths."""
        context = self.context(server_limits)
        return self._named or ModelConfig(self.id, context.max_input, context.total)

    def name_at(self, server: ServerInfo) -> str:
        """What requests to this server call the model."""
        if self._options.served_model_name:
            return self._options.served_model_name
        ours = self._options.model_id or self.id
        return server.names[0] if len(server.names) == 1 else ours

    def shares_tokenizer_with(self, server: ServerInfo) -> bool:
        return server.sample_ids in (None, self._sample_ids)

    def _format(self) -> formats.Format:
        has_template = "default" in self._files.templates
        name = self._options.model_prompt_format or (
            "template" if has_template and not self._named else "oasst"
        )
        if name != "template":
            return formats.chatml() if name == "chatml" else formats.oasst(self.vocabulary.eos)
        if not has_template:
            raise ConfigError(f"MODEL_PROMPT_FORMAT: {self.tokenizer_id} has no chat template")
        source = "\n".join(self._files.templates.values())
        try:
            return TemplateFormat(source, self._render_template, self.vocabulary.added.values())
        except JobError as error:
            raise ConfigError(f"MODEL_PROMPT_FORMAT: on a plain chat, {error}") from None

    def _stops(self) -> Stops:
        options = self._options
        stops = [*options.stop_words_str, *map(self._spell, options.stop_words_list)]
        if options.use_stop_sequences:
            stops += sorted(self.format.role_markers)
        ends: dict[str, FinishReason] = {}
        if not options.force_stop_words:
            stops.append(self.format.end_of_turn)
            ends = {self._spell([id_]): "eos_token" for id_ in self.vocabulary.eos_ids}
        return Stops(ends, self.vocabulary).plus(stops)

    def _spell(self, ids: list[int]) -> str:
        """Stops are matched as text, because not every server streams ids."""
        if len(ids) == 1 and ids[0] in self.vocabulary.added:
            return self.vocabulary.added[ids[0]]
        text = self.vocabulary.decode(ids) if max(ids) < self.vocabulary.size else ""
        if not text or "\ufffd" in text:
            raise ConfigError(f"Bad setting. STOP_WORDS_LIST: {ids} is not text in this tokenizer")
        return text

    def _render_template(self, chat: formats.Chat, variables: Mapping[str, Any]) -> str:
        sources = self._files.templates
        source = ("tools" in variables and sources.get("tool_use")) or sources["default"]
        return templates.render(source, chat, {**self._files.template_tokens, **variables})

    def _render_user_template(
        self, source: str, chat: formats.Chat, variables: Mapping[str, Any]
    ) -> str:
        return templates.render_untrusted(
            source, chat, {**self._files.template_tokens, **variables}
        )
