import json

import pytest

from worker.protocol import to_coordinator
from worker.protocol.to_worker import PROTOCOL

INFO = {"config": {"model_config": {"model_id": "tiny"}}, "hardware_info": {}}


@pytest.mark.parametrize(
    "frame, is_spoken",
    [
        (INFO, True),
        (INFO | {"protocol": PROTOCOL, "novelty": 1}, True),
        (INFO | {"capabilities": ["job"]}, False),
        ({"protocol": PROTOCOL + 1, "config": "of another shape"}, False),
    ],
    ids=["Open-Assistant", "ours", "earlier", "later"],
)
def test_a_worker_of_any_release_can_be_named_but_only_some_are_understood(frame, is_spoken):
    info = to_coordinator.parse_info(json.dumps(frame | {"name": "attic"}))
    assert (info.name, isinstance(info, to_coordinator.WorkerInfo)) == ("attic", is_spoken)
