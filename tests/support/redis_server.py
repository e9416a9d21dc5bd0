"""A real Valkey server on loopback, which keeps nothing on disk."""

import contextlib
import subprocess

import redis

from tests.support.coordinator import wait_until
from tests.support.ports import free_port
from tests.support.programs import require


class RedisServer:
    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, retry=None)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            [require("valkey-server"), *options], stdout=subprocess.DEVNULL
        )
        wait_until(self._answers)

    def kill(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "valkey-server exited"
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()
