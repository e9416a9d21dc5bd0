"""Small templates of our own, each with one family's way of writing a turn."""

import pytest
from tokenizers import Tokenizer, models

from tests.support.turns import parsed
from worker.engine.model import templates
from worker.text.families import find_family
from worker.text.families.family import THINK
from worker.text.vocabulary import Vocabulary

EACH_CALL = "{% for c in m.tool_calls or [] %}{% set f = c.function %}CALL{% endfor %}"
EACH_ARGUMENT = "{% for k, v in f.arguments | items %}ARGUMENT{% endfor %}"
JSON_CALL = "{{ f | tojson }}"
SAVED = [("save", {"text": " 1\n", "copies": 2})]


def template(call="", answer="{{ m.content }}", opening=""):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}:"
        "{% if m.role == 'assistant' %}"
        + answer
        + EACH_CALL.replace("CALL", call)
        + "{% else %}{{ m.content }}{% endif %}<|over|>{% endfor %}"
        + f"{{% if add_generation_prompt %}}<|turn|>assistant:{opening}{{% endif %}}"
    )


def tagged(start, argument, end):
    arguments = EACH_ARGUMENT.replace("ARGUMENT", argument)
    return f"{start}<function={{{{ f.name }}}}>{arguments}</function>{end}"


def find(source, tokens=(), plain_tokens=(), **options):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizer.add_special_tokens(["<eos>", "<|turn|>", "<|over|>", *tokens])
    tokenizer.add_tokens(list(plain_tokens))

    def render(chat, variables, add_generation_prompt):
        return templates.render(source, chat, variables, add_generation_prompt)

    return find_family(render, source, Vocabulary(tokenizer, None, "<eos>"), **options)


@pytest.mark.parametrize(
    "call, name",
    [
        (f"<tool_call>{JSON_CALL}</tool_call>", "hermes"),
        (JSON_CALL, "llama3"),
        (f"[TOOL_CALLS][{JSON_CALL}]", "mistral-list"),
        ("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "mistral"),
        (
            tagged("<tool_call>", "<parameter={{k}}>\n{{v}}\n</parameter>", "</tool_call>"),
            "qwen-xml",
        ),
    ],
)
def test_the_format_that_reads_the_templates_call_is_taken(call, name):
    family = find(template(call), ["<tool_call>", "[ARGS]"])
    assert (family.name, family.found_by) == (name, "round trip")


@pytest.mark.parametrize(
    "call, output",
    [
        (
            f"<|do|>[{JSON_CALL}]<|done|>",
            '<|do|>[{"name": "save", "arguments": {"text": " 1\\n", "copies": 2}}]<|done|>',
        ),
        (
            tagged("<tool_call>", "<parameter={{k}}>{{v}}</parameter>", "</tool_call>"),
            "<tool_call><function=save><parameter=text> 1\n</parameter>"
            "<parameter=copies>2</parameter></function></tool_call>",
        ),
    ],
    ids=["other markers", "other spacing"],
)
def test_a_known_syntax_is_read_as_an_unlisted_template_writes_it(call, output):
    assert parsed(find(template(call)), output) == ("", "", SAVED)


def test_a_bare_list_of_python_calls_is_read():
    arguments = (
        "{% for k, v in f.arguments | items %}{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}"
    )
    family = find(template("[{{ f.name }}(" + arguments + "{% endfor %})]"))
    assert parsed(family, '[save(text=" 1\\n", copies=2)]') == ("", "", SAVED)
    assert parsed(family, "[1] A footnote.") == ("", "[1] A footnote.", [])


def test_a_format_that_reads_one_call_but_not_two_is_not_taken():
    call = "{{ '<|do|>' if loop.first else ' AND ' }}" + JSON_CALL + "{{ '<|done|>' if loop.last }}"
    assert not find(template(call)).reads_calls


def test_a_forced_call_opens_with_the_templates_own_spacing():
    calls = find(template(f"<|do|>\n[{JSON_CALL}]<|done|>")).calls
    assert calls.opening("f") == '<|do|>\n[{"name": "f", "arguments":'


def test_every_special_token_in_a_call_is_a_marker():
    call = tagged("<tool_call>", "<parameter={{k}}>{{v}}</parameter>", "</tool_call>")
    assert "</parameter>" in find(template(call), ["</parameter>"]).markers
    field = {"open": "@@", "close_pattern": r"<\|done\|>", "content": "json"}
    spec = {"start_anchor": "assistant:", "fields": {"tool_calls": field}}
    assert "<|done|>" in find(template(), ["<|done|>"], response_template=spec).markers


@pytest.mark.parametrize("flag", ["tokens", "plain_tokens"])
def test_the_token_after_a_call_ends_the_turn(flag):
    family = find(template(f"<tool_call>{JSON_CALL}</tool_call><|wait|>"), **{flag: ["<|wait|>"]})
    assert family.ends == ("<|wait|>",)


@pytest.mark.parametrize(
    "call", ["CALL {{ f.name }} WITH {{ f.arguments }}", "{{ f.name + '~' + f.arguments }}"]
)
def test_calls_in_an_unknown_syntax_are_not_guessed_from_the_tokenizer(call):
    assert not find(template(call), ["<tool_call>", "</tool_call>"]).reads_calls


@pytest.mark.parametrize("call", ["", "{{ raise_exception('no calls') }}"])
@pytest.mark.parametrize(
    "tokens, instructions, name",
    [
        ([], "", "none"),
        (["<|tool_call|>"], "", "granite3"),
        (["<tool_call>", "</tool_call>"], "", "hermes"),
        (["<tool_call>", "<arg_key>", "<arg_value>"], "", "glm"),
        (["<tool_call>"], "Write <tool_call><function=NAME>.", "qwen-xml"),
        (["[TOOL_CALLS]"], "", "mistral-list"),
        (["[TOOL_CALLS]", "[ARGS]"], "", "mistral"),
    ],
)
def test_if_a_template_shows_no_calls_the_markers_decide(call, tokens, instructions, name):
    assert find(instructions + template(call), tokens).name == name


@pytest.mark.parametrize(
    "thought, opening, markers",
    [
        ("<|hm|>{{ m.reasoning_content }}<|so|>", "", ("<|hm|>", "<|so|>")),
        ("<ponder>\n{{ m.thinking }}\n</ponder>\n", "", ("<ponder>", "</ponder>")),
        ("«{{ m.reasoning }}» ", "", ("«", "»")),
        ("{{ m.reasoning_content }}\nAnswer:", "Steps:", ("Steps:", "Answer:")),
    ],
)
def test_reasoning_markers_are_taken_from_the_template(thought, opening, markers):
    field = thought.split("{{ ")[1].split(" }}")[0]
    answer = f"{{% if {field} %}}{thought}{{% endif %}}{{{{ m.content }}}}"
    family = find(template(answer=answer, opening=opening))
    assert (family.thoughts, family.answer) == ((markers, THINK), None)


def test_a_template_that_drops_thoughts_still_shows_their_markers():
    assert find("Think in [THINK][/THINK]." + template()).thought == ("[THINK]", "[/THINK]")
    assert find(template(), ["<x:think>", "</x:think>"]).thought == ("<x:think>", "</x:think>")


def test_markers_around_the_answer_are_inside_the_turn():
    family = find(template(answer="<|open_text|>{{ m.content }}<|shut_text|>"))
    assert parsed(family, "<|open_text|>Yes.<|shut_text|>")[1] == "Yes."
    assert family.answer_opening("") == "<|open_text|>"
    assert (family.is_inside_turn("<|shut_text|>"), family.ends) == (True, ("<|over|>",))


def test_channels_are_found_by_the_answers_header():
    family = find(template(answer="<|channel|>final<|message|>{{ m.content }}"))
    assert family.has_channels and family.is_inside_turn("<|end|>")


def test_a_models_own_response_template_is_used():
    calls = {
        "open_pattern": r"\s*@@call (?P<name>\w+)\n",
        "close": "@@end",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"(?P<key>\w+)=«(?P<value>.*?)»"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": calls, "content": {}}
    family = find(template(), response_template={"start_anchor": "assistant:", "fields": fields})
    output = "((Hm.))Wait. @@call save\ntext=« 1\n» copies=«2»@@end"
    assert parsed(family, output) == ("Hm.", "Wait.", SAVED)


@pytest.mark.parametrize(
    "spec", ["text", {"fields": []}, {"fields": {"tool_calls": {"open": "<", "x": 1}}}]
)
def test_a_broken_response_template_gives_no_format(spec):
    assert not find(template(), response_template=spec).reads_calls


def test_the_operator_may_name_the_format():
    source = template(f"<tool_call>{JSON_CALL}</tool_call>")
    assert [find(source, name=name).name for name in ("glm", "none")] == ["glm", "none"]
    with pytest.raises(ValueError, match="xml is not one of hermes"):
        find(source, name="xml")
