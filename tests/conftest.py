import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.real_servers import START_TIMEOUT, llama_server, transformers_server

REAL_SERVER_TESTS = Path(__file__).parent / "real"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200)
settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and the commands that we interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def llama():
    with llama_server("--ctx-size", "4096", "--parallel", "2") as server:
        yield server


@pytest.fixture(scope="session")
def transformers_serve():
    with transformers_server() as server:
        yield server


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(items):
    """Keep tests that share a server or a daemon in one process, so that it starts once."""
    for item in items:
        if item.path.is_relative_to(REAL_SERVER_TESTS):
            item.add_marker(pytest.mark.xdist_group("real"))
            item.add_marker(pytest.mark.timeout(START_TIMEOUT + 120))
        elif {"linked", "dialect_bench"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
