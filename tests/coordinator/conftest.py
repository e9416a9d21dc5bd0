import uuid

import pytest

from tests.support.coordinator import coordinator


@pytest.fixture(scope="session")
def shared_hub():
    with coordinator(COORDINATOR_QUEUE_SIZE=1) as hub:
        yield hub


@pytest.fixture
def hub(shared_hub):
    """One process serves many tests, each under a model name of its own."""
    shared_hub.model = f"model-{uuid.uuid4().hex}"
    return shared_hub
