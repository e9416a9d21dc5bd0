"""For `--chat false`: a first turn as a raw prompt. Only this module loads transformers."""

from collections.abc import Mapping
from typing import Any

import msgspec

from worker.clients.batch.records import Rejected, Turn
from worker.clients.batch.regenerate import RawPrompt
from worker.clients.terminal import printable
from worker.engine.model import files, templates
from worker.runtime.exits import ConfigError, ExitError


class RawPromptRenderer:
    """Renders turns with a tokenizer's chat template, as the server's chat route would."""

    def __init__(self, tokenizer: str, variables: Mapping[str, Any]) -> None:
        advice = "Set --tokenizer to the hub name or folder of a chat model."
        try:
            model = files.load(tokenizer, None)
        except ExitError as error:
            # The loader's own advice names the daemon's settings, so only its cause is shown.
            cause = printable(" ".join(str(error.__context__ or error).split())[:400])
            raise type(error)(
                f"Cannot load a tokenizer from {tokenizer!r}. {advice} The cause: {cause}"
            ) from None
        if "default" not in model.templates:
            raise ConfigError(f"{tokenizer!r} has no chat template. {advice}")
        self._source = model.templates["default"]
        self._variables = {**model.template_tokens, **variables}
        self._vocabulary = model.vocabulary

    def __call__(self, turns: list[Turn]) -> RawPrompt:
        try:
            text = templates.render(self._source, msgspec.to_builtins(turns), self._variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise Rejected("template_error", f"The chat template refuses it: {error}") from None
        return RawPrompt(text, self._vocabulary.prompt(text).text)
