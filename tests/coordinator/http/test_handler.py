"""The handler serves an API that is not OpenAI's, from its frontend alone."""

import asyncio
from functools import partial

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from worker.coordinator.access.access_policy import AccessPolicy
from worker.coordinator.frontends.frontend import Frontend, ParsedRequest, affinity_key
from worker.coordinator.http.gate import Gate
from worker.coordinator.http.handler import RequestHandler
from worker.coordinator.http.metrics import CoordinatorMetrics
from worker.coordinator.http.usage.history import History
from worker.coordinator.http.usage.ledger import Ledger
from worker.coordinator.service import Begun, Finished, ServiceError
from worker.coordinator.settings import CoordinatorSettings
from worker.protocol.job import GenerateJob
from worker.protocol.to_coordinator import Token, Usage


class EchoService:
    """Echoes each prompt. It is slow for "slow", and breaks off after "bad"."""

    def full_name(self, model):
        return model

    def models_for(self, model, jobs, allows):
        return ()

    def knows(self, model):
        return True

    def share(self):
        return []

    def report_failure(self, failure):
        pass

    async def submit(self, model, job, options, listener, is_repeat):
        assert (options.request_id, options.key_name) == ("trace-1", "anonymous")
        return asyncio.create_task(self._echo(job.prompt, listener)).cancel

    async def _echo(self, prompt, listener):
        await asyncio.sleep(0.1 if prompt == "slow" else 0)
        listener(Begun("gpu", prompt_tokens=len(prompt)))
        listener(Token("id", prompt, 0, None))
        if prompt == "bad":
            listener(ServiceError("generation_failed", "It broke."))
        else:
            listener(Finished("eos_token", Usage(len(prompt), 1, cached_tokens=1), None))


class WordWriter:
    def write(self, index, event, stats):
        if isinstance(event, Token) and event.text == "bug":
            raise KeyError
        if stats.is_finished:
            return [f"used {stats.usage.prompt_tokens}, cached {stats.usage.cached_tokens}"]
        return [f"{index} {event.text}"] if isinstance(event, Token) else []

    def fail(self, problem):
        return f"failed {problem.status}"

    def fold(self, chunks):
        return sorted(chunks)


def ask(words, stream, keepalive_interval=60):
    """The response's body, and the metrics."""

    def parse(body, options):
        jobs = [GenerateJob(prompt=word) for word in body.decode().split()]
        return ParsedRequest("m", jobs, affinity_key("", False), WordWriter(), stream)

    frontend = Frontend(parse, lambda chunk: f"<{chunk}>".encode(), b".", b"end", str, str)
    settings = CoordinatorSettings.model_construct(
        coordinator_keepalive_interval=keepalive_interval
    )
    metrics, policy = CoordinatorMetrics(service := EchoService()), AccessPolicy(settings)
    ledger = Ledger(None, History(None, service))
    gate = Gate(service, metrics, ledger, policy, frozenset())
    serve = partial(RequestHandler(service, settings, policy).serve, frontend)

    async def post():
        gate.install(app := web.Application())
        app.router.add_post("/", gate.guard(serve, runs_jobs=True))
        async with TestClient(TestServer(app)) as client:
            return await (
                await client.post("/", data=words, headers={"X-Request-Id": "trace-1"})
            ).text()

    return asyncio.run(post()), metrics.render().decode()


def test_many_jobs_fold_into_one_response_and_their_usage_adds_up():
    body, metrics = ask("slow on", stream=False)
    assert body == '["0 slow","1 on","used 6, cached 2"]'
    assert 'coordinator_tokens_total{kind="prompt",model="m"} 6.0' in metrics


def test_a_stream_has_the_frontends_own_framing():
    body, _ = ask("slow", stream=True, keepalive_interval=0.01)
    assert body.startswith(".")
    assert body.replace(".", "") == "<0 slow><used 4, cached 1>end"


def test_a_broken_stream_ends_with_the_writers_error():
    body, metrics = ask("bad", stream=True)
    assert body == "<0 bad><failed 502>"
    assert 'coordinator_requests_total{model="m",outcome="error"} 1.0' in metrics
    assert 'coordinator_key_tokens_total{key="anonymous",kind="prompt",model="m"} 3.0' in metrics
    assert "coordinator_tokens_total{" not in metrics


def test_a_writers_bug_ends_its_request_and_does_not_reach_the_service():
    body, metrics = ask("bug", stream=False)
    assert "internal_error" in body
    assert 'coordinator_requests_total{model="m",outcome="error"} 1.0' in metrics
