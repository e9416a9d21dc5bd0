"""Drives a frontend in this process: a body goes in, and so do the events of its jobs."""

import json
from types import SimpleNamespace

import pytest

from worker.coordinator.frontends import lazy_json
from worker.coordinator.frontends.endpoints import ENDPOINTS
from worker.coordinator.frontends.frontend import ParseOptions
from worker.coordinator.frontends.responses import request as responses
from worker.protocol.job import JobError
from worker.protocol.to_coordinator import Token

PIXEL = "data:image/png;base64,iVBORw0KGgo="


def user(content):
    return {"role": "user", "content": content}


def token(text="", **fields):
    return Token("id", text, -1, None, **fields)


class Route:
    def __init__(self, path, **defaults):
        self._frontend = next(each.frontend for each in ENDPOINTS if path in each.paths)
        self._defaults = {"model": "m"} | defaults

    def parse(self, ignored=(), **fields):
        body = json.dumps(self._defaults | fields).encode()
        options = ParseOptions(ignored_fields=frozenset(ignored))
        if self._frontend.parse:
            return self._frontend.parse(body, options)
        return responses.build(responses.read(body, options), options, "resp_1", 0)[0]

    def job(self, **fields):
        [job] = self.parse(**fields).jobs
        return job

    def refusal(self, **fields):
        with pytest.raises(JobError) as refusal:
            self.parse(**fields)
        return refusal.value

    def answer(self, events, usage=None, **fields):
        """The stream's chunks and the whole response, as a client's JSON parser gives them."""
        writer = self.parse(**fields).writer
        stats = SimpleNamespace(is_finished=False, usage=usage)
        chunks = [chunk for event in events for chunk in writer.write(0, event, stats)]
        return json.loads(lazy_json.encode([chunks, writer.fold(chunks)]))
