from pathlib import Path

import pytest

from tests.support.real_servers import START_TIMEOUT, llama_server, transformers_server

REAL_SERVER_TESTS = Path(__file__).parent / "real"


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
    """Keep the tests of real servers in one process, so that each server starts once."""
    for item in items:
        if item.path.is_relative_to(REAL_SERVER_TESTS):
            item.add_marker(pytest.mark.xdist_group("real"))
            item.add_marker(pytest.mark.timeout(START_TIMEOUT + 120))
