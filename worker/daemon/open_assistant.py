"""All that the worker does only for Open-Assistant's coordinator."""

from msgspec import structs

from worker.protocol.job import Job, Message, Sampling
from worker.protocol.to_coordinator import ModelConfig
from worker.protocol.to_worker import Work, WorkParameters

LOREM = "_lorem"


def _theirs(
    repository: str, max_input: int, max_total: int, quantized: bool = False
) -> ModelConfig:
    return ModelConfig(f"OpenAssistant/{repository}", max_input, max_total, quantized)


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
    given = structs.asdict(parameters.sampling_parameters)
    values = {name: value for name, value in given.items() if value is not None}
    sampling = Sampling(seed=parameters.seed, **values)
    sampling.validate()  # Before do_sample hides an impossible temperature.
    return sampling if parameters.do_sample else structs.replace(sampling, temperature=0.0)
