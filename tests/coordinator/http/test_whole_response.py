"""Large responses: the same bytes as ever, in little memory, and within the budget."""

import json
import random
import tracemalloc

import pytest

from tests.support.frontends import Route, token, user
from worker.coordinator.frontends import lazy_json
from worker.coordinator.frontends.frontend import RequestStats
from worker.coordinator.http.answer_meter import STEP_BYTES, AnswerMeter
from worker.coordinator.http.budget import Budget, Share
from worker.coordinator.http.errors import RefusalError
from worker.coordinator.service import Begun, Finished
from worker.coordinator.token_log import HeldToken, TokenLog
from worker.protocol.job import EmbedJob
from worker.protocol.to_coordinator import Logprob, ToolCall, Usage

ROUTES = {
    "/v1/chat/completions": {"messages": [user("Hi")], "logprobs": True, "aux_info": False},
    "/v1/completions": {"prompt": "Hi", "logprobs": 2, "aux_info": False},
    "/v1/messages": {"messages": [user("Hi")], "max_tokens": 999},
    "/v1/responses": {"input": "Hi"},
}
TOP = [(f"word{number}", -number / 7) for number in range(20)]


def random_answer(seed):
    choices, tokens, calls = random.Random(seed), [], 0
    for _ in range(choices.choice([0, 3, 300])):
        text, reasoning = choices.choices(["", "a", "é😀", '"\0'], k=2)
        entries = (Logprob(text, choices.random(), TOP[:2]),) * choices.randrange(3)
        made = (ToolCall(calls, "f", "{}"),) if choices.random() < 0.02 else ()
        calls += len(made)
        fields = {"reasoning": reasoning, "logprobs": entries, "tool_calls": made}
        tokens.append(token(text, tokens=choices.randrange(3), **fields))
    return tokens


def whole(path, tokens):
    def without_ids(fields):
        return {
            name: v for name, v in fields.items() if not name.endswith(("id", "created", "_at"))
        }

    writer, stats = Route(path).parse(**ROUTES[path]).writer, RequestStats()
    events = [Begun("w"), *tokens, Finished("eos_token", Usage(5, 999))]
    chunks = [chunk for event in events for chunk in writer.write(0, event, stats)]
    return json.loads(b"".join(lazy_json.pieces(writer.fold(chunks))), object_hook=without_ids)


@pytest.mark.parametrize("path", ROUTES)
def test_a_replayed_answer_folds_like_its_tokens(path):
    for tokens in map(random_answer, range(12)):
        log = TokenLog()
        for each in tokens:
            log.add(each)
        assert whole(path, log.replay()) == whole(path, tokens)


@pytest.mark.parametrize("path", ROUTES)
def test_a_log_and_its_response_take_no_more_than_is_counted(path):
    writer, stats, log = Route(path).parse(**ROUTES[path]).writer, RequestStats(), TokenLog()
    tracemalloc.start()
    try:
        for _ in range(1000):
            log.add(token("word", logprobs=(Logprob("word", -1.0, TOP),)))
        events = [Begun("w"), *log.replay(), Finished("eos_token", None)]
        chunks = [chunk for event in events for chunk in writer.write(0, event, stats)]
        assert sum(map(len, lazy_json.pieces(writer.fold(chunks)))) > 4000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < log.size + STEP_BYTES < 1000 * 600


def test_the_meter_counts_streamed_text_held_tokens_and_all_vectors_at_the_first():
    def meter(*jobs):
        return AnswerMeter(Share(Budget(2**21, "too large", "exhausted"), "key"), jobs)

    with pytest.raises(RefusalError, match="too large"):
        meter().count(0, token("a" * 2**19))
    holding = meter()
    for _ in range(3):  # Each says what the job holds in all.
        holding.count(0, HeldToken("", "", -1, None, held_bytes=2**19))
    with pytest.raises(RefusalError, match="too large"):
        holding.count(1, HeldToken("", "", -1, None, held_bytes=2**20))
    job, finished = EmbedJob(["a"]), Finished("length", None, None, [b"a"])
    meter(*[job] * 100).count(0, finished)
    with pytest.raises(RefusalError, match="too large"):
        meter(*[job] * 10_000).count(0, finished)


def test_a_long_answer_with_log_probabilities_arrives_whole(hub):
    worker = hub.worker()
    pending = hub.ask_later(logprobs=True, top_logprobs=20)
    work, words = worker.take().start(), [f" é{number}" for number in range(300)]
    for word in words:
        work.token(word, logprobs=[{"token": word, "logprob": -0.5, "top": TOP}])
    work.finish()
    [choice] = pending.result().choices
    assert choice.message.content == "".join(words)
    assert [entry.token for entry in choice.logprobs.content] == words
    assert [(top.token, top.logprob) for top in choice.logprobs.content[-1].top_logprobs] == TOP
