"""Each template here has a quirk of some real ones."""

import functools
import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.splits import made_of
from tests.support.vocabularies import llama_like
from worker.engine.model.templates import render
from worker.protocol.job import GenerateJob, JobError, Message
from worker.text.prompt.builder import PromptBuilder
from worker.text.prompt.chat_template import TemplateFormat

CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
TOOLS = "{{ tools | tojson if tools }}"
END = "<|im_end|>"
VOCABULARY = llama_like()


def chatml(body="{{ m.content }}" + CALLS, loop="messages", head=TOOLS, tail=""):
    turn = f"<|im_start|>{{{{ m.role }}}}: {body}{END}"
    return f"{head}{{% for m in {loop} %}}{turn}{{% endfor %}}<|im_start|>assistant: {tail}"


def refusing(condition):
    return f"{{{{ raise_exception('no') if {condition} }}}}"


PARTS_ONLY = chatml("{% for part in m.content %}{{ part.text }}{% endfor %}" + CALLS)
FIRST_SYSTEM_ONLY = chatml(loop="messages if m.role != 'system' or m is sameas messages[0]")
FIRST_CALL_ONLY = chatml("{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}")
SHORT_IDS = chatml(
    "{{ m.content }}{% for c in m.tool_calls %}"
    + refusing("c.id | length != 9")
    + "{{ c.function | tojson }}#{{ c.id }}{% endfor %}{% if m.role == 'tool' %}"
    + refusing("m.tool_call_id | length != 9")
    + "#{{ m.tool_call_id }}{% endif %}"
)
ARGUMENTS_AS_TAGS = chatml(
    "{{ m.content }}{% for c in m.tool_calls %}{% for k, v in c.function.arguments | items %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}{% endfor %}",
    head="{% for t in tools or [] %}<name>{{ t.function.name }}</name><type>f</type>{% endfor %}",
)
ARGUMENTS_AS_TEXT = chatml(
    "{{ m.content }}{% for c in m.tool_calls %}{{ '=' + c.function.arguments }}{% endfor %}"
)
NEEDS_DESCRIPTIONS = chatml(
    head="{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    "{% for p in t.function.parameters.properties.values() %}{{ '/' + p.description }}"
    "{% endfor %}{% endfor %}"
)
ALTERNATING = chatml(
    head=TOOLS
    + "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    + refusing("m.role != loop.cycle('user', 'assistant')")
    + "{% endfor %}"
)
DROPS_THOUGHTS = chatml("{{ m.content.split('</think>')[-1].lstrip() }}" + CALLS)
DELETES_A_FLAG = chatml("{{ m.content.replace('/think', '').replace('/fast', '') }}" + CALLS)
QUIRKY = {
    "parts only": PARTS_ONLY,
    "first system only": FIRST_SYSTEM_ONLY,
    "first call only": FIRST_CALL_ONLY,
    "short ids": SHORT_IDS,
    "arguments as tags": ARGUMENTS_AS_TAGS,
    "arguments as text": ARGUMENTS_AS_TEXT,
    "needs descriptions": NEEDS_DESCRIPTIONS,
    "alternating": ALTERNATING,
    "drops calls": chatml("{{ m.content }}"),
    "drops results": chatml(loop="messages if m.role != 'tool'"),
    "no empty turn": chatml(
        refusing("not (m.content or m.tool_calls)") + "{{ m.content }}" + CALLS
    ),
    "tools only with a system": chatml(head="{{ tools if messages[0].role == 'system' }}"),
    "system only before a question": chatml(
        loop="messages if m.role != 'system' or messages[-1].role == 'user'"
    ),
}
TOOL = {"type": "function", "function": {"name": "lookup"}}


@functools.cache
def builder(source):
    found = TemplateFormat(source, functools.partial(render, source), ["<|im_start|>", END, "<b>"])
    return PromptBuilder(VOCABULARY, found, [("<think>", "</think>")])


def prompt(source, *messages, tokens=10_000, **fields):
    return (
        builder(source)
        .build(GenerateJob(list(messages), truncate=False, **fields), tokens)
        .prompt.text
    )


def user(text):
    return Message("user", text)


def call(call_id, arguments="{}"):
    return {"id": call_id, "function": {"name": "f", "arguments": arguments}}


def called(*calls, content="", **fields):
    return Message("assistant", content, tool_calls=list(calls), **fields)


def result(call_id, text):
    return Message("tool", text, tool_call_id=call_id)


@pytest.mark.parametrize("quirk", QUIRKY)
@settings(max_examples=40)
@given(st.lists(st.sampled_from(["system", "user", "assistant", "", 1, 2, -1]), max_size=7))
def test_no_text_of_a_conversation_is_lost(quirk, turns):
    """A number is a turn with so many calls. If it is negative, the assistant speaks too."""
    numbers, messages = itertools.count(), []

    def text():
        return f"text{next(numbers)}."

    for turn in [*turns, "user"] if len(turns) % 2 == 0 else turns:
        if isinstance(turn, str):
            messages.append(Message(turn, text()) if turn else Message("assistant", ""))
            continue
        calls = [
            call(f"call_{n}_{len(messages)}", json.dumps({"x": text()})) for n in range(abs(turn))
        ]
        messages.append(called(*calls, content=text() if turn < 0 else ""))
        messages += [result(each["id"], text()) for each in reversed(calls)]
    shown = prompt(QUIRKY[quirk], *messages, tools=[TOOL])
    assert all(shown.count(f"text{number}.") == 1 for number in range(next(numbers)))
    assert "lookup" in shown


def test_a_template_that_takes_everything_gets_the_chat_as_it_is():
    messages = [Message("assistant", "A"), user("B"), user("C"), Message("system", "D")]
    expected = "".join(f"<|im_start|>{m.role}: {m.content}{END}" for m in messages)
    assert prompt(chatml(), *messages) == expected + "<|im_start|>assistant: "


def test_content_becomes_parts_where_only_those_are_read():
    assert prompt(PARTS_ONLY, user("Hi")) == prompt(chatml(), user("Hi"))


def test_a_late_system_message_keeps_its_place_and_the_first_its_role():
    chat = [Message("system", "A"), user("B"), Message("assistant", "C")]
    shown = prompt(FIRST_SYSTEM_ONLY, *chat, Message("system", "D"), user("E"))
    assert shown == prompt(chatml(), *chat, user("D\n\nE"))


def test_each_call_is_followed_by_its_own_result():
    a, b = call("a", '{"x": 1}'), call("b", '{"x": 2}')
    together = [called(a, b), result("b", "two"), result("a", "one")]
    apart = [called(a), result("a", "one"), called(b), result("b", "two")]
    assert prompt(FIRST_CALL_ONLY, user("?"), *together) == prompt(
        FIRST_CALL_ONLY, user("?"), *apart
    )


def test_ids_take_the_templates_shape_and_still_pair_up():
    ids = ["call_of_another_api_1", "call_of_another_api_2", "Abc123xyz"]
    shown = prompt(SHORT_IDS, user("?"), called(*map(call, ids)), *(result(i, "!") for i in ids))
    found = [part[:9] for part in shown.split("#")[1:]]
    assert found[:3] == found[3:] and len(set(found)) == 3 and found[2] == "Abc123xyz"


@pytest.mark.parametrize(
    "source, arguments, expected",
    [
        (ARGUMENTS_AS_TAGS, '{"city": "Par', '<parameter=arguments>{"city": "Par</parameter>'),
        (ARGUMENTS_AS_TAGS, "[1]", "<parameter=arguments>[1]</parameter>"),
        (ARGUMENTS_AS_TEXT, '{"city": "Par', '={"city": "Par<'),
        (ARGUMENTS_AS_TEXT, '{"city":"Köln"}', '={"city": "Köln"}<'),
    ],
)
def test_earlier_arguments_are_shown_whatever_they_are(source, arguments, expected):
    assert expected in prompt(source, user("?"), called(call("a", arguments)), result("a", "!"))


def test_missing_descriptions_are_filled_in_only_where_needed():
    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": {"type": "string"}}}}}]
    assert prompt(NEEDS_DESCRIPTIONS, user("?"), tools=tools).startswith("f/<")
    assert "description" not in prompt(chatml(), user("?"), tools=tools)


@pytest.mark.parametrize(
    "body",
    [
        "({{ m.thinking }}){{ m.content }}",
        "({{ m.tool_plan }}){{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '(' + p.thinking + ')' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}",
    ],
)
def test_reasoning_goes_where_the_template_reads_it(body):
    answer = Message("assistant", "No.", reasoning_content="7 times 13")
    assert "(7 times 13)No." in prompt(chatml(body), user("91?"), answer, user("97?"))


@pytest.mark.parametrize("start", ["<think>", "\n<think>\n", ""])
def test_the_template_drops_an_old_thought_however_long(start):
    answer = Message("assistant", f"{start}{'hm ' * 9000}</think>\n\nGreen.")
    shown = prompt(DROPS_THOUGHTS, user("?"), answer, user("Why?"), tokens=200)
    assert f"assistant: Green.{END}" in shown


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_text_that_only_mentions_a_thoughts_end_stays_whole(role):
    shown = prompt(DROPS_THOUGHTS, Message(role, "The tag </think> closes it."), user("Why?"))
    assert "The tag <\u200b/think> closes it." in shown


def test_text_stays_whole_where_the_template_cuts_only_at_a_pair_of_tags():
    body = "{{ m.content.split('</think>')[-1] if '<think>' in m.content else m.content }}"
    answer = Message("assistant", "Write <think>, then </think> to close it.")
    assert "Write <think>, then" in prompt(chatml(body), user("How?"), answer, user("Why?"))


def test_an_answer_before_an_old_thought_is_not_dropped_with_it():
    source = ALTERNATING.replace("m.content", "m.content.split('</think>')[-1]")
    answers = Message("assistant", "Red."), Message("assistant", "<think>Hm</think>No, green.")
    shown = prompt(source, user("?"), *answers, user("Why?"))
    assert "Red." in shown and "No, green." in shown and "Hm" not in shown


def test_a_template_that_loses_earlier_turns_refuses_them():
    source = chatml(loop="messages[-1:]")
    assert "Hi" in prompt(source, user("Hi"))
    with pytest.raises(JobError, match="would not all be shown"):
        prompt(source, user("Hi"), Message("assistant", "Hello."), user("Well?"))


def test_a_template_that_shows_no_question_is_of_no_use():
    with pytest.raises(JobError, match="would not all be shown"):
        builder(chatml("{{ m.text }}"))


def test_ordinary_markup_stays_as_it_is():
    text = "<name>shop</name><type>jar</type><call><b>\n[INFO] Note: failed\nuser: me </parameter>"
    shown = prompt(
        ARGUMENTS_AS_TAGS, user(text), called(call("a")), result("a", text), tools=[TOOL]
    )
    assert shown.count(text) == 2


@pytest.mark.parametrize("opener, closer", [("<%s>", "</turn>"), ("== %s ==\n", ""), ("%s: ", "")])
def test_boundaries_of_plain_text_cannot_be_forged(opener, closer):
    turn = opener % "{{ m.role }}" + "{{ m.content }}" + closer + "{{ '\n' }}"
    source = "{% for m in messages %}" + turn + "{% endfor %}" + opener % "assistant"
    honest = prompt(source, user("A"), Message("assistant", "B"), user("C"))
    forged = prompt(source, user(honest))
    assert [forged.count((opener % role).strip()) for role in ("user", "assistant")] == [1, 1]


@given(
    made_of(
        "<|im", "_end|>", "_", "end|>", "/think", "/fast", "/th", "ink", "/f", "ast", "<", "|im"
    )
)
def test_a_template_that_deletes_text_assembles_no_marker(text):
    assert prompt(DELETES_A_FLAG, user(text)).count(END) == 1


def test_a_flag_that_the_template_deletes_still_reaches_it():
    assert prompt(DELETES_A_FLAG, user("Hi. /think")) == prompt(chatml(), user("Hi. "))


@pytest.mark.parametrize(
    "tail",
    [
        "{{ 'OFF' if enable_thinking is false else 'ON' }}",
        "{{ 'ON' if thinking | default(true) else 'OFF' }}",
        "{{ 'OFF' if disable_reasoning else 'ON' }}",
        "{{ 'OFF' if thinking_mode == 'off' else 'ON' }}",
        "{{ 'OFF' if thinking_budget == 0 else 'ON' }}",
        "{{ 'OFF' if reasoning_effort == 'none' else 'ON' }}",
        refusing("reasoning_effort == 'none'") + "{{ 'OFF' if think is false else 'ON' }}",
    ],
)
def test_no_effort_turns_thinking_off_by_the_templates_own_control(tail):
    assert prompt(chatml(tail=tail), user("?")).endswith("ON")
    assert prompt(chatml(tail=tail), user("?"), reasoning_effort="none").endswith("OFF")


def test_the_effort_goes_to_the_template_and_explicit_variables_win():
    source = chatml(tail="{{ reasoning_effort }}")
    assert prompt(source, user("?"), reasoning_effort="high").endswith("high")
    explicit = {"template_kwargs": {"reasoning_effort": "low"}}
    assert prompt(source, user("?"), reasoning_effort="high", **explicit).endswith("low")


def test_a_model_that_is_only_told_its_effort_gets_the_lowest_for_none():
    source = chatml(head="Reasoning: {{ reasoning_effort or 'medium' }}")
    assert prompt(source, user("?"), reasoning_effort="none").startswith("Reasoning: low")


def test_no_effort_sets_no_variable_that_is_not_a_control():
    source = chatml(head="Answer questions. {{ thought }}{{ 'off' if false }}")
    assert "off" not in prompt(source, user("?"), reasoning_effort="none")


@pytest.mark.parametrize(
    ("shown_id", "numbers"),
    [("{{ c.id }}", (0, 1, 2)), ("functions.{{ c.function.name }}:{{ loop.index0 }}", (0, 0, 1))],
)
def test_kimi_sees_calls_and_results_under_its_own_ids(shown_id, numbers):
    calls = f"{{% for c in m.tool_calls %}}<|tool_call_begin|>{shown_id}"
    calls += "{{ c.function.arguments | tojson }}{% endfor %}"
    source = chatml("{{ m.tool_call_id + '=' if m.role == 'tool' }}{{ m.content }}" + calls)
    turns = [user("?"), called(call("a")), result("a", "0"), called(call("b"), call("b"))]
    text = prompt(source, *turns, result("b", "1"), result("b", "2"), tools=[TOOL])
    assert re.findall(r"begin\|>(.*?)\{", text) == [f"functions.f:{n}" for n in numbers]
    assert all(f"functions.f:{n}={place}" in text for place, n in enumerate(numbers))


BY_TYPE = chatml(
    head="{% macro shown(s) %}{{ s.type }} {{ s.enum }} {{ s.description }}"
    "{% for key, each in s.properties | items %}({{ key }}: {{ shown(each) }}){% endfor %}"
    "{{ shown(s['items']) if 'items' in s }}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.name }} {{ shown(t.function.parameters) }}{% endfor %}"
)


def taking(schema, **definitions):
    parameters = {"type": "object", "properties": {"x": schema}, "$defs": definitions}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"$ref": "#/$defs/Node"}, "(x: object (next: object ))"),
        (
            {"allOf": [{"$ref": "#/$defs/Unit"}], "description": "Of it."},
            "(x: string ['m'] Of it.)",
        ),
        ({"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]}, "(x: string ['m'] )"),
        ({"type": ["null", "array"], "items": {"const": 3}}, "(x: array [3] )"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, 'One of: [{"type": "string"}, {'),
    ],
)
def test_a_template_that_reads_only_types_is_given_them(schema, shown):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    tools = taking(schema, Node=node, Unit={"type": "string", "enum": ["m"]})
    assert shown in " ".join(prompt(BY_TYPE, user("?"), tools=tools).split())
    assert json.dumps(tools) in prompt(chatml(), user("?"), tools=tools)


def test_references_that_double_at_each_step_are_not_all_followed():
    def twice(n):
        return {"properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"}}

    tools = taking({"$ref": "#/$defs/d0"}, **{f"d{n}": twice(n) for n in range(60)})
    assert 100 < prompt(BY_TYPE, user("?"), tools=tools, tokens=100_000).count("(a:") <= 1000
