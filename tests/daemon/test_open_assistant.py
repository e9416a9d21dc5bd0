import json

import pytest

from tests.support.daemon import work
from worker.daemon.open_assistant import to_job
from worker.protocol import to_worker
from worker.protocol.job import JobError


def job_of(frame):
    job = to_job(to_worker.parse(json.dumps({"id": "a"} | frame).encode()))
    job.validate()
    return job


def test_profile_and_instructions_join_the_system_prompt():
    texts = {"system_prompt": "Rules", "user_profile": "Baker", "user_response_instructions": "Tea"}
    assert job_of(work("Hi", **texts)).messages[0].content == (
        "Rules\n\nAbout the user (use this only where it is relevant):\nBaker\n\n"
        "How the user wants to be answered:\nTea"
    )


def test_an_answer_that_never_finished_is_left_out():
    assert [m.content for m in job_of(work("One", None, "Two")).messages] == ["One", "Two"]


def test_lone_surrogates_are_replaced():
    assert job_of(work("a\ud800b 🙂")).messages[0].content == "a\ufffdb 🙂"


def test_without_do_sample_it_is_greedy():
    assert (
        job_of(work("Hi", do_sample=False, sampling={"temperature": 2})).sampling.temperature == 0
    )


@pytest.mark.parametrize(
    "name, value",
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("top_p", 7),
        ("top_k", -2),
        ("typical_p", 0),
        ("repetition_penalty", 0),
        ("max_new_tokens", -5),
    ],
)
def test_an_impossible_value_is_refused_by_name(name, value):
    with pytest.raises(JobError, match=f"^{name} must be"):
        job_of(work("Hi", sampling={name: value}))


def test_an_empty_thread_is_refused():
    with pytest.raises(JobError, match="messages"):
        job_of(work(system_prompt="Rules"))
