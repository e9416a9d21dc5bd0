import dataclasses

import pytest

from tests.support.engine import FakeServer, tiny_model
from tests.support.vocabularies import llama_like, smol_tokenizer
from worker.engine.lanes.choice import Lanes, find_lanes
from worker.engine.model import files
from worker.engine.model.model import Model
from worker.engine.model.options import ModelOptions
from worker.engine.servers.pool import DeploymentPool
from worker.protocol.features import needs_of
from worker.protocol.job import EmbedJob, GenerateJob, Image, JobError, Message
from worker.runtime.exits import ConfigError, ExitError
from worker.text.vocabulary import Vocabulary

PLAIN = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant] "
LISTS_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + PLAIN
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
JOBS = {
    "chat": GenerateJob([Message("user", "Hi")]),
    "raw": GenerateJob(prompt="Hi"),
    "tools": GenerateJob([Message("user", "Hi")], tools=[TOOL]),
    "image": GenerateJob([Message("user", "", parts=[Image("data:image/png;base64,AA==")])]),
    "embed": EmbedJob(["Hi"]),
}


def lanes_of(model, has_chat, task="generate"):
    server = FakeServer()
    server.has_chat = has_chat
    server.info = dataclasses.replace(server.info, has_vision=True)
    pool = DeploymentPool([server], slots=1)
    pool.check(pool.deployments[0])
    return find_lanes(model, pool, server, task)


def taken(lanes: Lanes):
    """The first letter of each job's lane, or - if it is declined. Features must agree."""
    letters = ""
    for job in JOBS.values():
        try:
            letters += type(lanes.choose(job)[0]).__name__[0]
        except JobError as error:
            assert error.code == "declined"
            letters += "-"
        assert (letters[-1] == "-") == bool(lanes.features().objection(needs_of(job)))
    return letters


@pytest.mark.parametrize(
    "template, prompt_format, has_chat, expected",
    [
        (PLAIN, None, True, "RR-N-"),  # Tools that the template ignores are refused.
        (PLAIN, None, False, "RR---"),
        (LISTS_TOOLS, None, True, "RRNN-"),
        (LISTS_TOOLS, None, False, "RR---"),
        (PLAIN, "server", True, "NNNN-"),
        (None, None, True, "NRNN-"),
        (None, None, False, "-R---"),
        (None, "oasst", True, "RR-N-"),
    ],
)
def test_each_job_takes_its_lane(monkeypatch, template, prompt_format, has_chat, expected):
    templates = {"default": template} if template else {}
    model = tiny_model(monkeypatch, templates, model_prompt_format=prompt_format)
    assert taken(lanes_of(model, has_chat)) == expected


def test_a_server_that_embeds_does_nothing_else(monkeypatch):
    assert taken(lanes_of(tiny_model(monkeypatch), True, "embed")) == "----E"


@pytest.mark.parametrize("has_chat, expected", [(True, "NRNN-"), (False, "-R---")])
def test_no_chat_is_rendered_for_a_server_that_may_miss_its_end(monkeypatch, has_chat, expected):
    blind = {"shows_special_tokens": False, "may_ignore_stop_tokens": True}
    monkeypatch.setattr(FakeServer, "dialect", dataclasses.replace(FakeServer.dialect, **blind))
    backend = smol_tokenizer()
    loaded = files.ModelFiles(Vocabulary(backend, None, "<|endoftext|>"))
    monkeypatch.setattr(files, "load", lambda *_: loaded)
    model = Model(ModelOptions(model_prompt_format="chatml"), "tiny")
    assert taken(lanes_of(model, has_chat)) == expected


@pytest.mark.parametrize(
    "evidence, task",
    [
        ({"templates": {"default": PLAIN}}, "generate"),
        ({"templates": {"default": PLAIN}, "has_pooling": True}, "embed"),
        ({}, None),
    ],
)
def test_the_models_files_decide_where_the_server_does_both(monkeypatch, evidence, task):
    monkeypatch.setattr(FakeServer, "find_task", lambda *_: None, raising=False)
    monkeypatch.setattr(files, "load", lambda *_: files.ModelFiles(llama_like(), **evidence))
    model = Model(ModelOptions(), "org/embedded-coder")
    if task:
        assert lanes_of(model, True, task=None).task == task
    else:
        with pytest.raises(ConfigError, match="MODEL_TASK"):
            lanes_of(model, True, task=None)


def test_a_model_without_a_tokenizer_needs_the_chat_route(monkeypatch):
    def fail(*_):
        raise ExitError("Cannot load a tokenizer")

    monkeypatch.setattr(files, "load", fail)
    model = Model(ModelOptions(), "unknown")
    assert taken(lanes_of(model, has_chat=True)) == "NNNN-"
    assert taken(lanes_of(model, has_chat=False, task="embed")) == "----E"
    with pytest.raises(ExitError, match="tokenizer"):
        lanes_of(model, has_chat=False)
