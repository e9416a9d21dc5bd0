import msgspec
import pytest

from tests.support.frontends import Route
from worker.coordinator.frontends import glossary
from worker.coordinator.frontends.endpoints import ENDPOINTS
from worker.coordinator.frontends.openai_common import ModelCardList

each_endpoint = pytest.mark.parametrize("endpoint", ENDPOINTS, ids=lambda each: each.paths[0])


@each_endpoint
def test_every_field_has_a_description(endpoint):
    types = [endpoint.takes, endpoint.returns, endpoint.streams, endpoint.frontend.error_type]
    _, components = msgspec.json.schema_components([*filter(None, types), ModelCardList])
    glossary.describe(components)
    assert not [
        f"{shape}.{name}"
        for shape, schema in components.items()
        for name, field in schema["properties"].items()
        if not field.get("description")
    ]


@each_endpoint
def test_the_example_is_a_valid_request(endpoint):
    parsed = Route(endpoint.paths[0]).parse(**endpoint.example)
    assert (parsed.model, len(parsed.jobs)) == ("MODEL", 1)
