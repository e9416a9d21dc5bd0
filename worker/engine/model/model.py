"""Puts together the operator's options, the model's files and what the server says about itself."""

from collections.abc import Callable, Sequence

from worker.engine.dialects.dialect import ServerInfo
from worker.engine.dialects.lorem import LOREM
from worker.engine.model import files
from worker.engine.model.identity import ExpectedModel
from worker.engine.model.options import ModelOptions
from worker.engine.model.renderer import Renderer
from worker.protocol.features import Task
from worker.protocol.job import JobError
from worker.protocol.limits import Context, Limit
from worker.protocol.to_coordinator import ModelConfig
from worker.runtime.exits import ConfigError, ExitError
from worker.text.prompt.markers import WELL_KNOWN_MARKERS, Defuser

Loader = Callable[[str, str | None], files.ModelFiles | None]  # From a source and a revision.

_FALLBACK_LENGTH = 2048
_OPEN_ASSISTANT_MARKERS = {"<|prompter|>", "<|assistant|>"}


class Model:
    """The model that is served: its names and lengths, and its renderer if it has one.

    Without a renderer, only the server's own chat route can serve it. `render_error` then says
    why, unless the operator asked for that.
    """

    def __init__(
        self, options: ModelOptions, identity: str | ModelConfig, load: Loader | None = None
    ) -> None:
        """`identity` is an id or a named config. Loading can take long. Raises ExitError."""
        self._options = options
        self._named = None if isinstance(identity, str) else identity
        self.id = identity if isinstance(identity, str) else identity.model_id
        self.tokenizer_id = options.tokenizer_id or options.model_id or self.id
        self.render_error: ExitError | None = None
        self._files = self._load(load or files.load)
        self.expected = ExpectedModel(options.model_id or self.id, self.tokenizer_id, self._files)
        self.tokenizer = self._files.vocabulary if self._files else None
        self.max_length = self._files.max_length if self._files else None
        self.has_vision = self._files.has_vision if self._files else None  # None: unknown.
        self.sampling_defaults = dict(self._files.sampling_defaults) if self._files else {}
        self.templates = self._files.templates if self._files else {}
        self.stop_words = [*options.stop_words_str, *map(self._spell, options.stop_words_list)]
        self.renderer = self._make_renderer(self._files) if self._files else None
        self.defuser = (
            self.renderer.defuser
            if self.renderer and not self.format_is_guessed
            else self._general_defuser()
        )

    @property
    def format_is_guessed(self) -> bool:
        """Nothing says how this model wants a chat, so its renderer is only fit for raw prompts."""
        is_told = self._named or self._options.model_prompt_format or self.id == LOREM
        if is_told or not self._files or "default" in self._files.templates:
            return False
        return not _OPEN_ASSISTANT_MARKERS.issubset(self._files.vocabulary.added.values())

    @property
    def task(self) -> Task | None:
        """What its files say that it is for."""
        if self._files and self._files.has_pooling:
            return "embed"
        return "generate" if self.templates else None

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
        if name := self._options.served_model_name or server.name:
            return name
        ours = self._options.model_id or self.id
        return server.names[0] if len(server.names) == 1 else ours

    def shares_tokenizer_with(self, server: ServerInfo) -> bool:
        """True unless the two are known to differ."""
        if server.sample_ids is None or self._files is None:
            return True
        return tuple(server.sample_ids) == self.expected.fingerprint.sample_ids

    def _load(self, load: Loader) -> files.ModelFiles | None:
        options = self._options
        if options.chat_template_file and options.model_prompt_format not in (None, "template"):
            problem = f"has no effect with MODEL_PROMPT_FORMAT={options.model_prompt_format}"
            raise ConfigError(f"Bad setting. CHAT_TEMPLATE_FILE {problem}")
        own = options.chat_template_file and files.read_templates(options.chat_template_file)
        try:
            loaded = (
                files.for_lorem()
                if self.id == LOREM
                else load(self.tokenizer_id, options.tokenizer_revision)
            )
        except ExitError as error:
            if options.tokenizer_id or options.stop_words_list:
                raise
            self._do_without_renderer(error)
            return None
        return loaded._replace(templates=own) if loaded and own else loaded

    def _make_renderer(self, loaded: files.ModelFiles) -> Renderer | None:
        options = self._options
        has_template = "default" in loaded.templates
        prefers_template = has_template and (options.chat_template_file or not self._named)
        name = options.model_prompt_format or ("template" if prefers_template else "oasst")
        if name == "server":
            return None
        if name == "template" and not has_template:
            raise ConfigError(f"MODEL_PROMPT_FORMAT: {self.tokenizer_id} has no chat template")
        try:
            return Renderer(loaded, options, name, self.stop_words)
        except JobError as error:
            setting = "CHAT_TEMPLATE_FILE" if options.chat_template_file else "MODEL_PROMPT_FORMAT"
            self._do_without_renderer(ConfigError(f"{setting}: on a plain chat, {error}"))
            return None

    def _do_without_renderer(self, error: ExitError) -> None:
        """Raises the error if a setting asks for a renderer."""
        options = self._options
        if options.model_prompt_format == "server":
            return
        asked = options.model_prompt_format or options.model_output_format
        if asked or options.chat_template_file or self._named:
            raise error
        self.render_error = error

    def _general_defuser(self) -> Defuser:
        """For a prompt that the server renders, with a template that the worker does not know."""
        if not self._files:
            return Defuser(WELL_KNOWN_MARKERS)
        vocabulary = self._files.vocabulary
        markers = WELL_KNOWN_MARKERS - {"<s>", "</s>"}  # Unless they are its tokens, they are HTML.
        return Defuser(markers | set(vocabulary.special.values()), vocabulary.normalize)

    def _spell(self, ids: list[int]) -> str:
        """Stops are matched as text, because not every server streams ids."""
        assert self._files  # With STOP_WORDS_LIST, `_load` insists on them.
        vocabulary = self._files.vocabulary
        if len(ids) == 1 and ids[0] in vocabulary.added:
            return vocabulary.added[ids[0]]
        text = vocabulary.decode(ids) if max(ids) < vocabulary.size else ""
        if not text or "\ufffd" in text:
            raise ConfigError(f"Bad setting. STOP_WORDS_LIST: {ids} is not text in this tokenizer")
        return text
