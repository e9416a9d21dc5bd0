import struct

import msgspec
import pytest

from worker.protocol.fingerprint import Fingerprint, contradiction, is_same_repository


def vector(*numbers):
    return struct.pack(f"<{len(numbers)}f", *numbers)


@pytest.mark.parametrize(
    "one, other, is_same",
    [
        ("org/SmolLM2-135M-Instruct", "else/smollm2-135m-instruct-GGUF", True),
        ("TheBloke/Llama-2-7B-Chat-AWQ", "meta-llama/Llama-2-7b-chat-hf", True),
        ("RedHatAI/Meta-Llama-3.1-8B-quantized.w4a16", "meta-llama/Llama-3.1-8B", True),
        ("unsloth/Qwen3-8B-unsloth-bnb-4bit", "mlx-community/Qwen3-8B-8bit", True),
        ("bartowski/google_gemma-3-4b-it-GGUF", "google/gemma-3-4b-it", True),
        ("nvidia/Qwen3-8B-NVFP4", "Qwen/Qwen3-8B@main", True),
        ("LoneStriker/Qwen2-7B-4.0bpw-h6-exl2", "ISTA-DASLab/Qwen2-7B-AQLM-2Bit-1x16", True),
        ("openai-community/gpt2", "distilbert/distilgpt2", False),
        ("org/SmolLM2-135M", "org/SmolLM2-135M-Instruct", False),
        ("NousResearch/Hermes-3-Llama-3.1-8B", "meta-llama/Llama-3.1-8B", False),
        ("Qwen/Qwen2.5-1.5B", "Qwen/Qwen2.5-15B", False),
        ("org/model-a", "org/model-b", False),
        ("acme/Llama-2-7b-hf-medical-sft", "meta-llama/Llama-2-7b-hf", False),
        ("acme/Coder-F1-3B", "acme/Coder-F1-70B", False),
    ],
)
def test_packaging_makes_no_other_model(one, other, is_same):
    assert is_same_repository(one, other) == is_same_repository(other, one) == is_same


@pytest.mark.parametrize(
    "fact, value, alike, unlike",
    [
        ("hub_name", "org/a", "else/a-AWQ", "org/b"),
        ("architecture", "gpt-oss", "gptoss", "llama"),
        ("parameters", 494_032_768, 630_167_424, 1_543_714_304),
        ("width", 896, 896, 960),
        ("layers", 46, 47, 64),
        ("vocabulary_size", 151_665, 152_064, 128_256),
        ("sample_ids", (1, 2, 3, 4, 5, 6, 7), (9, 8, 2, 3, 4, 5, 6, 7), (1, 2, 3, 4, 9, 6, 7)),
        ("end_ids", (1, 106), (106,), (2,)),
        ("end_tokens", ("<eos>", "<end_of_turn>"), ("<eos>",), ("</s>",)),
        ("vector", vector(0.6, 0.8), vector(6.1, 7.9), vector(0.8, -0.6)),
        ("vector", vector(0.6, 0.8), vector(0.6, 0.8), vector(0.6, 0.8, 0)),
    ],
)
def test_each_fact_can_prove_a_difference_but_not_when_it_is_unknown(fact, value, alike, unlike):
    known, similar, other = (Fingerprint(**{fact: each}) for each in (value, alike, unlike))
    assert contradiction(known, similar) is None and contradiction(known, Fingerprint()) is None
    first, second = contradiction(known, other)
    assert first != second and contradiction(other, known) == (second, first)
    assert msgspec.json.decode(msgspec.json.encode(known), type=Fingerprint) == known


def test_both_sides_are_named():
    small, large = Fingerprint(parameters=494_000_000), Fingerprint(parameters=72_700_000_000)
    assert contradiction(small, large) == ("0.494B parameters", "72.7B parameters")
