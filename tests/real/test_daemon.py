"""The daemon in front of real servers and a real model."""

import json

import pytest
import requests

from tests.support.coordinator import wait_until
from tests.support.daemon import bench, job, work
from tests.support.real_servers import MODEL_ID, llama_server

GREEDY = {"temperature": 0, "max_new_tokens": 24}


@pytest.fixture(scope="module", params=["llama", "transformers_serve"])
def real(request):
    server = request.getfixturevalue(request.param)
    with bench() as running:
        # No MODEL_ID: the server names its model.
        link = running.connect(INFERENCE_SERVER_URL=server.url, MODEL_ID="")
        link.server_url = server.url
        yield link


@pytest.mark.parametrize(
    "question", ["What is the capital of France?", "Repeat exactly: 🦙🎉 你好世界 🦙🎉 你好世界"]
)
def test_a_greedy_answer_equals_the_servers_own(real, question):
    reply = real.send(job(question, sampling=GREEDY, debug=True))
    assert reply.text
    prompt = reply.frames[0]["debug"]["input_prompt"]
    body = {"model": MODEL_ID, "prompt": prompt, "temperature": 0, "max_tokens": 24}
    direct = requests.post(f"{real.server_url}/v1/completions", json=body, timeout=120).json()
    assert reply.text == direct["choices"][0]["text"].rstrip("\ufffd")
    for count in ("prompt_tokens", "completion_tokens"):
        assert reply.last["usage"][count] == direct["usage"][count]


def test_open_assistants_work_is_answered(real):
    reply = real.send(
        work("What is the capital of France?", sampling=GREEDY, system_prompt="Be brief.")
    )
    assert "Paris" in reply.text and reply.last["finish_reason"] == "eos_token"


def test_a_stop_inside_a_token(real):
    reply = real.send(job("What is the capital of France?", sampling=GREEDY, stop=["apit"]))
    assert (reply.text, reply.last["finish_reason"]) == ("The c", "stop_sequence")


def test_a_stop_that_is_a_special_token(real):
    # After a finished turn, the model's next token is the marker that opens another.
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello!<|im_end|>\n"
    assert real.send(job(prompt=prompt, sampling=GREEDY)).text.startswith("user")
    assert real.send(job(prompt=prompt, sampling=GREEDY, stop=["<|im_start|>"])).text == ""


def test_a_seed_repeats_an_answer_and_another_changes_it(real):
    def story(seed):
        sampling = {"temperature": 2, "top_k": 40, "max_new_tokens": 10, "seed": seed}
        return real.send(job("Tell a story.", sampling=sampling)).text

    story(1)  # Fills the prompt cache, which changes llama.cpp's rounding.
    assert story(2**64 - 1) == story(2**64 - 1) != story(2**64 - 3)


def test_an_answer_finishes_on_a_second_server_when_the_first_is_killed(llama):
    with llama_server("--ctx-size", "2048") as doomed, bench() as running:
        daemon = running.launch(INFERENCE_SERVER_URL=f"{doomed.url},{llama.url}")
        link = running.next_link()
        wait_until(lambda: daemon.log.count("is healthy") == 2)
        numbers = ", ".join(map(str, range(1, 60)))
        sampling = GREEDY | {"max_new_tokens": 50}
        reply = link.send(job(prompt=numbers[:34], sampling=sampling))
        wait_until(lambda: len(reply.streamed) > 10)
        doomed.process.kill()
        assert reply.code == "server_died"
        retry = {"resume": reply.resume, "dispatch": {"is_retry": True}}
        text = reply.streamed + link.send(job(prompt=numbers[:34], sampling=sampling, **retry)).text
        assert len(text) == 50 and numbers[34:].startswith(text)
        assert running.metric("worker_continuations_total") == 1


@pytest.mark.parametrize("lane", ["template", "server"])
def test_llama_cpp_reports_progress_while_it_reads_a_prompt(lane):
    with llama_server("-c", "1024", "-np", "1", "-b", "32") as server, bench() as running:
        settings = {"INFERENCE_SERVER_URL": server.url, "MODEL_PROMPT_FORMAT": lane}
        question = "Here is a list: " + "word " * 80 + "\nWhat is the capital of France?"
        reply = running.connect(**settings).ask(question, sampling=GREEDY)
        messages = [{"role": "user", "content": question}]
        body = {"messages": messages, "temperature": 0, "max_tokens": 24, "cache_prompt": False}
        assert reply.text
        direct = requests.post(f"{server.url}/v1/chat/completions", json=body, timeout=120).json()
    first = reply.frames[1]  # After `started`.
    assert (first["response_type"], first["is_reading"]) == ("progress", True)
    assert reply.text == direct["choices"][0]["message"]["content"]
    for count in ("prompt_tokens", "completion_tokens"):
        assert reply.last["usage"][count] == direct["usage"][count]


def test_the_probe_finds_llama_cpps_slots():
    with llama_server("-c", "1024", "-np", "4") as server, bench() as running:
        probe = running.launch("probe", "--json", INFERENCE_SERVER_URL=server.url)
        assert probe.exit_code(300) == 0
        found = json.loads(probe.output)
    assert (found["max_length"], found["batch_size"]) == (256, 4)
