import pytest

from worker.daemon.advice import _bare, about_settings
from worker.daemon.settings import Settings

SAFETY = {"enable_safety": True, "safety_min_level": 1}


@pytest.mark.parametrize(
    "settings, named",
    [
        ({}, []),
        ({"backend_url": "wss://hub.example", "inference_server_url": "gpu.example:80"}, []),
        ({"backend_url": "ws://[::1]:8000", "bearer_token": "x"}, []),
        ({"backend_url": "ws://hub.example"}, ["BACKEND_URL"]),
        ({"inference_server_url": "gpu.example", "bearer_token": "x"}, ["INFERENCE_SERVER_URL"]),
        ({"inference_server_url": "http://me:x@gpu.example"}, ["INFERENCE_SERVER_URL"]),
        (SAFETY | {"safety_server_url": "http://me:x@safe.example"}, ["SAFETY_SERVER_URL"]),
    ],
)
def test_a_key_that_would_leave_this_host_unencrypted(settings, named):
    assert [warning.split()[-1] for warning in about_settings(Settings(**settings))] == named


@pytest.mark.parametrize(
    "served, configured, is_same",
    [
        ("/models/smollm2-135m-instruct-Q4_K_M.gguf", "org/SmolLM2-135M-Instruct", True),
        ("Llama-2-7B-Chat-AWQ", "meta-llama/Llama-2-7b-chat-hf", True),
        ("Qwen3-8B.f16.gguf", "/models/Qwen3-8B/", True),
        ("gpt2", "distilgpt2", False),
        ("org/SmolLM2-135M", "org/SmolLM2-135M-Instruct", False),
    ],
)
def test_packaging_does_not_make_another_model_but_a_longer_name_does(served, configured, is_same):
    assert (_bare(served) == _bare(configured)) == is_same
