"""A native answer goes on only in a way that its server has been shown to keep."""

import re

import pytest

from tests.support.lanes import identified, pool_of, scripted, smol_model
from tests.support.scripted_server import DROP, GREETING, End, Http, Thought, always
from worker.engine.dialects.dialect import Preset
from worker.engine.failures import ServerError
from worker.engine.lanes import continuation
from worker.engine.lanes.choice import Lanes
from worker.engine.lanes.native import NativeLane
from worker.protocol.job import Dispatch, GenerateJob, Image, JobError, Message, Resume, Sampling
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


@pytest.mark.parametrize("peer", ["ollama"], indirect=True)
def test_ollama_completes_its_own_prompt_where_its_template_begins_a_new_turn(peer):
    opening, output = "<|user|>[img-0]Hi<|assistant|><think>\n", f"{THOUGHT}\n</think>\n\n{TEXT}"

    def chat(cut_after=None):
        anew = model(thinks=True, reads=lambda so_far: "", cut_after=cut_after)
        rendered = [Http(200, {"_debug_info": {"rendered_template": opening}})]
        return lambda call: rendered if call.body.get("_debug_render_only") else anew(call)

    def complete(call):
        so_far = call.prompt.partition("<think>\n")[2]
        if not output.startswith(so_far):  # The proof's own thought.
            return [TEXT.removeprefix(so_far.partition("</think>\n\n")[2]), End()]
        return [output.removeprefix(so_far), End()]

    shown = peer.pages["/api/show"].body | {"capabilities": ["completion", "tools", "vision"]}
    peer.pages["/api/show"], peer.script = Http(200, shown), complete
    server, lane = proven(peer, chat())
    assert server.continues == {"text": "completion", "reasoning": "completion"}
    picture = [Message("user", "Hi", parts=[Image("data:image/png;base64,AA=="), "Hi"])]
    for cut in (3, 11):
        peer.chat_script = chat(cut)
        generation = lane.prepare("a", GenerateJob(picture))
        frames = until_cut(generation, server)
        peer.chat_script = chat()
        frames += [frame for frame in generation.attempt(server) if isinstance(frame, Token)]
        assert "".join(frame.reasoning for frame in frames).strip() == THOUGHT
        assert (generation.result().text, peer.calls[-1].body["images"]) == (TEXT, ["AA=="])
    tools = [{"type": "function", "function": {"name": "time"}}]
    assert not lane.prepare("a", GenerateJob(QUESTION, tools=tools)).started().can_continue


def test_a_server_that_would_cut_a_prompt_in_silence_does_not_get_it():
    with scripted("sglang") as peer:
        peer.pages["/server_info"] = Http(200, {"allow_auto_truncate": True})
        server = identified(peer)
        server.render = lambda job, name: [7] * len(job.messages[0].content)
        lane, too_long = NativeLane(smol_model(), pool_of(server)), "a" * 4096
        assert lane.prepare("a", GenerateJob(QUESTION, truncate=False)).started()
        with pytest.raises(JobError, match="too long"):
            lane.prepare("a", GenerateJob([Message("user", too_long)], truncate=False))


@pytest.mark.parametrize("peer", ["llamacpp"], indirect=True)
def test_the_servers_tokenizer_counts_and_cuts_whole_turns_and_raw_prompts(peer):
    server, lane = proven(peer, model())
    server.encode = lambda text, name, is_prompt=False: [7] * len(text.split())
    server.decode = lambda ids, name: " ".join(["word"] * len(ids))
    server.render = lambda job, name: [7] * sum(len(m.content.split()) for m in job.messages)
    third = "word " * (server.info.limit.total // 3)
    turn = [Message("user", third), Message("assistant", "Yes")]
    chat = [Message("system", "Be brief."), *turn * 4, *QUESTION]
    count = GenerateJob(chat, render_only=True, best_effort=True, truncate=False)
    assert lane.prepare("a", count).started().prompt_tokens == len(server.render(count, ""))
    generation = lane.prepare("a", GenerateJob(chat))
    list(generation.attempt(server))
    sent = [message["content"] for message in peer.chats[-1].body["messages"]]
    assert generation.started().truncated
    assert sent == ["Be brief.", third, "Yes", third, "Yes", "Say it again."]
    with pytest.raises(JobError, match="too long"):
        lane.prepare("a", GenerateJob(prompt=third * 4, truncate=False))
    raw = lane.prepare("a", GenerateJob(prompt="one two"))
    list(raw.attempt(server))
    assert (raw.result().text, raw.result().usage.prompt_tokens) == (GREETING, 2)


@pytest.mark.parametrize(
    ("continues", "can_always", "fragile"),
    [
        ({"text": "prefill", "reasoning": "prefill"}, True, ("call",)),
        ({"text": "prefill"}, True, ("reasoning", "call")),
        ({"text": "completion", "reasoning": None}, False, ("text", "reasoning", "call")),
    ],
)
def test_it_says_in_which_parts_an_interruption_would_lose_the_answer(
    peer, continues, can_always, fragile
):
    server, lane = proven(peer, model())
    server.continues = continues
    started = lane.prepare("a", GenerateJob(QUESTION)).started()
    assert (started.can_always_continue, started.fragile_parts) == (can_always, fragile)
