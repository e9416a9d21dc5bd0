"""The model names that Open-Assistant's coordinator routes by."""

from msgspec import Struct

LOREM = "_lorem"


class ModelConfig(Struct, frozen=True):
    """What a worker advertises. Open-Assistant's coordinator keys its queues by all four fields."""

    model_id: str
    max_input_length: int = 512
    max_total_length: int = 1024
    quantized: bool = False


def _open_assistant(
    repository: str, max_input: int, max_total: int, quantized: bool = False
) -> ModelConfig:
    return ModelConfig(f"OpenAssistant/{repository}", max_input, max_total, quantized)


NAMED_CONFIGS = {
    LOREM: ModelConfig(LOREM, 128, 256),
    "distilgpt2": ModelConfig("distilgpt2", 512, 1024),
    "OA_SFT_Pythia_12B": _open_assistant("oasst-sft-1-pythia-12b", 1024, 2048),
    "OA_SFT_Pythia_12Bq": _open_assistant("oasst-sft-1-pythia-12b", 1024, 2048, True),
    "OA_SFT_Pythia_12B_4": _open_assistant("oasst-sft-4-pythia-12b-epoch-3.5", 1024, 2048),
    "OA_SFT_Pythia_12Bq_4": _open_assistant("oasst-sft-4-pythia-12b-epoch-3.5", 1024, 2048, True),
    "OA_SFT_Llama_7B": _open_assistant("oasst_sft_llama_7b_mask_1000", 1024, 2048),
    "OA_SFT_Llama_13B": _open_assistant("oasst_sft_llama_13b_mask_1500", 1024, 2048),
    "OA_SFT_Llama_13Bq": _open_assistant("oasst_sft_llama_13b_mask_1500", 1024, 2048, True),
    "OA_SFT_Llama_30B": _open_assistant("llama_30b_oasst_latcyr_1000", 1024, 1792),
    "OA_SFT_Llama_30Bq": _open_assistant("llama_30b_oasst_latcyr_1000", 1024, 1792, True),
    "OA_SFT_Llama_30B_2": _open_assistant("llama_30b_oasst_latcyr_400", 1024, 1792),
    "OA_SFT_Llama_30Bq_2": _open_assistant("llama_30b_oasst_latcyr_400", 1024, 1792, True),
    "OA_SFT_Llama_30B_5": _open_assistant("oasst-sft-5-llama-30b-epoch-1", 1024, 1792),
    "OA_SFT_Llama_30Bq_5": _open_assistant("oasst-sft-5-llama-30b-epoch-1", 1024, 1792, True),
    "OA_SFT_Llama_30B_6": _open_assistant("oasst-sft-6-llama-30b", 1024, 1792),
    "OA_SFT_Llama_30Bq_6": _open_assistant("oasst-sft-6-llama-30b", 1024, 1792, True),
    "OA_SFT_Llama_30B_7": _open_assistant("oasst-sft-7-llama-30b", 1024, 1792),
    "OA_SFT_Llama_30Bq_7": _open_assistant("oasst-sft-7-llama-30b", 1024, 1792, True),
    "OA_SFT_Llama_30B_7e3": _open_assistant("oasst-sft-7e3-llama-30b", 1024, 1792),
    "OA_RLHF_Llama_30B_2_7k": _open_assistant("oasst-rlhf-2-llama-30b-7k-steps", 1024, 1792),
    "Carper_RLHF_13B_1": ModelConfig("CarperAI/vicuna-13b-fine-tuned-rlhf", 1024, 2048),
    "Carper_RLHF_13Bq_1": ModelConfig("CarperAI/vicuna-13b-fine-tuned-rlhf", 1024, 2048, True),
    "OA_SFT_Llama2_70B_10": _open_assistant("llama2-70b-oasst-sft-v10", 3072, 4096),
    "OA_SFT_CodeLlama_13B_10": _open_assistant("codellama-13b-oasst-sft-v10", 8192, 12288),
}
