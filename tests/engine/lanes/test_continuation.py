"""A native answer goes on only in a way that its server has been shown to keep."""

import re

import pytest

from tests.support.lanes import identified, pool_of, scripted, smol_model
from tests.support.scripted_server import DROP, End, Http, Thought, always
from worker.engine.dialects.dialect import Preset
from worker.engine.failures import ServerError
from worker.engine.lanes import continuation
from worker.engine.lanes.choice import Lanes
from worker.engine.lanes.native import NativeLane
from worker.protocol.job import Dispatch, GenerateJob, JobError, Message, Resume, Sampling
from worker.protocol.to_coordinator import Token

THOUGHT, TEXT = "I will repeat it. Very easy.", "The quick brown fox, yes.\n\nDone"
QUESTION = [Message("user", "Say it again.")]


def model(thinks=False, reads=lambda so_far: so_far, cut_after=None):
    """A script that writes what is missing of one answer. `reads` is what it makes of a prefill."""

    def script(call):
        last = call.body["messages"][-1]
        last = last if last["role"] == "assistant" else {}
        text, thought = reads(last.get("content", "")), reads(last.get("reasoning_content", ""))
        rest = THOUGHT.removeprefix(thought) if thinks and not text else ""
        steps = [*map(Thought, re.findall(r"\s?\w+|\W", rest))]
        steps += re.findall(r" ?\w+|\W", TEXT.removeprefix(text))
        return [*steps, End()] if cut_after is None else [*steps[:cut_after], DROP]

    return script


@pytest.fixture
def peer(request):
    with scripted(getattr(request, "param", "vllm")) as peer:
        yield peer


def proven(peer, script):
    peer.proof_script = peer.chat_script = script
    server = identified(peer)
    server.continues = continuation.prove(server, "name")
    return server, NativeLane(smol_model(), pool_of(server))


def until_cut(generation, server):
    frames = []
    with pytest.raises(ServerError):
        for frame in generation.attempt(server):
            frames.append(frame)
    return [frame for frame in frames if isinstance(frame, Token)]


def handed_over(job, started, frames):
    raw = "".join(frame.text if frame.raw is None else frame.raw for frame in frames)
    resume = Resume(raw, sum(frame.tokens for frame in frames))
    return GenerateJob(QUESTION, resume=resume, dispatch=Dispatch(prompt=started.prompt), **job)


@pytest.mark.parametrize("peer", ["vllm", "llamacpp"], indirect=True)
@pytest.mark.parametrize("splits", [True, False])
def test_an_answer_that_is_cut_anywhere_is_whole_after_a_hand_over(peer, splits):
    server, lane = proven(peer, model(thinks=True))
    assert server.continues == {"text": "prefill", "reasoning": "prefill"}
    assert "continuation" not in lane.lacks(server)
    fields = {"split_reasoning": splits}
    for cut in range(1, 18):
        peer.chat_script = model(thinks=True, cut_after=cut)
        first = lane.prepare("a", GenerateJob(QUESTION, **fields))
        assert first.started().can_continue
        frames = until_cut(first, server)
        peer.chat_script = model(thinks=True)
        second = lane.prepare("b", handed_over(fields, first.started(), frames))
        assert second.started().prompt == first.started().prompt
        frames += [frame for frame in second.attempt(server) if isinstance(frame, Token)]
        whole = "".join(f.reasoning for f in frames), "".join(f.text for f in frames)
        assert whole == ((THOUGHT, TEXT) if splits else ("", f"<think>{THOUGHT}</think>{TEXT}"))


def test_the_rest_gets_only_the_tokens_that_are_left(peer):
    server, lane = proven(peer, model())
    peer.chat_script = model(cut_after=3)
    generation = lane.prepare("a", GenerateJob(QUESTION, sampling=Sampling(max_new_tokens=5)))
    until_cut(generation, server)
    peer.chat_script = model()
    list(generation.attempt(server))
    assert generation.result().text == "The quick brown fox,"
    sent = peer.chats[1].body
    assert (sent["max_tokens"], sent["continue_final_message"]) == (2, True)


@pytest.mark.parametrize(
    "script",
    [
        model(reads=lambda so_far: ""),
        lambda call: [model()(call)[0].lstrip(), *model()(call)[1:]],
        always(Http(400)),
    ],
    ids=["begins again", "loses the space", "refuses"],
)
def test_a_server_that_fails_the_proof_continues_nothing(peer, script):
    server, lane = proven(peer, script)
    assert server.continues == {"text": None}
    assert {"continuation", "resume"} <= lane.lacks(server).keys()
    peer.chat_script = model(cut_after=3)
    generation = lane.prepare("a", GenerateJob(QUESTION))
    assert not generation.started().can_continue
    until_cut(generation, server)
    with pytest.raises(JobError, match="cannot continue its text"):
        list(generation.attempt(server))


def test_a_rendered_answer_is_not_taken_up(peer):
    _, lane = proven(peer, model())
    rendered = Lanes(smol_model(), lane.pool).default.prepare("a", GenerateJob(QUESTION))
    with pytest.raises(JobError, match="another prompt"):
        lane.prepare("b", handed_over({}, rendered.started(), [])).started()


@pytest.mark.parametrize("peer", ["ollama"], indirect=True)
def test_a_modelfile_reaches_a_prompt_that_the_worker_builds(peer):
    modelfile = {
        "system": "Be a pirate.",
        "messages": [{"role": "user", "content": "Ahoy"}, {"role": "assistant", "content": "Arr"}],
        "parameters": 'stop          "num_predict 9"\nnum_predict        7',
    }
    peer.pages["/api/show"] = Http(200, peer.pages["/api/show"].body | modelfile)
    server = identified(peer)
    shots = [Message("user", "Ahoy"), Message("assistant", "Arr")]
    assert server.info.preset == Preset("Be a pirate.", shots, 7)
    lanes = Lanes(smol_model(), pool_of(server))
    job = lanes.with_preset(GenerateJob(QUESTION), lanes.default)
    assert job.messages == [Message("system", "Be a pirate."), *shots, *QUESTION]
    assert job.sampling.max_new_tokens == 7
    own = Message("system", "Be kind.")
    job = GenerateJob([own, *QUESTION], sampling=Sampling(max_new_tokens=20))
    job = lanes.with_preset(job, lanes.default)
    assert (job.messages, job.sampling.max_new_tokens) == ([own, *shots, *QUESTION], 20)
