"""rtp-llm's `extra_configs` and `extend_fields`, as defaults for a chat request's own fields."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from worker.coordinator.frontends import fields
from worker.coordinator.frontends.completions.order import MAX_CHOICES, Positive, note
from worker.protocol.job import require_shallow

NonNegative = Annotated[int, Meta(ge=0)]

_REQUEST_FIELDS = {
    "max_new_tokens": "max_tokens",
    "num_return_sequences": "n",
    "random_seed": "seed",
    "stop_words_str": "stop",
}


class ExtraConfigs(Struct, omit_defaults=True):
    """Defaults, which the request's own fields override."""

    max_new_tokens: Positive | None = None
    max_thinking_tokens: NonNegative | None = None
    num_return_sequences: Annotated[int, Meta(ge=0, le=MAX_CHOICES)] = 0
    do_sample: Annotated[bool, note("false is temperature 0.")] = True
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    random_seed: int | None = None
    stop_words_str: list[str] | None = None
    chat_id: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ExtendFields(Struct):
    """Any other field is only a note for rtp-llm's log, and is ignored."""

    max_thinking_tokens: NonNegative | None = None


def defaults(request: dict[str, Any]) -> dict[str, Any]:
    """Raises JobError. A wrong type is left for the request's own conversion to name."""
    values: dict[str, Any] = {}
    if isinstance(extra := request.get("extra_configs"), dict):
        prefix = "extra_configs."
        given = fields.supported(extra, ExtraConfigs, prefix)
        require_shallow("extra_configs", given)
        configs = msgspec.to_builtins(fields.convert(given, ExtraConfigs, prefix))
        if not configs.pop("do_sample", True):
            configs["temperature"] = 0
        values = {_REQUEST_FIELDS.get(name, name): value for name, value in configs.items()}
    if isinstance(extended := request.get("extend_fields"), dict):
        budget = fields.convert(extended, ExtendFields, "extend_fields.").max_thinking_tokens
        if budget is not None:
            values["max_thinking_tokens"] = budget
    return values
