"""What a worker can do, and what a job needs. Both ends judge a job by this one rule."""

import itertools
import operator
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import astuple

from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import GenerateJob, Job, JobError, Sampling, decline

Task = Literal["generate", "embed", "rerank"]

# A feature is a task, a field of `GenerateJob` or `Sampling` that is set, or one of these.
_COMBINATIONS = ("images", "forced_call", "schema_beside_tools", "tokenize")
_PROMISES = ("continuation",)  # No job needs it: an interrupted answer goes on.
_FIELDS = GenerateJob.__struct_fields__
_DEFAULTS = astuple(GenerateJob())
_NO_FEATURES = {"sampling", "dispatch"}
FEATURES = frozenset(
    [*get_args(Task), *_FIELDS, *Sampling.__struct_fields__, *_COMBINATIONS, *_PROMISES]
)

_PARAMS = {
    "debug": "debug_info",
    "embed": "input",
    "forced_call": "tool_choice",
    "images": "image_url",
    "json_schema": "response_format",
    "prompt_ids": "prompt",
    "render_only": "model",
    "report_stop": "stop_sequences",
    "rerank": "documents",
    "schema_beside_tools": "response_format",
    "template_kwargs": "chat_template_kwargs",
    "tokenize": "model",
    "top_logprobs": "logprobs",
}
_WRONG_TASK: dict[Task, str] = {
    "generate": "only generates text: use /v1/chat/completions",
    "embed": "only makes embeddings: use /v1/embeddings",
    "rerank": "only ranks documents: use /v1/rerank",
}


def param_of(feature: str) -> str:
    """What a client calls the feature."""
    return _PARAMS.get(feature, feature)


def wrong_task(task: Task) -> JobError:
    return decline("model", _WRONG_TASK[task])


def needs_of(job: Job) -> frozenset[str]:
    """The features without which a worker would refuse the job, or answer it wrongly."""
    if not isinstance(job, GenerateJob):
        return frozenset({str(job.__struct_config__.tag)})
    is_set = map(operator.ne, astuple(job), _DEFAULTS)
    needs = {"generate", *itertools.compress(_FIELDS, is_set)} - _NO_FEATURES
    needs |= job.sampling.effective
    if job.tool_choice == "none":
        needs.discard("tools")
    if job.tool_choice == "required":
        needs.add("forced_call")
    elif "tools" in needs and job.json_schema is not None:
        needs.add("schema_beside_tools")
    if any(message.parts for message in job.messages):
        needs.add("images")
    return frozenset(needs)


class Features(Struct, frozen=True, omit_defaults=True):
    """What one worker can do now. The lengths are those that it enforces."""

    max_input_length: int
    max_total_length: int
    lacks: dict[str, str] = {}  # Why its model or server has no such feature: "is not ...".
    task: Task = "generate"
    is_out: bool = False  # It has no server with its model, and has joined only to say so.
    is_unproven: bool = False  # Its model has never been loaded, so it may do more than it says.
    fingerprint: Fingerprint = Fingerprint()  # Of the model that it really serves.
    salts_cache: bool = False  # Its servers keep a prefix cache for each `cache_salt`.

    def objection(self, needs: frozenset[str]) -> JobError | None:
        """Why this worker cannot do such a job. Only counting its tokens shows whether it fits."""
        if self.task not in needs and "tokenize" not in needs:
            return wrong_task(self.task)
        if missing := needs.intersection(self.lacks):
            return decline(param_of(min(missing)), self.lacks[min(missing)])
        return None
