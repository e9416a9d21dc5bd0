"""Chat and text completions, from the `openai` client through a real daemon."""

import json
import re
import threading
from pathlib import Path

import openai
import pytest

from tests.support.coordinator import wait_until
from tests.support.dialects import LOGPROB
from tests.support.scripted_server import FOREVER, GREETING, End, Http, always, in_turn
from tests.support.stack import TOOLS, WEATHER, calls_of
from tests.support.templates import HERMES

pytestmark = pytest.mark.xdist_group("coordinator_chat")

TEMPLATE = HERMES
SETTINGS = {"ALLOW_USER_TEMPLATE": "true"}
PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
PARIS, OSLO = '{"city": "Paris"}', '{"city": "Oslo"}'


def tagged(arguments):
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


def test_an_answer_with_real_usage(stack, chat):
    completion = chat()
    [choice], [call] = completion.choices, stack.server.calls
    assert (choice.message.content, choice.finish_reason, call.prompt) == (GREETING, "stop", PROMPT)
    assert completion.usage.prompt_tokens == len(call.prompt_ids)
    assert completion.usage.completion_tokens == len([*stack.server.pieces(GREETING)]) + 1


def test_the_references_examples_run(stack, capsys):
    docs = Path(__file__).parents[3] / "docs"
    page = "".join(path.read_text() for path in [docs / "api.md", *docs.glob("api-*.md")])
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    code = code.replace("http://127.0.0.1:8000", stack.hub.url)
    exec(code.replace("one of CLIENT_API_KEYS", stack.openai.api_key), {})
    assert capsys.readouterr().out.count(GREETING) == 6


def test_sampling_reaches_the_server(stack):
    same = {"temperature": 0.5, "top_p": 0.7, "seed": 4, "presence_penalty": 1}
    stack.whole(max_tokens=9, frequency_penalty=-1, extra_body={"repetition_penalty": 1.5}, **same)
    expected = same | {"n_predict": 9, "frequency_penalty": -1, "repeat_penalty": 1.5}
    assert stack.server.calls[0].body.items() >= expected.items()


def test_n_choices_have_their_own_seeds_and_share_the_prompt(stack, chat):
    stack.server.script = lambda call: [f"Seed {call.body['seed']}", End()]
    completion = chat(n=6, seed=1)
    texts = [choice.message.content for choice in completion.choices]
    assert texts == [f"Seed {seed}" for seed in range(1, 7)]
    single = chat(seed=1).usage
    assert completion.usage.prompt_tokens == single.prompt_tokens
    assert completion.usage.completion_tokens == 6 * single.completion_tokens


def test_logprobs_travel_with_held_back_text_and_end_at_the_stop(stack, chat):
    stack.server.script = always("one two three two four five", End())
    [choice] = chat(stop=" two four", logprobs=True, top_logprobs=2).choices
    entries = choice.logprobs.content
    assert choice.message.content == "".join(entry.token for entry in entries) == "one two three"
    assert (entries[0].logprob, entries[0].bytes) == (LOGPROB, list(b"one"))
    assert len(entries[0].top_logprobs) == 2


def test_an_empty_answer_has_empty_logprobs(stack, chat):
    stack.server.script = always(End())
    assert chat(logprobs=True).choices[0].logprobs.content == []
    text = stack.openai.completions.create(model=stack.hub.model, prompt="Hi", logprobs=0)
    assert text.choices[0].logprobs.tokens == []


@pytest.mark.parametrize(
    ("wanted", "schema"),
    [
        ({"type": "json_object"}, {"type": "object"}),
        ({"type": "json_object", "schema": {"enum": [1]}}, {"enum": [1]}),
        (
            {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1]}}},
            {"enum": [1]},
        ),
    ],
)
def test_a_response_format_reaches_the_server(stack, wanted, schema):
    stack.server.script = always("1" if "enum" in schema else "{}", End())
    stack.whole(response_format=wanted)
    assert stack.server.calls[0].body["json_schema"] == schema


def test_the_servers_refusal_is_a_400(stack):
    stack.server.script = always(Http(400, {"error": {"message": "bad grammar"}}))
    with pytest.raises(openai.BadRequestError, match="bad grammar"):
        stack.whole()


def test_an_overlong_prompt_is_refused_unless_truncation_is_asked_for(chat):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat("word " * 2000)
    assert refusal.value.code == "context_length_exceeded"
    assert chat("word " * 2000, extra_body={"truncate": True}).truncated is True
    assert chat(extra_body={"truncate": True}).truncated is False


@pytest.mark.parametrize("steps", [[FOREVER], ["Hello", FOREVER]], ids=["prefill", "mid-answer"])
@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_aborts_every_choice_at_the_server(stack, steps, stream):
    stack.server.script = always(*steps)
    connection = stack.hub.ask_without_reading(stream=stream, n=2)
    choices = 2 if "Hello" in steps else 1  # The second waits for the first's output.
    wait_until(lambda: len(stack.server.running) == choices)
    connection.close()
    wait_until(lambda: all(call.was_aborted for call in stack.server.calls))
    wait_until(lambda: stack.hub.metric("coordinator_requests_running") == 0)


def test_parallel_calls_have_indexes_and_ids_and_go_back_through_the_template(stack, chat):
    stack.server.script = always(f"Checking.\n{tagged(PARIS)}\n{tagged(OSLO)}", End())
    [choice] = chat(tools=TOOLS).choices
    message = choice.message
    assert (message.content, choice.finish_reason) == ("Checking.", "tool_calls")
    assert calls_of(message) == [("weather", PARIS), ("weather", OSLO)]
    assert len({call.id for call in message.tool_calls}) == 2
    assert json.dumps(TOOLS[0]) in stack.server.calls[0].prompt

    earlier = message.model_dump() | {"reasoning_content": "Hm."}
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
    chat(tools=TOOLS, messages=[{"role": "user", "content": "Hi"}, earlier, result])
    prompt = stack.server.calls[1].prompt
    assert f"<think>Hm.</think>Checking.{tagged(PARIS)}{tagged(OSLO)}<|im_end|>" in prompt
    assert "<tool_response>Rain</tool_response>" in prompt


def test_parallel_calls_can_be_declined(stack, chat):
    stack.server.script = always(tagged(PARIS) + tagged(OSLO), End())
    message = chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message
    assert (calls_of(message), message.content or None) == ([("weather", PARIS)], None)


def test_the_older_functions(stack, chat):
    stack.server.script = always(tagged(PARIS), End())
    functions = [tool["function"] for tool in TOOLS]
    [choice] = chat(functions=functions).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.to_dict() == {"name": "weather", "arguments": PARIS}

    result = {"role": "function", "name": "weather", "content": "Rain"}
    messages = [{"role": "user", "content": "Hi"}, choice.message, result]
    stack.server.script = always("{}", End())
    [choice] = chat(functions=functions, messages=messages, function_call={"name": "clock"}).choices
    call = stack.server.calls[1]
    assert tagged(PARIS) in call.prompt and "<tool_response>Rain" in call.prompt
    assert choice.message.function_call.to_dict() == {"name": "clock", "arguments": "{}"}


@pytest.mark.parametrize("arguments", ['{"city": ', '{"city": NaN}'])
def test_a_malformed_call_is_delivered_as_written(stack, chat, arguments):
    stack.server.script = always(tagged(arguments), End())
    [choice] = chat(tools=TOOLS).choices
    [(name, written)] = calls_of(choice.message)
    assert (name, choice.finish_reason) == ("weather", "tool_calls")
    assert written.startswith(arguments.strip())
    assert not choice.message.content


@pytest.mark.parametrize(
    "parameters", [WEATHER["parameters"], {"properties": {"city": {"pattern": "^O"}}}]
)
def test_a_strict_call_that_never_fits_is_an_error(stack, chat, parameters):
    tools = [{"type": "function", "function": WEATHER | {"strict": True, "parameters": parameters}}]
    stack.server.script = always(tagged(OSLO), End())
    assert calls_of(chat(tools=tools).choices[0].message) == [("weather", OSLO)]
    stack.server.script = always(tagged('{"city": "Rome"}'), End())
    with pytest.raises(openai.APIError, match="schema"):
        chat(tools=tools)


def test_a_required_call_is_first_written_without_a_grammar(stack, chat):
    stack.server.script = always(f"{OSLO}}}\n</tool_call>", End())
    [choice] = chat(tools=TOOLS[:1], tool_choice="required").choices
    assert calls_of(choice.message) == [("weather", OSLO)]
    assert "json_schema" not in stack.server.calls[0].body


def test_an_image_is_refused_by_name(stack):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    with pytest.raises(openai.BadRequestError, match="image_url"):
        stack.whole([image])


def test_tool_choice_none_neither_offers_nor_parses(stack):
    stack.server.script = always(tagged(PARIS), End())
    assert stack.whole(tools=TOOLS, tool_choice="none").choices[0].message.content == tagged(PARIS)
    assert stack.server.calls[0].prompt == PROMPT


@pytest.mark.parametrize(("opening", "fields"), [("<think>\n", {}), ("", THINKING)])
def test_reasoning_is_split_off_whoever_opens_the_tag(stack, chat, opening, fields):
    stack.server.script = always(f"{opening}Let me see.\n</think>\n\nFour.", End())
    message = chat(extra_body=fields).choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "Four.")


@pytest.mark.parametrize("place", [None, "extra_configs", "extend_fields"])
def test_a_thinking_budget_closes_the_thinking_and_goes_on_to_the_answer(stack, place):
    stack.server.script = in_turn(["one two three four five", FOREVER], ["Done.", End()])
    budget = {"max_thinking_tokens": 3}
    completion = stack.streamed(extra_body=THINKING | ({place: budget} if place else budget))
    message = completion.choices[0].message
    assert (message.reasoning_content, message.content) == ("one two three", "Done.")
    assert stack.server.calls[1].prompt.endswith("<think>\none two three\n</think>\n\n")


def test_a_partial_message_is_continued(stack, chat):
    stack.server.script = always(" upon a time", End())
    prefill = {"role": "assistant", "content": "Once", "partial": True}
    completion = chat(messages=[{"role": "user", "content": "Hi"}, prefill])
    assert completion.choices[0].message.content == " upon a time"
    assert stack.server.calls[0].prompt == PROMPT + "Once"


@pytest.mark.parametrize(
    ("in_message", "in_request"),
    [({"reasoning_content": "Hm."}, {}), ({}, {"response_format": {"type": "json_object"}})],
)
def test_a_prefill_that_would_be_lost_is_refused(stack, in_message, in_request):
    prefill = {"role": "assistant", "content": "{", "partial": True} | in_message
    with pytest.raises(openai.BadRequestError) as refusal:
        stack.whole(messages=[{"role": "user", "content": "Hi"}, prefill], **in_request)
    assert refusal.value.param == "partial"


@pytest.mark.parametrize("prefix", ["/v1", ""])
def test_render_says_what_debug_info_says_and_generates_nothing(stack, prefix):
    client = stack.openai.with_options(base_url=stack.hub.url + prefix)
    request = stack.request(stop=["END"], temperature=0.5)
    rendered = client.post("/chat/render", body=request, cast_to=object)
    assert not stack.server.calls
    first, *others = client.chat.completions.create(
        **request, stream=True, extra_body={"debug_info": True}
    )
    assert rendered == first.debug_info | {"truncated": False}
    assert not any(hasattr(chunk, "debug_info") for chunk in others)
    assert stack.whole(**request, extra_body={"debug_info": True}).debug_info == first.debug_info
    assert rendered["input_prompt"] == PROMPT
    assert rendered["input_ids"] == stack.server.calls[0].prompt_ids
    assert (rendered["max_seq_len"], rendered["eos_token_id"]) == (1024, 2)
    assert "END" in rendered["stop_words_list"] and [2] in rendered["stop_word_ids_list"]
    assert rendered["generate_config"]["temperature"] == 0.5
    assert rendered["tokenizer_info"] and rendered["renderer_info"]


def test_aux_info(stack):
    completion = stack.whole()
    aux, usage = completion.aux_info, completion.usage
    assert 0 <= aux["wait_time"] <= aux["first_token_cost_time"] <= aux["cost_time"]
    assert (aux["input_len"], aux["output_len"]) == (usage.prompt_tokens, usage.completion_tokens)
    assert [*stack.whole(stream=True)][-1].aux_info["output_len"] == usage.completion_tokens
    assert not hasattr(stack.whole(extra_body={"aux_info": False}), "aux_info")


def test_a_requests_own_template_runs_in_a_sandbox(stack):
    stack.whole(extra_body={"user_template": "Q: {{ messages[0].content }} A:"})
    assert stack.server.calls[0].prompt == "Q: Hi A:"
    with pytest.raises(openai.BadRequestError) as refusal:
        stack.whole(extra_body={"user_template": "{{ messages.append(1) }}"})
    assert refusal.value.param == "user_template"


def test_text_completions_take_several_prompts_untouched(stack):
    stack.server.script = lambda call: [f" <think> {call.body['seed']}", End("length")]
    request = {"model": stack.hub.model, "prompt": ["one", "<|im_start|>two"], "n": 2, "seed": 5}
    completion = stack.openai.completions.create(**request)
    assert [choice.text for choice in completion.choices] == [" <think> 5", " <think> 6"] * 2
    assert (completion.object, completion.choices[3].finish_reason) == ("text_completion", "length")
    assert completion.usage.prompt_tokens == 3
    assert {(call.prompt, call.max_tokens) for call in stack.server.calls} == {
        (prompt, 16) for prompt in request["prompt"]
    }


def test_any_truncated_prompt_is_reported(stack):
    request = {"model": stack.hub.model, "prompt": ["short", "word " * 2000]}
    assert stack.openai.completions.create(**request, extra_body={"truncate": True}).truncated


def test_a_text_completion_streams_with_logprobs(stack):
    rest = threading.Event()
    stack.server.script = always(" one", rest, " two", End())
    request = {"model": stack.hub.model, "prompt": "Count:", "logprobs": 1}
    stream = stack.openai.completions.create(**request, stream=True)
    first = next(chunk.choices[0] for chunk in stream if chunk.choices[0].text)
    assert (first.text, first.logprobs.tokens) == (" one", [" one"])
    rest.set()
    assert [*stream][-1].choices[0].finish_reason == "stop"
    assert stack.openai.completions.create(**request).choices[0].logprobs.to_dict() == {
        "tokens": [" one", " two"],
        "token_logprobs": [LOGPROB] * 2,
        "top_logprobs": [{" one": LOGPROB}, {" two": LOGPROB}],
        "text_offset": [6, 10],
    }


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [[-1]]}, "prompt[0][0]"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a"] * 17, "n": 2}, "prompt"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
    ],
)
def test_text_completions_refuse_by_name(stack, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        stack.openai.completions.create(model=stack.hub.model, **fields)
    assert refusal.value.param == param
