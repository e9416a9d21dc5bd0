"""Reads a request into its type: what could change the answer is honoured or refused by name."""

import functools
import re
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct, inspect

from worker.coordinator.service import note as note
from worker.protocol import codec
from worker.protocol.job import JobError, invalid, require_shallow

S = TypeVar("S", bound=Struct)
Object = dict[str, Any]
Positive = Annotated[int, Meta(gt=0)]
NonNegative = Annotated[int, Meta(ge=0)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
# A text, token ids, or a list of either. `prompts_of` tells them apart.
Prompts = str | list[str | TokenId | list[TokenId]]

# Outside free-form JSON. Each is read in Python, while all other requests wait.
MAX_FIELDS = 100_000

_OBJECT = msgspec.json.Decoder(Object)
_PLACE = re.compile(r"(.*) - at (?:`key` in )?`\$\.(.*?)(?:\[\.\.\.\])?`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_NO_EFFECT = {
    # These steer the accounts, caches, storage and safeguards of OpenAI's and Anthropic's servers.
    *("access_programs", "background_options", "prompt_cache_breakpoint", "storage_routing"),
    *("billing_policy", "block_binding", "diagnostics", "fallback_credit_token", "fallbacks"),
    *("inference_geo", "safeguards", "server_timeout_minutes", "user_profile_id", "workspace_id"),
    "annotations",
    "cache_control",
    "cache_prompt",  # llama.cpp's clients send it.
    "client_metadata",  # Codex sends it.
    "defer_loading",  # Every tool is in the prompt from the start.
    "eager_input_streaming",
    "metadata",
    "output_schema",  # Of a function's results, for programs that call it.
    "parsed",  # The `openai` package adds it to messages, which clients then send back.
    "prediction",  # It only makes an answer faster.
    "private_request",
    "prompt_cache_options",
    "prompt_cache_retention",
    "provider_specific_fields",  # LiteLLM adds it to messages.
    "safety_identifier",
    "service_tier",
    "store",
    "task_budget",  # Only advice to the model.
    "trace_id",
    "user",
    "verbosity",  # No open model has such a control.
}
# Unsupported fields pass with these values, which ask for nothing.
_NEUTRAL: Object = {
    "allowed_callers": ["direct"],
    "async": False,
    "background": False,
    "best_of": 1,
    "citations": {"enabled": False},
    "context_management": [],
    "echo": False,
    "exclude": False,
    "experimental": {},
    "ignore_eos": False,
    "images": [],  # LiteLLM adds this to messages, and `thinking_blocks` too.
    "logit_bias": {},
    "mcp_servers": [],
    "min_p": 0,
    "modalities": ["text"],
    "mode": "standard",
    "num_beams": 1,
    "parse_special": True,
    "reasoning_details": [],
    "resumption": {"type": "disabled"},
    "return_token_strs": False,
    "speed": "standard",
    "stop_words_list": [],
    "suffix": "",
    "thinking_blocks": [],
    "top_logprobs": 0,
    "with_pieces": False,
}
# What to do instead, by the field or the `type` that is refused, or the list that holds it.
_ADVICE = {
    "background": "Use /v1/responses",
    "conversation": "Use previous_response_id",
    "tools": "No tool is hosted here: offer it as a function, and run it in the client",
    "top_logprobs": "Use /v1/chat/completions for log probabilities",
    "web_search": (
        "No tool is hosted here: offer it as a function, or leave it out. "
        'In Codex, set web_search = "disabled"'
    ),
}


class Checked(Struct):
    """Part of a request in which an unknown field is refused. A plain Struct skips such fields."""


def decode(body: bytes) -> Object:
    """Raises JobError."""
    try:
        return codec.decode(body, _OBJECT)
    except ValueError as error:
        raise JobError("invalid_request", f"The body must be a JSON object: {error}") from None


def read(given: Object, shape: type[S], ignored: frozenset[str], prefix: str = "") -> S:
    """Raises JobError, with the path of the field at fault."""
    sifted = _Sieve(ignored).fields(given, shape, prefix)
    try:
        return msgspec.convert(sifted, shape, str_keys=True)
    except msgspec.ValidationError as error:
        place = _PLACE.fullmatch(str(error))
        problem, path = place.groups() if place else (str(error), "")
        if missing := _MISSING.fullmatch(problem):
            raise invalid(prefix + f"{path}.{missing[1]}".lstrip("."), "is required") from None
        raise invalid(prefix + path, f"is not valid: {problem[:200]}") from None


def prompts_of(given: Prompts, param: str) -> list[str | list[int]]:
    """Raises JobError."""
    if isinstance(given, str):
        return [given]
    if ids := [item for item in given if isinstance(item, int)]:
        if len(ids) < len(given):
            raise invalid(param, "mixes token ids with texts or lists")
        return [ids]
    return [item for item in given if not isinstance(item, int)]


class _Slot(NamedTuple):
    """What a field's type says about the objects and lists that the field may hold."""

    structs: dict[object, type[Struct]]  # By tag, the usual one first. Empty for free-form JSON.
    items: "_Slot | None" = None  # Of a list of objects.
    max_items: int | None = None


class _Sieve:
    """Walks a body beside its type, before msgspec converts it.

    It drops what asks for nothing, such as a null, and refuses what is unsupported or too large.
    A value of the wrong type is left for the conversion to name.
    """

    def __init__(self, ignored: frozenset[str]) -> None:
        self._ignored = ignored
        self._fields_left = MAX_FIELDS

    def fields(self, given: Object, shape: type[Struct], prefix: str) -> Object:
        self._fields_left -= len(given) or 1
        if self._fields_left < 0:
            problem = f"takes the request over {MAX_FIELDS:,} fields"
            raise invalid(_root(prefix) or "body", problem)
        slots, kept = _slots_of(shape), {}
        for name, value in given.items():
            if value is None or name in self._ignored:
                continue
            if name in slots:
                is_text = isinstance(value, str)
                kept[name] = value if is_text else self._value(value, slots[name], prefix + name)
            elif issubclass(shape, Checked) and not (
                name in _NO_EFFECT or value == _NEUTRAL.get(name)
            ):
                raise _unsupported(prefix + name[:100], "is not supported", name)
        return kept

    def _value(self, value: Any, slot: _Slot, path: str) -> Any:
        if isinstance(value, dict):
            return self._object(value, slot, path)
        if isinstance(value, list):
            return self._list(value, slot, path)
        # JSON has one kind of number, so some clients write 100.0 for a count.
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        return int(value) if is_whole else value

    def _object(self, given: Object, slot: _Slot, path: str) -> Object:
        if not slot.structs:
            require_shallow(_root(path), given)
            return given
        if None in slot.structs:
            return self.fields(given, slot.structs[None], f"{path}.")
        # APIs let clients leave out the usual type.
        tag = str(given.get("type") or next(iter(slot.structs)))[:100]
        if tag not in slot.structs:
            problem = f"{tag!r} is not supported, only {', '.join(map(str, slot.structs))}"
            holder = _root(path.rpartition(".")[2])
            raise _unsupported(f"{path}.type", problem, tag if tag in _ADVICE else holder)
        return self.fields(given, slot.structs[tag], f"{path}.") | {"type": tag}

    def _list(self, items: list[Any], slot: _Slot, path: str) -> list[Any]:
        if slot.max_items is not None and len(items) > slot.max_items:
            raise invalid(path, f"takes at most {slot.max_items} items")
        if slot.items is None:
            return items
        return [
            self._object(item, slot.items, f"{path}[{index}]") if isinstance(item, dict) else item
            for index, item in enumerate(items)
            if not (isinstance(item, dict) and str(item.get("type")) in self._ignored)
        ]


@functools.cache
def _slots_of(shape: type[Struct]) -> dict[str, _Slot]:
    """By each field's name in JSON."""
    struct = inspect.type_info(shape)
    assert isinstance(struct, inspect.StructType)
    slots = {field.encode_name: _slot(field.type) for field in struct.fields}
    return slots | ({struct.tag_field: _Slot({})} if struct.tag_field else {})


def _slot(shape: inspect.Type) -> _Slot:
    types = _alternatives(shape)
    slot = _Slot({each.tag: each.cls for each in types if isinstance(each, inspect.StructType)})
    for each in types:
        if isinstance(each, inspect.ListType):
            item = _alternatives(each.item_type)[0]
            holds_objects = isinstance(item, inspect.StructType | inspect.DictType)
            items = _slot(each.item_type) if holds_objects else None
            return slot._replace(items=items, max_items=each.max_length)
    return slot


def _alternatives(shape: inspect.Type) -> list[inspect.Type]:
    if isinstance(shape, inspect.Metadata):
        return _alternatives(shape.type)
    if isinstance(shape, inspect.UnionType):
        return [each for member in shape.types for each in _alternatives(member)]
    return [shape]


def _root(path: str) -> str:
    return path.partition(".")[0].partition("[")[0]


def _unsupported(param: str, problem: str, topic: str) -> JobError:
    return invalid(param, f"{problem}. {_ADVICE[topic]}" if topic in _ADVICE else problem)
