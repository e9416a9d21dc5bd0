"""The adapter for plain workers, such as Open-Assistant's, which name no protocol of ours.

They take only `work` frames, which cannot express every job, and they truncate without a word.
"""

from datetime import UTC, datetime
from typing import Any

import msgspec

from worker.protocol.features import param_of
from worker.protocol.job import GenerateJob, Job, JobError, Message, Sampling
from worker.protocol.to_coordinator import ModelConfig

_JOB_FIELDS = ("messages", "sampling", "truncate", "safety_level")
_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "typical_p", "repetition_penalty")
_MARKER_TOKENS = 16  # Ample for the markers around one message.


def objection(job: GenerateJob, config: ModelConfig) -> JobError | None:
    """What the client is told if only such workers serve its model. None if they can do the job."""
    if not (param := _inexpressible(job, config)):
        return None
    problem = f"cannot honour `{param}` as given"
    if param == "truncate":
        problem = "may truncate a prompt of this length. Allow that with `truncate: true`"
    message = f"This model has only plain protocol-1 workers, which {problem}."
    return JobError("declined", message, param)


def truncated(job: Job, config: ModelConfig) -> bool | None:
    """For a worker that does not say: False if it cannot have cut the prompt, or else unknown."""
    may_cut = isinstance(job, GenerateJob) and job.truncate and not _surely_fits(job, config)
    return None if may_cut else False


def _inexpressible(job: GenerateJob, config: ModelConfig) -> str | None:
    """Name the first parameter whose meaning a `work` frame would lose."""
    lost = [
        *_changed(job, GenerateJob(), besides=_JOB_FIELDS),
        *sorted(job.sampling.effective - {*_SAMPLING_FIELDS, "seed", "max_new_tokens"}),
    ]
    if lost:
        return param_of(lost[0])
    _, turns = _split_system(job.messages)
    if not turns or turns[-1].role != "user" or not all(map(_is_plain_turn, turns)):
        return "messages"
    if not (job.truncate or _surely_fits(job, config)):
        return "truncate"
    return None


def _surely_fits(job: GenerateJob, config: ModelConfig) -> bool:
    """No token is shorter than a byte."""
    most_tokens = sum(len(message.content.encode()) + _MARKER_TOKENS for message in job.messages)
    return most_tokens <= config.max_input_length


def work_frame(request_id: str, job: GenerateJob, config: ModelConfig) -> dict[str, Any]:
    """Holds every field that Open-Assistant's models require, used or not."""
    now = datetime.now(UTC).replace(tzinfo=None).isoformat()
    system, turns = _split_system(job.messages)
    messages = [
        {
            "id": f"{request_id}-{index}",
            "parent_id": f"{request_id}-{index - 1}" if index else None,
            "chat_id": request_id,
            "created_at": now,
            "content": turn.content,
            "role": "prompter" if turn.role == "user" else "assistant",
            "state": "manual" if turn.role == "user" else "complete",
            "score": 0,
            "work_parameters": None,
            **dict.fromkeys(("safe_content", "safety_level", "safety_label", "safety_rots")),
        }
        for index, turn in enumerate(turns)
    ]
    return {
        "id": request_id,
        "request_type": "work",
        "created_at": now,
        "thread": {"messages": messages},
        "parameters": _parameters(job.sampling, config) | {"system_prompt": system},
        "safety_parameters": {"level": job.safety_level},
    }


def _parameters(sampling: Sampling, config: ModelConfig) -> dict[str, Any]:
    # Such workers pass these straight to TGI, which refuses neutral values and zeros.
    chosen = {
        name: getattr(sampling, name) or None
        for name in _SAMPLING_FIELDS
        if name in sampling.effective
    }
    is_greedy = sampling.is_greedy
    if is_greedy:
        chosen = {"repetition_penalty": chosen.get("repetition_penalty")}
    length = min(sampling.max_new_tokens or config.max_total_length, config.max_total_length)
    seed = {} if sampling.seed is None else {"seed": sampling.seed % 2**64}
    return seed | {
        "model_config": config,
        "sampling_parameters": chosen | {"max_new_tokens": length},
        "do_sample": not is_greedy,
        "plugins": [],
    }


def _changed(value: msgspec.Struct, default: object, besides: tuple[str, ...] = ()) -> list[str]:
    fields = (name for name in value.__struct_fields__ if name not in besides)
    return [name for name in fields if getattr(value, name) != getattr(default, name)]


def _split_system(messages: list[Message]) -> tuple[str | None, list[Message]]:
    if messages and messages[0] == Message("system", messages[0].content):
        return messages[0].content, messages[1:]
    return None, messages


def _is_plain_turn(message: Message) -> bool:
    is_bare = message == Message(message.role, message.content)
    return is_bare and message.role in ("user", "assistant")
