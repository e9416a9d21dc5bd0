"""What it takes to write a model's prompts and to read its output."""

import functools
import hashlib
import sys
import time
from _thread import RLock  # Unlike `threading`'s, gevent leaves it a lock for real threads.
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from worker.engine.model import templates
from worker.engine.model.files import ModelFiles
from worker.engine.model.options import ModelOptions
from worker.engine.model.stops import Stops
from worker.engine.threads import Check, without_stalling
from worker.protocol.job import Dispatch, FinishReason, GenerateJob, JobError, Sampling
from worker.runtime.exits import ConfigError
from worker.text.families import Family, find_family
from worker.text.families.family import THINK
from worker.text.prompt import formats
from worker.text.prompt.budget import Fit
from worker.text.prompt.builder import Opening, PromptBuilder
from worker.text.prompt.chat_template import TemplateFormat
from worker.text.vocabulary import Prompt

_Key = tuple[bytes, int, str]

_NOT_IN_THE_PROMPT: dict[str, Any] = {
    "sampling": Sampling(),
    "dispatch": Dispatch(),
    "resume": None,
}
_CACHE_BYTES = 2**25
_ENTRY_BYTES = 1000
_SLOW_SECONDS = 0.02
# Work that does not depend on the length of a text, as the bytes of text that take as long.
_BYTES_PER_MESSAGE = 50
_BYTES_PER_USER_TEMPLATE = 2**18


class _Built(NamedTuple):
    """How a build ended, with the last text that it rendered and what was appended to that."""

    outcome: Fit | JobError
    rendered: str
    opening: str
    size: int  # In bytes.


class Renderer:
    """A model's tokenizer, prompt format, family and stops: what the rendered lane knows of it."""

    def __init__(
        self,
        files: ModelFiles,
        options: ModelOptions,
        prompt_format: str,
        stop_words: Sequence[str],
    ) -> None:
        """Raises JobError if the template cannot render a plain chat, or else ConfigError."""
        self._files = files
        self._source = "\n".join(files.templates.values())
        self.vocabulary = files.vocabulary
        self.allows_user_template = options.allow_user_template
        self.format = self._format(prompt_format)
        self.family = self._family(options.model_output_format)
        self.stops = self._stops(options, stop_words)
        self._prompts = PromptBuilder(
            self.vocabulary,
            self.format,
            # Markers that also part messages, as channels' do, could forge one.
            [
                pair
                for pair in self.family.thoughts
                if pair == THINK or not self.family.has_channels
            ],
            self._render_user_template if options.allow_user_template else None,
        )
        self.defuser = self._prompts.defuser
        self._slow_builds: LRUCache[_Key, _Built] = LRUCache(_CACHE_BYTES, lambda each: each.size)
        self._lock = RLock()

    @property
    def warnings(self) -> list[str]:
        """For the operator, at start-up."""
        warnings = []
        if not self.format.shows_earlier_turns:
            warnings.append(
                "The chat template leaves out earlier turns, so longer chats are refused: "
                "set CHAT_TEMPLATE_FILE"
            )
        if self.format.renders_tools and not self.family.reads_calls:
            warnings.append(
                "The chat template takes tools, but the format of the model's calls is unknown, "
                "so only the server's own chat route can serve them: see MODEL_OUTPUT_FORMAT"
            )
        return warnings

    def build(
        self, job: GenerateJob, tokens: int, instruction: str = "", opening: Opening = lambda _: ""
    ) -> Fit:
        """The job's prompt in at most `tokens`, without stalling other streams. Raises JobError."""
        digest, size = _digest_and_size(replace(job, **_NOT_IN_THE_PROMPT))
        size += _BYTES_PER_MESSAGE * len(job.messages)
        if job.user_template is not None:
            size = max(size, _BYTES_PER_USER_TEMPLATE)
        build = functools.partial(self._prompts.build, job, tokens, instruction)
        key = digest, tokens, instruction
        return without_stalling(lambda check: self._once(key, size, build, opening, check), size)

    def tokenize(self, text: str) -> Prompt:
        """A prompt of this very text, without stalling other streams."""
        return without_stalling(
            lambda check: self.vocabulary.checking(check).prompt(text), len(text)
        )

    def _once(
        self,
        key: _Key,
        request_bytes: int,
        build: Callable[[Opening, Check], Fit],
        opening: Opening,
        check: Check,
    ) -> Fit:
        """Remembers slow builds: a request's choices are jobs that differ only in their seeds."""
        with self._lock:
            known = self._slow_builds.get(key)
        if known and opening(known.rendered) == known.opening:
            if isinstance(known.outcome, JobError):
                raise _copy_of(known.outcome)
            return known.outcome

        rendered, began = "", time.monotonic()

        def noted(text: str) -> str:
            nonlocal rendered
            return opening(rendered := text)

        def remember(outcome: Fit | JobError) -> None:
            if time.monotonic() - began <= _SLOW_SECONDS:
                return
            size = _ENTRY_BYTES + sys.getsizeof(rendered)
            if isinstance(outcome, Fit):
                texts = (outcome.prompt.text, *(message.content for message in outcome.messages))
                size += sum(map(sys.getsizeof, texts)) + sys.getsizeof(outcome.prompt.ids)
                size += request_bytes  # For the messages' other fields.
            if size <= _CACHE_BYTES // 2:
                built = _Built(outcome, rendered, opening(rendered), size)
                with self._lock:
                    self._slow_builds[key] = built

        try:
            fit = build(noted, check)
        except JobError as error:
            remember(_copy_of(error))
            raise
        remember(fit)
        return fit

    def _format(self, name: str) -> formats.Format:
        if name != "template":
            return formats.chatml() if name == "chatml" else formats.oasst(self.vocabulary.eos)
        return TemplateFormat(self._source, self._render_template, self.vocabulary.added.values())

    def _family(self, name: str | None) -> Family:
        render = self.format.render_as_given if isinstance(self.format, TemplateFormat) else None
        source = self._source if render else ""
        try:
            return find_family(render, source, self.vocabulary, self._files.response_template, name)
        except ValueError as error:
            raise ConfigError(f"Bad setting. MODEL_OUTPUT_FORMAT: {error}") from None

    def _stops(self, options: ModelOptions, stop_words: Sequence[str]) -> Stops:
        vocabulary, stops = self.vocabulary, list(stop_words)
        boundaries = sorted(self.format.role_markers) if options.use_stop_sequences else []
        ends: dict[str, FinishReason] = {}
        if not options.force_stop_words:
            boundaries.append(self.format.end_of_turn)
            stops += self.family.ends
            spelled = (
                vocabulary.added.get(i) or vocabulary.decode([i]) for i in vocabulary.eos_ids
            )
            ends = dict.fromkeys(filter(None, spelled), "eos_token")
        stops += [marker for marker in boundaries if not self.family.is_inside_turn(marker)]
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


def _digest_and_size(job: GenerateJob) -> tuple[bytes, int]:
    request = msgspec.json.encode(job)
    return hashlib.sha256(request).digest(), len(request)


def _copy_of(error: JobError) -> JobError:
    """Without the traceback, which would keep a whole job alive."""
    return JobError(error.code, str(error), error.param, error.cause)
