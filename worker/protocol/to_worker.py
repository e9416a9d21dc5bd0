"""Frames from a coordinator. Those after `Accept` are extensions of Open-Assistant's protocol."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from worker.protocol import codec
from worker.protocol.job import Job, Message, Sampling

PATH = "/workers/work"
VERSION = "1"
MAX_FRAME_BYTES = 32 * 2**20


class Frame(Struct, tag_field="request_type"):
    id: str


class Ping(Frame, tag="ping"):
    pass


class Terminate(Frame, tag="terminate"):
    pass


class UpgradeProtocol(Frame, tag="upgrade_protocol"):
    pass


class WrongApiKey(Frame, tag="wrong_api_key"):
    pass


class Error(Frame, tag="error"):
    error: str = ""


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


class Work(Frame, tag="work"):
    thread: Thread
    parameters: WorkParameters = msgspec.field(default_factory=WorkParameters)
    safety_parameters: SafetyParameters = SafetyParameters()

    def to_job(self) -> Job:
        """Raises JobError for an impossible sampling value."""
        messages = [
            Message("user" if message.role == "prompter" else "assistant", message.content)
            for message in self.thread.messages
            if message.content is not None
        ]
        if messages and (system := self._system_text()):
            messages.insert(0, Message("system", system))
        return Job(
            messages,
            sampling=self._sampling(),
            safety_level=self.safety_parameters.level,
            best_effort=True,
            split_reasoning=False,
        )

    def _system_text(self) -> str:
        parameters = self.parameters
        sections = {
            "": parameters.system_prompt,
            "About the user (use this only where it is relevant):\n": parameters.user_profile,
            "How the user wants to be answered:\n": parameters.user_response_instructions,
        }
        return "\n\n".join(heading + text for heading, text in sections.items() if text)

    def _sampling(self) -> Sampling:
        given = msgspec.structs.asdict(self.parameters.sampling_parameters)
        values = {name: value for name, value in given.items() if value is not None}
        sampling = Sampling(seed=self.parameters.seed, **values)
        sampling.validate()  # Before do_sample hides an impossible temperature.
        if self.parameters.do_sample:
            return sampling
        return msgspec.structs.replace(sampling, temperature=0.0)


class Accept(Frame, tag="accept"):
    """Answers an info frame that offered capabilities, before any work."""

    capabilities: list[str]


class JobFrame(Frame, tag="job"):
    job: Job


class Cancel(Frame, tag="cancel"):
    """`id` is the request's. It still ends in one terminal frame."""


Request = (
    Ping | Terminate | UpgradeProtocol | WrongApiKey | Error | Work | Accept | JobFrame | Cancel
)


class UnreadableError(ValueError):
    """`work_id` is set when the frame was work, whose sender waits for an answer."""

    def __init__(self, problem: str, work_id: str | None = None) -> None:
        super().__init__(problem)
        self.work_id = work_id


class _Envelope(Struct):
    request_type: str
    id: Any = None


_REQUEST: msgspec.json.Decoder[Request] = msgspec.json.Decoder(Request)
_ENVELOPE = msgspec.json.Decoder(_Envelope)


def parse(data: bytes) -> Request:
    """Raises UnreadableError."""
    problem = f"the request is larger than the limit of {MAX_FRAME_BYTES // 2**20} MiB"
    if len(data) <= MAX_FRAME_BYTES:
        try:
            return codec.decode(data, _REQUEST)
        except ValueError as error:
            problem = f"malformed request: {error}"
    try:
        envelope = codec.decode(data, _ENVELOPE)
    except ValueError:
        raise UnreadableError("not a JSON object with a request_type") from None
    if envelope.request_type in ("work", "job") and isinstance(envelope.id, str):
        raise UnreadableError(problem, envelope.id)
    raise UnreadableError(f"unknown or malformed request_type {envelope.request_type[:40]!r}")
