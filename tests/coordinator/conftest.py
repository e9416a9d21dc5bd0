import contextlib
import uuid

import pytest

from tests.support.coordinator import coordinator
from tests.support.scripted_server import ScriptedServer
from tests.support.stack import Stack


@pytest.fixture(scope="session")
def shared_hub():
    with coordinator(COORDINATOR_QUEUE_SIZE=1) as hub:
        yield hub


@pytest.fixture
def hub(shared_hub):
    """One process serves many tests, each under a model name of its own."""
    shared_hub.model = f"model-{uuid.uuid4().hex}"
    return shared_hub


@pytest.fixture(scope="module")
def _shared_stack(request, tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        server = ScriptedServer(getattr(request.module, "DIALECT", "llamacpp"))
        cleanup.callback(server.stop)
        stack = Stack(cleanup, server, tmp_path_factory.mktemp("model"), request.module.TEMPLATE)
        stack.add_worker(**getattr(request.module, "SETTINGS", {}))
        yield stack


@pytest.fixture
def stack(_shared_stack):
    """One real daemon for a whole module, with the module's TEMPLATE, DIALECT and SETTINGS."""
    _shared_stack.server.reset()
    yield _shared_stack
    assert "ERROR" not in _shared_stack.hub.log


@pytest.fixture(params=["whole", "streamed"])
def chat(request, stack):
    """Gives a completion in both ways."""
    return getattr(stack, request.param)
