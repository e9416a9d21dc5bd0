"""What a worker can do, and what a job needs. Both ends judge a job by this one rule."""

import itertools
import operator
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import Job, JobError, Sampling, decline

Task = Literal["generate", "embed"]

# A feature is a field of `Job` or `Sampling` that is set, or one of these combinations.
_COMBINATIONS = ("images", "forced_call", "schema_beside_tools")
_FIELDS = (*Job.__struct_fields__, *Sampling.__struct_fields__)
_DEFAULTS = astuple(Job())
_NO_FEATURES = {"sampling", "dispatch"}

KNOWN = frozenset([*_FIELDS, *_COMBINATIONS]) - _NO_FEATURES
# What a worker knows that takes jobs but reports no features. This set never grows.
BASELINE = frozenset(
    {"messages", "prompt", "partial", "stop", "truncate", "best_effort", "split_reasoning"}
    | {"safety_level", "top_logprobs", "json_schema", "tools", "tool_choice", "tool_name"}
    | {"forced_call", "max_thinking_tokens", "template_kwargs", "user_template", "debug"}
    | {"render_only", "resume", "temperature", "top_k", "top_p", "typical_p", "seed"}
    | {"repetition_penalty", "presence_penalty", "frequency_penalty", "max_new_tokens"}
)

_PARAMS = {
    "debug": "debug_info",
    "embedding": "input",
    "forced_call": "tool_choice",
    "images": "image_url",
    "json_schema": "response_format",
    "prompt_ids": "prompt",
    "render_only": "render",
    "report_stop": "stop_sequences",
    "schema_beside_tools": "response_format",
    "template_kwargs": "chat_template_kwargs",
    "top_logprobs": "logprobs",
}
_WRONG_TASK: dict[Task, str] = {
    "generate": "generates text and makes no embeddings: use /v1/chat/completions",
    "embed": "makes embeddings and generates no text: use /v1/embeddings",
}


def param_of(feature: str) -> str:
    """What a client calls the feature."""
    return _PARAMS.get(feature, feature)


def needs_of(job: Job) -> frozenset[str]:
    """The features without which a worker would refuse the job, or answer it wrongly."""
    is_set = map(operator.ne, astuple(job), _DEFAULTS)
    needs = set(itertools.compress(Job.__struct_fields__, is_set)) - _NO_FEATURES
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
    knows: frozenset[str] = BASELINE  # The features of its release.
    lacks: dict[str, str] = {}  # Why its model or server has no such feature: "is not ...".
    task: Task = "generate"
    replicas: int = 1  # The generation servers among which it spreads its jobs. 0: it is out.
    fingerprint: Fingerprint = Fingerprint()  # Of the model that it really serves.
    salts_cache: bool = False  # Its servers keep a prefix cache for each `cache_salt`.

    def objection(self, needs: frozenset[str]) -> JobError | None:
        """Why this worker cannot do such a job. Only counting its tokens shows whether it fits."""
        if ("embedding" in needs) != (self.task == "embed"):
            return decline("model", _WRONG_TASK[self.task])
        if missing := needs.intersection(self.lacks) or needs - self.knows:
            feature = min(missing)
            reason = self.lacks.get(feature, "needs a newer release of the worker")
            return decline(param_of(feature), reason)
        return None
