"""All that the worker does only for Open-Assistant's coordinator. See docs/open-assistant.md."""

import contextlib
import math
from time import monotonic
from typing import Any

import gevent
from gevent.lock import Semaphore
from msgspec import structs

from worker.daemon.shutdown import Shutdown
from worker.engine.attempt.pipeline import Frames, JobStats, Pipeline, PreparedJob
from worker.engine.dialects.lorem import LOREM
from worker.protocol.codec import storable
from worker.protocol.job import (
    MAX_DEATHS,
    MAX_TRIES,
    NEUTRAL_SAMPLING,
    Dispatch,
    GenerateJob,
    JobError,
    Message,
    Sampling,
)
from worker.protocol.to_coordinator import GeneratedText, ModelConfig, Token
from worker.protocol.to_worker import Work, WorkParameters
from worker.runtime.backoff import backoff

RETRY_SECONDS = 10  # From the first failure since the answer last advanced.
_SUSPECTS_TURN = Semaphore()
_NO_PLUGINS = "Plugins are not supported by this worker, so the answer was made without them."


def _theirs(name: str, max_input: int, max_total: int, quantized: bool = False) -> ModelConfig:
    return ModelConfig(f"OpenAssistant/{name}", max_input, max_total, quantized)


# The values of MODEL_CONFIG_NAME. That coordinator has a queue for each, and for nothing else.
NAMED_CONFIGS = {
    LOREM: ModelConfig(LOREM, 128, 256),
    "distilgpt2": ModelConfig("distilgpt2", 512, 1024),
    "OA_SFT_Pythia_12B": _theirs("oasst-sft-1-pythia-12b", 1024, 2048),
    "OA_SFT_Pythia_12Bq": _theirs("oasst-sft-1-pythia-12b", 1024, 2048, True),
    "OA_SFT_Pythia_12B_4": _theirs("oasst-sft-4-pythia-12b-epoch-3.5", 1024, 2048),
    "OA_SFT_Pythia_12Bq_4": _theirs("oasst-sft-4-pythia-12b-epoch-3.5", 1024, 2048, True),
    "OA_SFT_Llama_7B": _theirs("oasst_sft_llama_7b_mask_1000", 1024, 2048),
    "OA_SFT_Llama_13B": _theirs("oasst_sft_llama_13b_mask_1500", 1024, 2048),
    "OA_SFT_Llama_13Bq": _theirs("oasst_sft_llama_13b_mask_1500", 1024, 2048, True),
    "OA_SFT_Llama_30B": _theirs("llama_30b_oasst_latcyr_1000", 1024, 1792),
    "OA_SFT_Llama_30Bq": _theirs("llama_30b_oasst_latcyr_1000", 1024, 1792, True),
    "OA_SFT_Llama_30B_2": _theirs("llama_30b_oasst_latcyr_400", 1024, 1792),
    "OA_SFT_Llama_30Bq_2": _theirs("llama_30b_oasst_latcyr_400", 1024, 1792, True),
    "OA_SFT_Llama_30B_5": _theirs("oasst-sft-5-llama-30b-epoch-1", 1024, 1792),
    "OA_SFT_Llama_30Bq_5": _theirs("oasst-sft-5-llama-30b-epoch-1", 1024, 1792, True),
    "OA_SFT_Llama_30B_6": _theirs("oasst-sft-6-llama-30b", 1024, 1792),
    "OA_SFT_Llama_30Bq_6": _theirs("oasst-sft-6-llama-30b", 1024, 1792, True),
    "OA_SFT_Llama_30B_7": _theirs("oasst-sft-7-llama-30b", 1024, 1792),
    "OA_SFT_Llama_30Bq_7": _theirs("oasst-sft-7-llama-30b", 1024, 1792, True),
    "OA_SFT_Llama_30B_7e3": _theirs("oasst-sft-7e3-llama-30b", 1024, 1792),
    "OA_RLHF_Llama_30B_2_7k": _theirs("oasst-rlhf-2-llama-30b-7k-steps", 1024, 1792),
    "Carper_RLHF_13B_1": ModelConfig("CarperAI/vicuna-13b-fine-tuned-rlhf", 1024, 2048),
    "Carper_RLHF_13Bq_1": ModelConfig("CarperAI/vicuna-13b-fine-tuned-rlhf", 1024, 2048, True),
    "OA_SFT_Llama2_70B_10": _theirs("llama2-70b-oasst-sft-v10", 3072, 4096),
    "OA_SFT_CodeLlama_13B_10": _theirs("codellama-13b-oasst-sft-v10", 8192, 12288),
}


class NoPause:
    """When to close the link to a coordinator that cannot be told to stop sending work.

    It only stops while every slot is taken, so the worker holds work that it cannot start.
    Closing the link requeues that work, but loses one request if a slot was free.
    """

    def __init__(self, slots: int, server_down_timeout: float) -> None:
        self._slots = slots
        self._patience = server_down_timeout
        self._give_up_at = math.inf

    def has_waited_enough(self, can_stay: bool) -> bool:
        """Asked all the time. True once `can_stay` has been false for SERVER_DOWN_TIMEOUT."""
        now = monotonic()
        self._give_up_at = math.inf if can_stay else min(self._give_up_at, now + self._patience)
        return now > self._give_up_at

    def must_serve(self, held: int, shutdown: Shutdown) -> bool:
        """Whether a drain has to answer the held work, because closing now would lose some."""
        return 0 < held < self._slots and not shutdown.is_half_over


def answer(work: Work, pipeline: Pipeline, stats: JobStats) -> Frames:
    """Run a `work` frame as a job, and leave out the frames and fields that are only ours."""
    prepared = pipeline.prepare(work.id, to_job(work), stats)
    if prepared.safe_prompt:
        yield prepared.safe_prompt
    with contextlib.closing(_keep_trying(work.id, prepared)) as frames:
        for frame in frames:
            if type(frame) is Token:
                frame.raw, frame.tokens, frame.finish_reason = None, 1, None
                yield frame
            elif isinstance(frame, GeneratedText):
                frame.used_plugin, frame.usage = _declined_plugin(work), None
                yield frame


def _keep_trying(request_id: str, prepared: PreparedJob) -> Frames:
    """That coordinator tries nothing again, so the worker does."""
    tries, deaths, furthest, give_up_at, delays = 0, 0, 0, math.inf, backoff(0.2, 4)
    prepared.claim.dispatch = Dispatch(request_id)
    while True:
        try:
            yield from _attempt_alone(prepared) if deaths == MAX_DEATHS - 1 else prepared.attempt()
            return
        except JobError as error:
            is_untouched = error.code == "returned" and not (tries or furthest)
            if is_untouched or error.code not in ("server_error", "server_died", "returned"):
                raise
            if prepared.started.can_continue and prepared.generation.tokens > furthest:
                tries, deaths, give_up_at, delays = 0, 0, math.inf, backoff(0.2, 4)
                furthest = prepared.generation.tokens
            else:
                tries += error.code != "returned"  # The server may only be restarting.
                deaths += error.code == "server_died"
            give_up_at = min(give_up_at, monotonic() + RETRY_SECONDS)
            delay = 0.25 if error.code == "returned" else next(delays)
            prepared.claim.dispatch = Dispatch(request_id, is_retry=True, deaths=deaths)
            if not prepared.pool.untried(prepared.claim):
                delay = max(delay, error.retry_after)
            if deaths >= MAX_DEATHS:
                stop = f"the request was stopped, because {MAX_DEATHS} servers died under it"
                raise JobError("server_died", stop, cause=stop) from None
            if tries >= MAX_TRIES or monotonic() + delay > give_up_at:
                raise JobError("server_error", str(error), cause=error.cause) from None
        gevent.sleep(delay)


def _attempt_alone(prepared: PreparedJob) -> Frames:
    """Suspects take turns up to their first token, or one that kills would take others along."""
    with contextlib.closing(prepared.attempt()) as frames:
        with _SUSPECTS_TURN:
            for frame in frames:
                yield frame
                if type(frame) is Token:
                    break
        yield from frames


def to_job(work: Work) -> GenerateJob:
    """Raises JobError for an impossible sampling value."""
    messages = [
        Message("user" if message.role == "prompter" else "assistant", message.content)
        for message in work.thread.messages
        if message.content is not None
    ]
    if messages and (system := _system_text(work.parameters)):
        messages.insert(0, Message("system", system))
    return GenerateJob(
        messages,
        sampling=_sampling(work.parameters),
        safety_level=work.safety_parameters.level,
        best_effort=True,
        split_reasoning=False,
    )


def _system_text(parameters: WorkParameters) -> str:
    sections = {
        "": parameters.system_prompt,
        "About the user (use this only where it is relevant):\n": parameters.user_profile,
        "How the user wants to be answered:\n": parameters.user_response_instructions,
    }
    return "\n\n".join(heading + text for heading, text in sections.items() if text)


def _sampling(parameters: WorkParameters) -> Sampling:
    """In this protocol, a parameter that is left out is off."""
    given = structs.asdict(parameters.sampling_parameters)
    values = {name: value for name, value in given.items() if value is not None}
    sampling = structs.replace(NEUTRAL_SAMPLING, seed=parameters.seed, **values)
    sampling.validate()  # Before do_sample hides an impossible temperature.
    return sampling if parameters.do_sample else structs.replace(sampling, temperature=0.0)


def _declined_plugin(work: Work) -> dict[str, Any] | None:
    plugin = next((plugin for plugin in work.parameters.plugins or () if plugin.enabled), None)
    if plugin is None:
        return None
    details = {
        "inner_monologue": [],
        "final_tool_output": "",
        "final_prompt": "",
        "final_generation_assisted": False,
        "error_message": _NO_PLUGINS,
        "status": "failure",
    }
    return {"url": plugin.url and storable(plugin.url), "execution_details": details}
