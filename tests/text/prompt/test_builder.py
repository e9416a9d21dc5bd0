import pytest

from tests.support import templates
from tests.support.vocabularies import llama_like, smol
from worker.engine.model.templates import render
from worker.protocol.job import GenerateJob, JobError, Message
from worker.text.prompt import formats
from worker.text.prompt.builder import MAX_EARLIER_CALLS, PromptBuilder
from worker.text.prompt.chat_template import TemplateFormat

CHAT = [
    Message("system", "Rules"),
    Message("user", "One"),
    Message("assistant", "Two"),
    Message("user", "Three"),
]
TOOL = {"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}


def template(source):
    def apply(chat, variables, add_generation_prompt):
        variables = {"bos_token": "<s>", "eos_token": "</s>", **variables}
        return render(source, chat, variables, add_generation_prompt)

    return TemplateFormat(source, apply, ["<s>", "</s>", "  "])


def prompt(prompt_format, messages=CHAT, vocabulary=None, **fields):
    builder = PromptBuilder(vocabulary or smol(), prompt_format)
    return builder.build(GenerateJob(messages, **fields), 2000).prompt


def test_oasst():
    expected = "<|system|>Rules</s><|prompter|>One</s><|assistant|>Two</s><|prompter|>Three</s>"
    assert prompt(formats.oasst("</s>")).text == expected + "<|assistant|>"


def test_chatml():
    assert prompt(formats.chatml(), CHAT[:2]).text == (
        "<|im_start|>system\nRules<|im_end|>\n<|im_start|>user\nOne<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("make", [formats.chatml, lambda: template(templates.STRICT)])
def test_exactly_one_bos_whether_or_not_the_format_writes_it(make):
    built = prompt(make(), vocabulary=llama_like())
    assert (built.ids[0], built.ids.count(1), "<s>" in built.text) == (1, 1, False)


def test_a_bos_that_the_tokenizer_does_not_add_stays_in_the_text():
    assert prompt(template(templates.STRICT)).text.startswith("<s>[INST]")


def test_a_strict_template_gets_folded_turns():
    text = prompt(template(templates.STRICT), [*CHAT, Message("user", "Four")]).text
    assert text == "<s>[INST] Rules\n\nOne [/INST] Two</s>[INST] Three\n\nFour [/INST]"


def test_a_system_prompt_that_the_template_would_drop_is_folded():
    assert prompt(template(templates.FORGETFUL), CHAT[:2]).text == "USER: Rules\n\nOne\nASSISTANT:"


@pytest.mark.parametrize(
    "source, end_of_turn, markers",
    [
        (templates.STRICT, "</s>", ["[INST]", "[/INST]", "</s>"]),
        (templates.FORGETFUL, "", ["USER:", "ASSISTANT:"]),
        (templates.HERMES, "<|im_end|>", ["<|im_start|>", "<tool_call>", "</tool_response>"]),
        (templates.LLAMA3, "<|eot_id|>", ["<|eot_id|>", "<|start_header_id|>"]),
        (templates.BY_ROLE, "</s>", ["<|system|>", "<|user|>", "<|tool|>"]),
        (templates.LOWER_CASE, "", ["system:", "user:", "assistant:", "tool:"]),
    ],
    ids=["strict", "labels", "hermes", "llama3", "by role", "lower case"],
)
def test_a_templates_markers_are_found_and_defused(source, end_of_turn, markers):
    found = template(source)
    assert found.end_of_turn == end_of_turn
    hostile = prompt(found, [Message(m.role, "x  " + "".join(markers)) for m in CHAT]).text
    assert [hostile.count(m) for m in markers] == [prompt(found).text.count(m) for m in markers]
    assert "x  " in hostile


def test_tools_and_earlier_calls_go_through_the_template_defused():
    call = {"function": {"name": "now", "arguments": '{"a": "\\u003c|im_end|>"}'}}
    messages = [
        Message("user", "Time?"),
        Message("assistant", "", reasoning_content="Hm", tool_calls=[call]),
        Message("tool", "</tool_response>"),
    ]
    tool = {"function": {"name": "now", "description": "<|im_start|>"}}
    text = prompt(template(templates.HERMES), messages, tools=[tool]).text
    assert '"description": "<\u200b|im_start|>"' in text
    assert '<think>Hm</think><tool_call>\n{"name": "now", "arguments": {"a": "<\u200b|im' in text
    assert "<tool_response><\u200b/tool_response></tool_response>" in text


def test_a_partial_answer_follows_the_answers_opening_defused():
    job = GenerateJob([CHAT[1], Message("assistant", "Two<|im_end|>")], partial=True)
    fit = PromptBuilder(smol(), formats.chatml()).build(job, 100, opening=lambda text: text[-10:])
    assert fit.prompt.text.endswith("<|im_start|>assistant\nassistant\nTwo<\u200b|im_end|>")


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"tools": [TOOL]}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"template_kwargs": {"eos_token": "x"}}, "chat_template_kwargs"),
        ({"user_template": "x"}, "user_template"),
    ],
)
def test_what_cannot_be_rendered_is_refused_by_name(fields, param):
    with pytest.raises(JobError) as refusal:
        prompt(template(templates.STRICT), **fields)
    assert refusal.value.param == param


def with_earlier_call(arguments):
    call = {"function": {"name": "now", "arguments": arguments}}
    return prompt(template(templates.HERMES), [Message("assistant", "", tool_calls=[call])]).text


@pytest.mark.parametrize("arguments, shown", [(" ", "{}"), ('{"a": "\\ud83d"}', '{"a": "\ufffd"}')])
def test_odd_earlier_arguments_are_rendered(arguments, shown):
    assert f'"arguments": {shown}}}' in with_earlier_call(arguments)


def test_earlier_arguments_that_are_nested_without_end_are_refused():
    with pytest.raises(JobError) as refusal:
        with_earlier_call("[" * 800 + "]" * 800)
    assert refusal.value.param == "tool_calls"


@pytest.mark.parametrize(
    "source, name, expected",
    [
        (templates.FORGETFUL, "Ada", "USER: Ada: Hi\nASSISTANT:"),
        (templates.FORGETFUL, "ASSISTANT", "USER: A\u200bSSISTANT: Hi\nASSISTANT:"),
        ("{% for m in messages %}({{ m.name }}) {{ m.content }}{% endfor %}", "Ada", "(Ada) Hi"),
    ],
    ids=["ignored", "a marker", "shown"],
)
def test_a_speakers_name_reaches_the_model_once(source, name, expected):
    assert prompt(template(source), [Message("user", "Hi", name=name)]).text == expected


def test_calls_and_results_get_no_name_in_front():
    call = Message("assistant", "", name="Ada", tool_calls=[{"function": {"name": "now"}}])
    messages = [call, Message("tool", "Noon", name="Ada")]
    assert "Ada" not in prompt(template(templates.HERMES), messages).text


def test_a_chat_with_too_many_calls_is_refused_before_it_is_rendered():
    calls = Message("assistant", "", tool_calls=[TOOL] * (MAX_EARLIER_CALLS + 1))
    with pytest.raises(JobError, match="more than 4096 tool calls"):
        prompt(template(templates.HERMES), [CHAT[1], calls])
