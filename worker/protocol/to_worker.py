"""Frames from a coordinator. Those from `Accept` on are not in Open-Assistant's protocol."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from worker.protocol import codec
from worker.protocol.job import Job

PATH = "/workers/work"
VERSION = "1"  # Of Open-Assistant's protocol, which the header always names.
PROTOCOL = 2  # Ours. It changes only when the other end could not ignore what is new.
MAX_FRAME_BYTES = 32 * 2**20
# Lists the worker's other sessions. A coordinator that has one of them answers 409.
OTHER_SESSIONS_HEADER = "X-Other-Sessions"


class CoordinatorFrame(Struct, tag_field="request_type"):
    id: str


class Ping(CoordinatorFrame, tag="ping"):
    pass


class Terminate(CoordinatorFrame, tag="terminate"):
    pass


class UpgradeProtocol(CoordinatorFrame, tag="upgrade_protocol"):
    protocol: int | None = None  # The one that this coordinator speaks.


class WrongApiKey(CoordinatorFrame, tag="wrong_api_key"):
    pass


class Rejection(CoordinatorFrame, tag="error"):
    """The coordinator will not keep this link."""

    error: str = ""
    is_safe_to_log: bool = False  # Otherwise it may quote a conversation.


class ThreadMessage(Struct):
    role: Literal["prompter", "assistant"]
    content: str | None = None  # None: an answer that never finished.


class Thread(Struct):
    messages: list[ThreadMessage]


class SamplingParameters(Struct):
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None


class Plugin(Struct):
    url: str | None = None
    enabled: bool = True


class WorkParameters(Struct):
    model_config: dict[str, Any] = {}
    sampling_parameters: SamplingParameters = msgspec.field(default_factory=SamplingParameters)
    do_sample: bool = True
    seed: int | None = None
    system_prompt: str | None = None
    user_profile: str | None = None
    user_response_instructions: str | None = None
    plugins: list[Plugin] | None = None


class SafetyParameters(Struct, frozen=True):
    level: int = 0


class Work(CoordinatorFrame, tag="work"):
    """A request in Open-Assistant's shape. `JobFrame` is ours."""

    thread: Thread
    parameters: WorkParameters = msgspec.field(default_factory=WorkParameters)
    safety_parameters: SafetyParameters = SafetyParameters()


class Accept(CoordinatorFrame, tag="accept"):
    """Answers the info frame, before any work. `id` is the link's."""

    protocol: int = 1
    session: str | None = None
    received: int | None = None  # If the session goes on: how many of its messages have arrived.


class Acknowledge(CoordinatorFrame, tag="acknowledge"):
    received: int


class Leaving(CoordinatorFrame, tag="leaving"):
    """The coordinator drains. The worker goes on serving it, and joins another as well."""

    has_successor: bool = False  # Which has taken over its address.


class JobFrame(CoordinatorFrame, tag="job"):
    job: Job


class Cancel(CoordinatorFrame, tag="cancel"):
    """`id` is the request's. It still ends in one terminal frame."""


_Refusal = UpgradeProtocol | WrongApiKey | Rejection
Command = Ping | Terminate | _Refusal | Work | Accept | JobFrame | Cancel | Acknowledge | Leaving


class UnreadableError(ValueError):
    """`work_id` is set when the frame was work, whose sender waits for an answer."""

    def __init__(self, problem: str, work_id: str | None = None) -> None:
        super().__init__(problem)
        self.work_id = work_id


class _Envelope(Struct):
    request_type: str
    id: Any = None


_COMMAND: msgspec.json.Decoder[Command] = msgspec.json.Decoder(Command)
_ENVELOPE = msgspec.json.Decoder(_Envelope)


def parse(data: bytes) -> Command:
    """Raises UnreadableError."""
    problem = f"the request is larger than the limit of {MAX_FRAME_BYTES // 2**20} MiB"
    if len(data) <= MAX_FRAME_BYTES:
        try:
            return codec.decode(data, _COMMAND)
        except ValueError as error:
            problem = f"malformed request: {error}"
    try:
        envelope = codec.decode(data, _ENVELOPE)
    except ValueError:
        raise UnreadableError("not a JSON object with a request_type") from None
    if envelope.request_type in ("work", "job") and isinstance(envelope.id, str):
        if envelope.request_type == "job" and "unknown field" in problem:
            problem = f"the worker's release is too old for this request: upgrade it ({problem})"
        raise UnreadableError(problem, envelope.id)
    raise UnreadableError(f"unknown or malformed request_type {envelope.request_type[:40]!r}")
