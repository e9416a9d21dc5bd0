"""All that the worker does only for Open-Assistant's coordinator. See docs/open-assistant.md."""

import contextlib
import math
from collections.abc import Callable
from time import monotonic
from typing import Any

from msgspec import structs

from worker.daemon.shutdown import Shutdown
from worker.engine.dialects.lorem import LOREM
from worker.engine.pipeline import Frames
from worker.protocol.codec import storable
from worker.protocol.job import NEUTRAL_SAMPLING, Job, Message, Sampling
from worker.protocol.to_coordinator import GeneratedText, ModelConfig, Started, Token
from worker.protocol.to_worker import Work, WorkParameters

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


def answer(work: Work, run: Callable[[Job], Frames], can_resume: bool) -> Frames:
    """Run a `work` frame as a job, and leave out of its frames what only a job's sender reads."""
    with contextlib.closing(run(to_job(work))) as frames:
        for frame in frames:
            if type(frame) is Token:
                if not can_resume:
                    frame.raw, frame.tokens, frame.finish_reason = None, 1, None
            elif isinstance(frame, GeneratedText):
                frame.used_plugin = _declined_plugin(work)
            elif isinstance(frame, Started):
                continue
            yield frame


def to_job(work: Work) -> Job:
    """Raises JobError for an impossible sampling value."""
    messages = [
        Message("user" if message.role == "prompter" else "assistant", message.content)
        for message in work.thread.messages
        if message.content is not None
    ]
    if messages and (system := _system_text(work.parameters)):
        messages.insert(0, Message("system", system))
    return Job(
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
