"""The engine with fake servers: no process or socket."""

import dataclasses
from types import MappingProxyType

import pytest

from tests.support.vocabularies import llama_like
from worker.daemon.admission import ModelAdmission
from worker.daemon.settings import Settings
from worker.engine import failures
from worker.engine.attempt.pipeline import JobStats, Pipeline
from worker.engine.dialects import llamacpp
from worker.engine.dialects.dialect import Chunk, ServerInfo
from worker.engine.failures import Kind, ServerError
from worker.engine.lanes.choice import Lanes
from worker.engine.model import files
from worker.engine.model.model import Model
from worker.engine.model.options import ModelOptions
from worker.engine.servers.pool import DeploymentPool
from worker.protocol.job import Dispatch, GenerateJob, JobError, Sampling
from worker.protocol.to_coordinator import Token

END = Chunk(finish="eos_token")
CUT = failures.CutError("cut")
DOWN = ServerError(Kind.UNREACHABLE, "refused")


def crash(server):
    server.health_error = DOWN
    raise CUT


def hang(server):
    """The engine is dead, though the health route still answers."""
    server.trial_script = [failures.timed_out("no first token")]
    raise failures.SilenceError(1)


def swap(server):
    server.info = dataclasses.replace(server.info, weights="other.gguf")


def tiny_model(monkeypatch, templates=None, **options):
    loaded = files.ModelFiles(llama_like())._replace(templates=templates or {})
    monkeypatch.setattr(files, "load", lambda *_: loaded)
    return Model(ModelOptions(**options), "tiny")


class FakeServer:
    """Plays one script for each request, and the last one from then on.

    A string is one token, an exception is raised, and a function is called with the server.
    Trials play `trial_script`, and are counted apart.
    """

    url = "fake"
    dialect = dataclasses.replace(llamacpp.DIALECT, name="fake")
    info = ServerInfo(name="tiny", weights="tiny.gguf")
    has_chat = False
    has_hidden_output = False
    continues = MappingProxyType({})
    health_error = None
    may_load = True

    def __init__(self, *scripts):
        self.scripts, self.requests, self.open_streams = scripts, [], 0
        self.trial_script, self.trials = [" hi", END], 0

    def identify(self):
        if self.health_error:
            raise self.health_error

    def try_out(self, trial, model):
        return trial()

    def drop_idle_connections(self):
        pass

    def find_chat(self, model):
        return self.has_chat

    def stream(self, request, model):
        if request.text.endswith("Hello.") and request.sampling.max_new_tokens == 1:
            script = self.trial_script
            self.trials += 1
        else:
            script = self.scripts[min(len(self.requests), len(self.scripts) - 1)]
            self.requests.append(request)
        self.open_streams += 1
        try:
            for step in script:
                if isinstance(step, Exception):
                    raise step
                if callable(step):
                    step(self)
                else:
                    yield Chunk(step, tokens=1) if isinstance(step, str) else step
        finally:
            self.open_streams -= 1


class Rig:
    """A pipeline on these servers, all of which have been admitted."""

    def __init__(self, model, *servers):
        self.pool, self.stats = DeploymentPool(servers, slots=4), JobStats()
        self.lanes = Lanes(model, self.pool)
        self.admission = ModelAdmission(Settings.model_construct(), self.lanes)
        self.pool.admit_by(self.admission)
        self.pipeline = Pipeline(self.lanes)
        for server in servers:
            server.trials = 0

    def frames(self, max_new_tokens=50, **fields):
        fields = {"prompt": "Hello", "sampling": Sampling(max_new_tokens=max_new_tokens)} | fields
        return self.pipeline.run("id", GenerateJob(**fields), self.stats)

    def answer(self, **fields):
        *frames, last = self.frames(**fields)
        assert "".join(frame.text for frame in frames if isinstance(frame, Token)) == last.text
        return last

    def retry(self, deaths=0, **fields):
        """The answer to a job that the coordinator has sent again."""
        return self.answer(dispatch=Dispatch(is_retry=True, deaths=deaths), **fields)

    def failure(self, **fields):
        with pytest.raises(JobError) as failed:
            self.answer(**fields)
        return failed.value
