import contextlib
import functools
import uuid

import pytest

from tests.support.coordinator import coordinator
from tests.support.in_process_fleet import InProcessFleet
from tests.support.redis_server import RedisServer
from tests.support.scripted_server import ScriptedServer
from tests.support.stack import Stack


@pytest.fixture(params=["alone", "with Redis", "across Redis"])
def mode(request):
    """Across Redis, the clients are on one coordinator and the workers on another."""
    return request.param


def _start(cleanup, mode, **settings):
    if mode != "alone":
        settings["REDIS_URL"] = cleanup.enter_context(RedisServer()).url
    hub = cleanup.enter_context(coordinator(**settings))
    if mode == "across Redis":
        hub.employer = cleanup.enter_context(coordinator(**settings))
    return hub


@pytest.fixture
def new_hub(mode):
    """Starts a service with the given settings."""
    with contextlib.ExitStack() as cleanup:
        yield functools.partial(_start, cleanup, mode)


@pytest.fixture(scope="session")
def _hub_for():
    with contextlib.ExitStack() as cleanup:
        yield functools.cache(lambda mode: _start(cleanup, mode, COORDINATOR_QUEUE_SIZE=1))


@pytest.fixture
def hub(_hub_for, mode):
    """One service has many tests, each under a model name of its own."""
    hub = _hub_for(mode)
    hub.model = f"model-{uuid.uuid4().hex}"
    yield hub
    assert "ERROR   The contact" not in hub.log + hub.employer.log


@pytest.fixture(params=[1, 2], ids=["one scheduler", "two schedulers"])
def new_fleet(request):
    """Makes an in-process fleet with the given settings."""
    with contextlib.ExitStack() as cleanup:
        yield lambda **settings: cleanup.enter_context(
            contextlib.closing(InProcessFleet(request.param, **settings))
        )


@pytest.fixture
def fleet(new_fleet):
    return new_fleet()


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
