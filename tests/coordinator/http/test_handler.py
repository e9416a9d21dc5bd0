"""The handler serves an API that is not OpenAI's, from its frontend alone."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from worker.coordinator.frontends.frontend import Frontend, ParsedRequest, affinity_key
from worker.coordinator.http.handler import RequestHandler
from worker.coordinator.http.metrics import CoordinatorMetrics
from worker.coordinator.service import Begun, Finished, ServiceError
from worker.protocol.job import Job
from worker.protocol.to_coordinator import Token, Usage


class EchoService:
    """Echoes each prompt. It is slow for "slow", and breaks off after "bad"."""

    def knows(self, model):
        return True

    def share(self):
        return []

    @asynccontextmanager
    async def run(self, model, job, affinity):
        yield self._events(job.prompt)

    async def _events(self, prompt):
        await asyncio.sleep(0.1 if prompt == "slow" else 0)
        yield Begun("gpu")
        yield Token("id", prompt, 0, None)
        if prompt == "bad":
            raise ServiceError("generation_failed", "It broke.")
        yield Finished("eos_token", Usage(len(prompt), 1), None)


class WordWriter:
    def write(self, index, event, stats):
        if stats.is_finished:
            return [f"used {stats.usage.prompt_tokens}"]
        return [f"{index} {event.text}"] if isinstance(event, Token) else []

    def fail(self, problem):
        return f"failed {problem.status}"

    def fold(self, chunks):
        return sorted(chunks)


def ask(words, stream, keepalive_interval=60):
    """The response's body, and the metrics."""

    def parse(body, truncate):
        jobs = [Job(prompt=word) for word in body.decode().split()]
        return ParsedRequest("m", jobs, affinity_key("", False), WordWriter(), stream)

    frontend = Frontend(parse, lambda chunk: f"<{chunk}>".encode(), b".", b"end", str, str)
    settings = SimpleNamespace(
        coordinator_truncate=False, coordinator_keepalive_interval=keepalive_interval
    )
    metrics = CoordinatorMetrics(service := EchoService())

    async def post():
        app = web.Application()
        app.router.add_post(
            "/", partial(RequestHandler(service, metrics, settings).serve, frontend)
        )
        async with TestClient(TestServer(app)) as client:
            return await (await client.post("/", data=words)).text()

    return asyncio.run(post()), metrics.render().decode()


def test_many_jobs_fold_into_one_response_and_their_usage_adds_up():
    body, metrics = ask("slow on", stream=False)
    assert body == '["0 slow","1 on","used 6"]'
    assert 'coordinator_tokens_total{kind="prompt",model="m"} 6.0' in metrics


def test_a_stream_has_the_frontends_own_framing():
    body, _ = ask("slow", stream=True, keepalive_interval=0.01)
    assert body.startswith(".")
    assert body.replace(".", "") == "<0 slow><used 4>end"


def test_a_broken_stream_ends_with_the_writers_error():
    body, metrics = ask("bad", stream=True)
    assert body == "<0 bad><failed 502>"
    assert 'coordinator_requests_total{model="m",outcome="error"} 1.0' in metrics
