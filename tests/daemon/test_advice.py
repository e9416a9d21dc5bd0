import pytest

from worker.daemon.advice import about_settings
from worker.daemon.settings import Settings

SAFETY = {"enable_safety": True}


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
