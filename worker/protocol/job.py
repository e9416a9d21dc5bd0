"""The kinds of work, and the ways in which they fail."""

import math
import re
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["length", "eos_token", "stop_sequence"]

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
MAX_DEPTH = 64
MAX_TOOLS = 1024
MAX_LOGIT_BIASES = 1024
MAX_IMAGES = 32
MAX_IMAGE_BYTES = 12 * 2**20  # Of one data URL.
MAX_TOKENIZED_LENGTH = 2**20  # Characters or ids. What they become fits in one frame.
MAX_DEATHS = 3  # Of servers or workers, under a job that does not advance.
MAX_TRIES = 6  # Of a job that does not advance.
PROMPT_SECONDS = 1800  # By default, a server may read a prompt in silence for so long.

_DATA_URL = re.compile(r"data:image/[\w.+-]{1,40};base64,.")

# How a try can fail. The coordinator's scheduler/blame.py says what follows from each.
ErrorCode = Literal[
    "invalid_request",  # No worker would do better.
    "declined",  # This worker cannot do the job, but an unlike one may.
    "context_length_exceeded",  # The same, for its length.
    "refused",  # By the server, which may be the request's fault or its own.
    "failed",  # The result was wrong, so its output counts for nothing.
    "cannot_continue",  # From the output so far, on this worker.
    "cannot_load",  # The model, on this worker's server.
    "silent",  # No first token came in the time allowed, from a server that lives.
    "server_error",  # From a server that lives.
    "server_died",  # Or it hung, or the worker did.
    "interrupted",  # By a drain, or by other trouble that the job cannot have caused.
    "returned",  # No server has seen it.
    "cancelled",
    # Only a coordinator finds these.
    "link_lost",
    "slow",  # It was moved while a server was still reading its prompt.
    "other_prompt",  # Its worker could not take up the answer as another had begun it.
    "unplaced",  # A peer's worker had no room for it.
]


class JobError(Exception):
    """Ends one try. The message goes to the client, and may quote the conversation.

    `cause` never does, so it can be logged and shown to others.
    """

    def __init__(
        self,
        code: ErrorCode,
        message: str,
        param: str | None = None,
        cause: str | None = None,
        retry_after: float = 0,
    ) -> None:
        super().__init__(message)
        self.code: ErrorCode = code
        self.param, self.cause, self.retry_after = param, cause, retry_after


def fault(code: ErrorCode, cause: str, param: str | None = None) -> JobError:
    """For a message that quotes nobody, and so is its own cause."""
    return JobError(code, cause, param, cause)


def invalid(param: str, problem: str) -> JobError:
    return JobError("invalid_request", f"{param} {problem}", param)


def decline(param: str, problem: str) -> JobError:
    """For a valid job that this worker's model or server cannot do."""
    return JobError("declined", f"{param} {problem}", param)


def require_shallow(param: str, value: object) -> None:
    """For free-form JSON, which a worker could not read if it were nested without end."""
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise invalid(param, f"is nested more than {MAX_DEPTH} levels deep")


class _Strict(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A field from a later release could change the answer, so it is refused and not skipped."""


class Image(_Strict, frozen=True):
    url: str  # A data URL.
    detail: str | None = None

    @property
    def is_valid(self) -> bool:
        return bool(_DATA_URL.match(self.url)) and len(self.url) <= MAX_IMAGE_BYTES


class Message(_Strict, frozen=True):
    role: Role
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None  # In OpenAI's shape.
    tool_call_id: str | None = None
    parts: list[str | Image] = []  # Only with images: all of the content, in its order.


class Sampling(_Strict, frozen=True):
    """What the client asked for. None is left to the generation server's own default."""

    temperature: float | None = None  # 0 is greedy.
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    max_new_tokens: int = 0  # 0 is all that the context leaves.
    min_p: float | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    logit_bias: dict[int, float] = {}  # By token id.

    @property
    def is_greedy(self) -> bool:
        is_cold = self.temperature is not None and self.temperature < 1e-5
        return is_cold or (self.top_p is not None and self.top_p < 1e-7)

    @property
    def effective(self) -> frozenset[str]:
        """The fields whose values can change the answer, so that no server may ignore them."""
        fields = zip(self.__struct_fields__, astuple(self), astuple(NEUTRAL_SAMPLING), strict=True)
        names = {name for name, value, neutral in fields if value is not None and value != neutral}
        if self.is_greedy:
            names -= {"top_k", "top_p", "typical_p", "min_p"}
        if self.is_greedy or self.top_k == 1:
            names.discard("seed")
        return frozenset(names)

    def validate(self) -> None:
        """Raise JobError naming the first impossible value."""
        if len(self.logit_bias) > MAX_LOGIT_BIASES or not all(
            0 <= token < 2**31 and -100 <= bias <= 100 for token, bias in self.logit_bias.items()
        ):
            limits = f"{MAX_LOGIT_BIASES} token ids, each with a bias from -100 to 100"
            raise invalid("logit_bias", f"takes up to {limits}")
        if self.min_tokens > self.max_new_tokens > 0:
            raise invalid("min_tokens", "must not be above max_tokens")
        for name, (is_possible, expected) in _SAMPLING_RANGES.items():
            value = getattr(self, name)
            if value is not None and not is_possible(value):
                raise invalid(name, f"must be {expected}, not {value}")


# The model's own probabilities, whatever a server's defaults are.
NEUTRAL_SAMPLING = Sampling(
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    typical_p=1.0,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
    min_p=0.0,
)

_SAMPLING_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: 0 <= value < math.inf, "0 or more"),
    "top_k": (lambda value: value >= 0, "0 or more"),
    "top_p": (lambda value: 0 <= value <= 1, "between 0 and 1"),
    "typical_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "repetition_penalty": (lambda value: 0 < value < math.inf, "above 0"),
    "presence_penalty": (lambda value: -2 <= value <= 2, "between -2 and 2"),
    "frequency_penalty": (lambda value: -2 <= value <= 2, "between -2 and 2"),
    "seed": (lambda value: -(2**63) <= value < 2**64, "a 64-bit integer"),
    "max_new_tokens": (lambda value: value >= 0, "0 or more"),
    "min_p": (lambda value: 0 <= value <= 1, "between 0 and 1"),
    "min_tokens": (lambda value: value >= 0, "0 or more"),
}


class DeliveredCall(_Strict, frozen=True):
    name: str
    arguments: str  # The last call's may be only their start.


class Resume(_Strict, frozen=True):
    """What another worker had generated: the sums of `raw` and `tokens` over its token frames."""

    raw: str
    tokens: int
    finish_reason: FinishReason | None = None  # If a token frame had one.
    reasoning_tokens: int = 0  # Those of the frames that had reasoning.
    calls: list[DeliveredCall] = []


class PromptStamp(Struct, frozen=True, omit_defaults=True):
    """What lets another worker build the very same prompt, and see that it has."""

    digest: str  # Empty if only the cut has to be the same.
    budget: int  # The length that the prompt was cut to fit.
    local_time: str = ""  # In ISO format. Many templates tell the date.


class Dispatch(Struct, frozen=True, omit_defaults=True):
    """What the coordinator knows about a job that its client did not say."""

    trace_id: str | None = None  # The request's id, for the log.
    may_decline: bool = False  # A worker with a longer context exists: decline, and cut nothing.
    is_retry: bool = False
    deaths: int = 0  # Under the job, since it last advanced.
    prompt: PromptStamp | None = None  # On a hand-over: the prompt that the answer began from.
    cache_salt: str | None = None  # Only jobs with the same salt may share a prefix cache.
    is_streamed: bool = True  # Otherwise holding output back keeps nobody waiting.
    trace_context: dict[str, str] | None = None  # W3C's `traceparent` and `tracestate`.


class _Job(_Strict, frozen=True, kw_only=True, tag_field="task"):
    dispatch: Dispatch = Dispatch()


class EmbedJob(_Job, frozen=True, tag="embed"):
    """Texts, or lists of token ids, to turn into one vector each."""

    inputs: list[str | list[int]]
    dimensions: int | None = None
    first_input: int = 0  # That input's place in the client's request.
    truncate: bool = False  # Otherwise an overlong input is an error.

    def validate(self) -> None:
        if not (self.inputs and all(self.inputs)):
            raise invalid("input", "must not be empty, nor hold an empty text")
        if self.dimensions is not None and self.dimensions < 1:
            raise invalid("dimensions", "must be 1 or more")


class RerankJob(_Job, frozen=True, tag="rerank"):
    """All of a request's documents, as the scores of two servers need not be comparable."""

    query: str
    documents: list[str]
    truncate: bool = False  # Otherwise an overlong document is an error. The query is never cut.

    def validate(self) -> None:
        if not self.query:
            raise invalid("query", "must not be empty")
        if not (self.documents and all(self.documents)):
            raise invalid("documents", "must not be empty, nor hold an empty text")


class TokenizeJob(_Job, frozen=True, tag="tokenize"):
    """A text to turn into token ids, or token ids to turn into a text. Any model can."""

    content: str | list[int]
    add_special_tokens: bool = True  # Such as BOS, as the server would to a prompt.

    def validate(self) -> None:
        if len(self.content) > MAX_TOKENIZED_LENGTH:
            param, unit = ("prompt", "characters") if self.is_text else ("tokens", "ids")
            raise invalid(param, f"takes at most {MAX_TOKENIZED_LENGTH:,} {unit}")

    @property
    def is_text(self) -> bool:
        return isinstance(self.content, str)


class GenerateJob(_Job, frozen=True, tag="generate"):
    """One answer to generate, whichever API asked for it."""

    messages: list[Message] = []
    prompt: str | None = None  # A raw completion, instead of `messages`.
    partial: bool = False  # The last message is the start of the answer.
    sampling: Sampling = Sampling()
    stop: list[str] = []  # Added to the model's stops.
    truncate: bool = True  # Otherwise an overlong prompt is an error.
    best_effort: bool = False  # Sampling that the server lacks is left out, not an error.
    split_reasoning: bool = True
    safety_level: int = 0
    top_logprobs: int | None = None  # None: no log probabilities; 0: the chosen token's only.
    json_schema: dict[str, Any] | None = None
    tools: list[dict[str, Any]] = []  # In OpenAI's shape.
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # With "required": the tool to call.
    max_thinking_tokens: int | None = None
    template_kwargs: dict[str, Any] = {}
    user_template: str | None = None
    debug: bool = False  # Describe the prompt in the `started` frame.
    render_only: bool = False  # Finish after the `started` frame.
    resume: Resume | None = None
    prompt_ids: list[int] | None = None  # A raw completion from token ids, instead of `prompt`.
    echo: Literal["first", "only"] | None = None  # The raw prompt, before or instead of an answer.
    reasoning_effort: str | None = None  # For the template. "none" turns thinking off.
    report_stop: bool = False  # Say which of `stop` ended the answer.

    @property
    def is_raw(self) -> bool:
        return self.prompt is not None or self.prompt_ids is not None

    @property
    def is_count(self) -> bool:
        """Only the prompt's length is wanted, even if it is over the context."""
        return self.render_only and self.best_effort

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.tool_choice == "required"

    def validate(self) -> None:
        """Raise JobError if no worker could run this job."""
        self.sampling.validate()
        self._validate_images()
        if self.prompt == "" or self.prompt_ids == []:
            raise invalid("prompt", "must not be empty")
        if not self.is_raw and len(self.messages) <= self.partial:
            raise invalid("messages", "must hold a message to answer")
        if len(self.tools) > MAX_TOOLS:
            raise invalid("tools", f"takes at most {MAX_TOOLS} tools")
        if self.partial and (not self.messages or self.messages[-1].role != "assistant"):
            raise invalid("partial", "is only for a last message by the assistant")
        if len(self.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stop):
            raise invalid("stop", f"takes {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
        if not 0 <= (self.top_logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise invalid("top_logprobs", f"must be between 0 and {MAX_TOP_LOGPROBS}")
        if (self.max_thinking_tokens or 0) < 0:
            raise invalid("max_thinking_tokens", "must be 0 or more")

    def _validate_images(self) -> None:
        parts = (part for message in self.messages for part in message.parts)
        urls = [part.url for part in parts if isinstance(part, Image)]
        if not all(map(_DATA_URL.match, urls)):
            problem = "must start with data:image/TYPE;base64, because no URL is ever fetched"
            raise invalid("image_url", problem)
        if len(urls) > MAX_IMAGES or any(len(url) > MAX_IMAGE_BYTES for url in urls):
            limits = f"{MAX_IMAGES} images, each a data URL of up to {MAX_IMAGE_BYTES // 2**20} MiB"
            raise invalid("image_url", f"takes at most {limits}")


Job = GenerateJob | EmbedJob | RerankJob | TokenizeJob


def takes_slot(job: Job) -> bool:
    """Whether the model has to run. Other jobs need only its tokenizer, and wait for no answer."""
    if isinstance(job, GenerateJob):
        return not job.render_only
    return not isinstance(job, TokenizeJob)
