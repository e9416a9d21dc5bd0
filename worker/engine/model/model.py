"""Puts together the settings, the model's files and what the server says about itself."""

from collections.abc import Mapping, Sequence
from typing import Any

from loguru import logger

from worker.daemon.open_assistant import LOREM, NAMED_CONFIGS
from worker.daemon.settings import Settings
from worker.engine.dialects.dialect import SAMPLE_TEXT, ServerInfo
from worker.engine.model import files, stops, templates
from worker.protocol.job import JobError
from worker.protocol.limits import Context, Limit
from worker.protocol.to_coordinator import ModelConfig
from worker.runtime.exits import ConfigError
from worker.text.prompt import formats
from worker.text.prompt.builder import PromptBuilder
from worker.text.prompt.chat_template import TemplateFormat

_FALLBACK_CONFIG = "distilgpt2"
_FALLBACK_LENGTH = 2048


class Model:
    def __init__(self, settings: Settings, reported_id: str | None) -> None:
        """Loads the tokenizer, which can take long. Raises ExitError."""
        self._settings = settings
        self._named = NAMED_CONFIGS.get(settings.model_config_name or "")
        source = settings.model_id or reported_id
        if self._named is None and source is None:
            logger.warning("No MODEL_ID is set and the server names none: assuming distilgpt2")
            self._named = NAMED_CONFIGS[_FALLBACK_CONFIG]
        self.id = self._named.model_id if self._named else str(source)
        self.tokenizer_id = settings.tokenizer_id or settings.model_id or self.id
        self._files = (
            files.for_lorem()
            if self.id == LOREM
            else files.load(self.tokenizer_id, settings.tokenizer_revision)
        )
        self.vocabulary = self._files.vocabulary
        self.format = self._format()
        self.stops = stops.configured(settings, self.vocabulary, self.format)
        self.prompts = PromptBuilder(
            self.vocabulary,
            self.format,
            self._render_user_template if settings.allow_user_template else None,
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
        total = self._settings.max_total_length or min(totals)
        max_input = self._settings.max_input_length
        if self._settings.max_total_length or not limits or (max_input and max_input < total):
            limits.append(Limit(total, max_input))
        return Context(limits)

    def advertised(self, server_limits: Sequence[Limit]) -> ModelConfig:
        """A named config never changes: Open-Assistant's coordinator routes by its lengths."""
        context = self.context(server_limits)
        return self._named or ModelConfig(self.id, context.max_input, context.total)

    def name_at(self, server: ServerInfo) -> str:
        """What requests to this server call the model."""
        if self._settings.served_model_name:
            return self._settings.served_model_name
        ours = self._settings.model_id or self.id
        return server.names[0] if len(server.names) == 1 else ours

    def shares_tokenizer_with(self, server: ServerInfo) -> bool:
        return server.sample_ids in (None, self._sample_ids)

    def _format(self) -> formats.Format:
        has_template = "default" in self._files.templates
        name = self._settings.model_prompt_format or (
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
