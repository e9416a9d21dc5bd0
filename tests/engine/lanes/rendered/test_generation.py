import gc
import itertools
import weakref
from types import SimpleNamespace

import pytest

from tests.support import templates
from tests.support.turns import SAVE, written_call
from worker.engine.dialects.dialect import Chunk
from worker.protocol.job import (
    Dispatch,
    GenerateJob,
    JobError,
    Message,
    PromptStamp,
    Resume,
    Sampling,
)
from worker.protocol.to_coordinator import Logprob, Progress

TOOLS = [{"type": "function", "function": SAVE}]
LONG = [Message("user", "one " * 300)]
EOS = Chunk("</s>", [2], 1)


def refusal(lane, **fields):
    with pytest.raises(JobError) as refused:
        lane.run(**fields)
    return refused.value


def test_max_tokens_holds_when_the_server_runs_on(rig):
    lane = rig([" one two three one"])
    assert lane.run(prompt="a", sampling=Sampling(max_new_tokens=2))[1] == " one two"
    assert (lane.result.finish_reason, lane.result.usage.completion_tokens) == ("length", 2)


def test_a_chunk_that_crosses_the_limit_is_cut(rig):
    lane = rig([Chunk("one two three", tokens=3)])
    assert lane.run(prompt="a", sampling=Sampling(max_new_tokens=2))[1] == "one two"


def test_the_context_holds_when_the_server_runs_on(rig):
    lane = rig([" one" * 50], total=20)
    lane.run(prompt="a")
    assert lane.result.usage.prompt_tokens + lane.result.usage.completion_tokens == 20


def test_an_end_token_counts_only_as_a_token(rig):
    lane = rig(["a </", "s> b", ...], [" c", EOS, " d"])
    assert lane.run()[1] == "a </s> b c"
    assert lane.vocabulary.eos_ids[0] not in lane.requests[1].ids
    assert rig(["a </", "s> b"], streams_ids=False).run()[1] == "a "
    assert rig(["a </", "s> b"]).run(stop=["</s>"])[1] == "a "


def test_a_special_token_without_its_id_is_hidden_too(rig):
    pieces = [Chunk(text, tokens=1) for text in ("a", "<unk>", "b")]
    assert rig(pieces, streams_ids=False).run()[1] == "ab"


def test_ignore_eos_goes_past_the_models_ends_but_not_the_clients_stops(rig):
    lane = rig([" one", EOS, "<|im_end|>", ...], [EOS, " two", "!", " three"])
    assert lane.run(prompt="a", stop=["!"], sampling=Sampling(ignore_eos=True))[1] == " one two"
    assert all(r.sampling.ignore_eos and not r.stop_tokens for r in lane.requests)


def test_min_tokens_counts_across_a_continuation(rig):
    lane = rig(["<|im_end|>", " one", ...], ["!", " two", "!", " three"])
    assert lane.run(prompt="a", stop=["!"], sampling=Sampling(min_tokens=4))[1] == " one! two"
    assert [request.sampling.min_tokens for request in lane.requests] == [4, 2]


@pytest.mark.parametrize("stop", ["</think>", "\n"])
def test_a_thought_that_the_worker_closes_trips_no_stop(rig, stop):
    lane = rig(["<think> one two three"], ["Yes."])
    assert lane.run(max_thinking_tokens=3, stop=[stop]) == ("one two", "Yes.", [])
    assert lane.requests[1].text.endswith("<think> one two\n</think>\n\n")


def test_a_thought_is_closed_in_the_familys_own_way(rig):
    lane = rig(["<|channel|>analysis<|message|>Hm, hm."], ["Yes."], output_format="harmony")
    assert lane.run(max_thinking_tokens=32) == ("Hm", "Yes.", [])
    assert lane.requests[1].text.endswith("Hm<|end|><|start|>assistant<|channel|>final<|message|>")


def test_progress_is_reported_while_a_call_is_held(rig, monkeypatch):
    monkeypatch.setattr("worker.engine.lanes.lane.monotonic", itertools.count(step=0.1).__next__)
    lane = rig([written_call("hermes", "save", text="a")])
    assert lane.run(tools=TOOLS)[2] == [("save", {"text": "a"})]
    later_reports = lane.frames.count(Progress("id")) - 1
    assert 1 / 7 < later_reports / lane.result.usage.completion_tokens <= 1 / 5


def test_the_first_held_token_is_reported_at_once(rig, monkeypatch):
    monkeypatch.setattr("worker.engine.lanes.lane.monotonic", lambda: 1.0)
    lane = rig([written_call("hermes", "save", text="a")])
    lane.run(tools=TOOLS)
    assert lane.frames.count(Progress("id")) == 1


def test_the_stop_that_matched_and_the_cached_tokens_are_reported(rig):
    lane = rig(["ab"])
    lane.run(stop=["x", "b"], report_stop=True)
    assert lane.result.stop == "b"
    lane = rig(["a", Chunk(finish="eos_token"), Chunk(cached_tokens=3)])
    lane.run(stop=["x"], report_stop=True)
    assert (lane.result.stop, lane.result.usage.cached_tokens) == (None, 3)


def test_token_ids_reach_the_server_untouched_also_in_a_continuation(rig):
    lane = rig([" one", ...], [" two"])
    ids = [*lane.vocabulary.encode("o"), *lane.vocabulary.encode("ne")[1:]]  # Not how it is split.
    assert lane.run(prompt_ids=ids)[1] == " one two"
    assert [r.ids for r in lane.requests] == [ids, ids + lane.vocabulary.encode("one")]


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"prompt_ids": [5, 10**6]}, "prompt"),
        ({"prompt_ids": [-1]}, "prompt"),
        ({"sampling": Sampling(logit_bias={10**6: 1})}, "logit_bias"),
    ],
)
def test_an_id_that_the_model_lacks_is_refused(rig, fields, param):
    assert refusal(rig(), **fields).param == param


def test_the_prompt_is_echoed_once(rig):
    scores = Chunk(prompt_logprobs=(Logprob("<s>", None), Logprob("a", -1.0)))
    lane = rig([scores, " one", ...], [" two"])
    assert lane.run(prompt="a", echo="first", top_logprobs=0)[1] == "a one two"
    assert lane.frames[0].logprobs == scores.prompt_logprobs
    assert [request.echo for request in lane.requests] == [True, False]
    assert rig([" one"]).run(prompt="a", echo="first", resume=lane.resume_after(1))[1] == " one"


def test_only_an_echo_with_log_probabilities_needs_the_server(rig):
    lane = rig(lacks=frozenset({"echo"}))
    assert (lane.run(prompt="a", echo="only")[1], lane.requests) == ("a", [])
    assert refusal(lane, prompt="a", echo="only", top_logprobs=0).code == "declined"


@pytest.mark.parametrize("fields", [{"messages": LONG}, {"sampling": Sampling(max_new_tokens=190)}])
def test_nothing_is_cut_if_a_larger_worker_exists(rig, fields):
    error = refusal(rig(total=200), dispatch=Dispatch(may_decline=True), **fields)
    assert error.code == "context_length_exceeded"
    assert rig(["a"], total=200).run(**fields)[1] == "a"


def test_an_answer_that_has_outgrown_this_worker_is_left_to_a_larger_one(rig):
    fields = {"resume": Resume(" one" * 200, 200), "dispatch": Dispatch(may_decline=True)}
    assert refusal(rig(total=200), **fields).code == "context_length_exceeded"


def test_a_requests_own_template_can_offer_tools_to_any_model(rig):
    lane = rig([written_call("hermes", "save", text="a")], output_format="none")
    assert lane.run(tools=TOOLS, user_template="Hi")[2] == [("save", {"text": "a"})]


def test_a_larger_worker_continues_from_the_prompt_as_it_was_cut(rig):
    small, large = rig(["ab"], total=200), rig(["b"])
    small.run(messages=LONG)
    dispatch = Dispatch(may_decline=True, prompt=small.started.prompt)
    large.run(messages=LONG, dispatch=dispatch, resume=small.resume_after(1))
    assert large.requests[0].text == small.requests[0].text + "a"


@pytest.mark.parametrize(
    "other", [{"total": 200}, {"template": "Hi. " + templates.HERMES}, {"output_format": "glm"}]
)
def test_a_worker_that_would_go_on_differently_declines(rig, other):
    first = rig(["ab"])
    first.run(messages=LONG)
    dispatch = Dispatch(prompt=first.started.prompt)
    error = refusal(rig(**other), messages=LONG, dispatch=dispatch, resume=Resume("a", 1))
    assert error.code == ("context_length_exceeded" if "total" in other else "declined")


@pytest.mark.parametrize(
    "options, cause",
    [({"output_format": "none"}, "unknown"), ({"shows_special_tokens": False}, "hides")],
)
def test_tools_whose_calls_could_not_be_read_are_lacking(rig, options, cause):
    lane = rig(["a"], **options)
    lacks = lane.lane.lacks(lane)
    assert cause in lacks["tools"] and cause in lacks["forced_call"]
    assert lane.run(tools=TOOLS, tool_choice="none")[1] == "a"


def test_a_strict_tool_that_cannot_be_checked_is_refused(rig):
    function = {"name": "f", "strict": True, "parameters": {"$ref": "#/nowhere"}}
    assert "nowhere" in str(refusal(rig(), tools=[{"function": function}]))


def test_render_shows_the_output_format(rig):
    lane = rig([])
    lane.run(debug=True)
    assert lane.started.debug["renderer_info"]["output_format"] == "hermes"


@pytest.mark.parametrize("user_templates", [False, True])
def test_tools_are_lacking_if_no_template_could_show_them(rig, user_templates):
    lane = rig(template=templates.BY_ROLE, user_templates=user_templates)
    assert ("tools" not in lane.lane.lacks(lane)) == user_templates


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize(
    "prefill, output, expected",
    [
        ("<think>\nFirst,", " one.</think>Two.", ("one.", "Two.", [])),
        ("<think>\n\n</think>\n\n", "Two.", ("", "Two.", [])),
    ],
)
def test_a_prefill_may_start_with_a_thought(rig, thinks, prefill, output, expected):
    lane, messages = rig([output]), [Message("user", "Hi"), Message("assistant", prefill)]
    variables = {"enable_thinking": thinks}
    assert lane.run(messages=messages, partial=True, template_kwargs=variables) == expected
    assert lane.requests[0].text.endswith("assistant\n" + prefill)


def test_a_generation_is_freed_without_a_garbage_collection(rig):
    lane = rig()
    gc.disable()
    try:
        reference = weakref.ref(lane.lane.prepare("id", GenerateJob(LONG)))
        assert reference() is None
    finally:
        gc.enable()


DATED = "<|im_start|>system\n{{ strftime_now('%d %b %Y') }}<|im_end|>\n" + templates.HERMES


@pytest.mark.parametrize("own_template", [None, DATED], ids=["the model's", "the request's"])
def test_an_answer_goes_on_from_its_own_date_in_another_time_zone(rig, monkeypatch, own_template):
    first, second, fresh = (rig(["One", " two"], template=DATED) for _ in range(3))
    with monkeypatch.context() as patch:
        clock = SimpleNamespace(strftime=lambda _: "2001-02-03T23:59")
        patch.setattr("worker.engine.lanes.rendered.prompt.time", clock)
        first.run(user_template=own_template)
    dispatch = Dispatch(prompt=first.started.prompt)
    second.run(user_template=own_template, resume=first.resume_after(1), dispatch=dispatch)
    assert "03 Feb 2001" in second.requests[0].text
    fresh.run(user_template=own_template)
    assert "2001" not in fresh.requests[0].text


def test_a_stamp_without_a_digest_only_says_where_to_cut(rig):
    lane, question = rig(["Fine"]), [Message("user", "word " * 200)]
    lane.run(messages=question, dispatch=Dispatch(prompt=PromptStamp("", 50)))
    assert lane.started.truncated and 40 < lane.started.prompt_tokens <= 50


def test_an_answer_under_a_grammar_is_not_to_be_interrupted_on_purpose(rig):
    for schema, can_always in [(None, True), ({"type": "object"}, False)]:
        lane = rig(["{}"])
        lane.run(json_schema=schema)
        assert lane.started.can_always_continue == can_always
