import pytest

from worker.coordinator.redis.mailbox import redis_client
from worker.runtime.exits import ConfigError


def test_a_url_may_not_change_the_protocol():
    assert redis_client("redis://127.0.0.1/0?protocol=2")
    with pytest.raises(ConfigError, match="only protocol=2") as refusal:
        redis_client("redis://:hunter2@127.0.0.1/0?protocol=3")
    assert "hunter2" not in str(refusal.value)
