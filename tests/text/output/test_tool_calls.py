import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.splits import made_of, split
from tests.support.turns import family_of, fold, frames_of, joined, new_answer, parsed
from worker.text.families.formats import CALL_FORMATS

WEATHER = '{"name": "weather", "arguments": {"city": "Zürich"}}'
BARE = '{"name": "weather", "parameters": {"city": "Zürich"}}'
CALL = ("weather", '{"city": "Zürich"}')


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


MOVE = {"name": "move", "parameters": {"properties": {"from": {}, "to": {}}}}


def run(pieces, format_name="hermes"):
    answer = new_answer(family_of(format_name), [{"name": "weather"}, {"name": "now"}, MOVE])
    answer.add(" ", 1)  # The space that it drops.
    frames = frames_of(answer, pieces)
    run.counts = answer.calls.counts
    return fold(frames)[1], joined(frames)


@pytest.mark.parametrize(
    "output, text, calls",
    [
        (f"Let me see.\n{tagged(WEATHER)}\n", "Let me see.", [CALL]),
        (tagged(WEATHER) + "\n" + tagged('{"name": "now"}'), "", [CALL, ("now", "{}")]),
        (f"<tool_call>\n{WEATHER}", "", [CALL]),
        (
            tagged('{"name": "now", "arguments": {"note": "</tool_call>"}}'),
            "",
            [("now", '{"note": "</tool_call>"}')],
        ),
        (tagged('{"name": "now", "arguments": "{\\"a\\": 1}"}'), "", [("now", '{"a": 1}')]),
        ('{"type": "function", "name": "now", "parameters": {}}', "", [("now", "{}")]),
        (
            tagged(r'{"name": "now", "arguments": {"</tool_call>\"": "</tool_call>"}}') * 2,
            "",
            [("now", r'{"</tool_call>\"": "</tool_call>"}')] * 2,
        ),
        (BARE, "", [CALL]),
        (f"{BARE}; {BARE}", "", [CALL, CALL]),
        (tagged("{broken") + tagged(WEATHER), "", [("now", "{}"), CALL]),
        ('So. <tool_call>weather(city="Oslo")</tool_call>', "So.", [("now", "{}")]),
        ('<tool_call> weather {"city": "Oslo"}</tool_call>', "", [("now", "{}")]),
    ],
)
def test_calls(output, text, calls):
    assert run(output) == (text, calls)


@pytest.mark.parametrize(
    "output",
    [
        "Just prose, a < b. \n",
        "Put calls in <tool_call></tool_call> tags, or after `<tool_call>`.",
        "<tool_call> is what opens one",
        f"For example:\n{WEATHER}\nSee?",
        '{"name": "unknown", "arguments": {"a": 1}}',
        '{"name": "Ada", "age": 36}',
        '{"name": "weather", "description": "A tool.", "parameters": {"type": "object"}}',
        f"{BARE} is how to call it",
        " <|python",
        'Not `<tool_call>weather(city="Oslo")</tool_call>`, nor <tool_call>name(arguments).',
        "A <tool_call> weather report",
        'As JSON:\n{\n  "name":"weather",\n  "arguments": {}\n}',
    ],
)
def test_anything_else_comes_back_as_the_same_text(output):
    assert run(output) == (output, [])


@given(
    made_of(WEATHER, BARE, "<tool_call>", "</tool_call>", "<|python_tag|>", *'\n;"<a'), st.data()
)
def test_any_split_gives_the_same_result(text, data):
    assert run(data.draw(split(text))) == run([text])


def test_llama_may_put_its_tag_before_several_calls():
    assert run(f"<|python_tag|>{BARE}; {BARE}", "llama3") == ("", [CALL, CALL])


@pytest.mark.parametrize(
    "output, text, call",
    [
        (f"Sure.\n{BARE}\n", "Sure.", CALL),
        (f"Sure. {BARE}", "Sure.", CALL),
        (f"{BARE} I will check.", "I will check.", CALL),
        ('{"name": "unknown", "parameters": {}}', "", ("unknown", "{}")),
    ],
)
def test_llama_calls_without_its_tag(output, text, call):
    assert run(output, "llama3") == run([output], "llama3") == (text, [call])


@pytest.mark.parametrize(
    "output",
    [
        f"{BARE} is how to call it",
        f"You would write {BARE}",
        f"For example:\n{BARE}\nSee?",
        f"For example:\n```json\n{BARE}\n```",
        'The tool:\n{"name": "weather"}',
        'The file:\n{"name": "job", "parameters": {"a": 1}}',
        '{"name": "Ada"}',
        '{"name": "job", "parameters": {}, "steps": 3}',
    ],
)
def test_json_that_llama_only_shows_stays_text(output):
    assert run(output, "llama3") == (output, [])


MOVED = "move", '{"from": "a", "to": "b"}'
FROM, TO = "<parameter=from>\na\n", "<parameter=to>\nb\n"


@pytest.mark.parametrize(
    "format_name, output, call",
    [
        (
            "hermes",
            tagged('{"name": "now", "arguments": {"a": "1\n2"}}'),
            ("now", r'{"a": "1\n2"}'),
        ),
        ("hermes", tagged("{'name': 'now', 'arguments': {'a': True,}}"), ("now", '{"a": true}')),
        ("hermes", tagged(WEATHER[:-1]), CALL),
        ("hermes", tagged(WEATHER + "}"), CALL),
        ("hermes", tagged(WEATHER + "\n</function>"), CALL),
        ("hermes", f"So.\n{WEATHER}\n</tool_call>", CALL),
        ("hermes", f"So.\n{WEATHER.replace(' ', '')}\n</tool_call>", CALL),
        ("hermes", f"So.\n{{\n  {WEATHER[1:]}\n</tool_call>", CALL),
        ("nemotron", f"So.\n[\n  {WEATHER}\n]</TOOLCALL>", CALL),
        (
            "qwen-xml",
            f"So.\n<function=move>\n{FROM}</parameter>\n{TO}</parameter>\n</function>",
            MOVED,
        ),
        ("qwen-xml", tagged(f"<function=move>\n{FROM}{TO}</function>"), MOVED),
        ("qwen-xml", tagged(f"<function=move>\n{FROM}</parameter>\n{TO}</parameter>"), MOVED),
        (
            "glm",
            tagged("move<arg_key>from</arg_key><arg_value>a<arg_key>to</arg_key><arg_value>b"),
            MOVED,
        ),
    ],
)
def test_what_is_unambiguous_is_mended_and_counted(format_name, output, call):
    assert run(output, format_name) == ("So." if output.startswith("So.") else "", [call])
    assert (run.counts.mended, run.counts.broken) == (1, 0)


@pytest.mark.parametrize(
    "format_name, output, arguments",
    [
        ("hermes", tagged('{"name": "now", "arguments": 3}'), "3"),
        ("hermes", tagged('{"name": "now", "arguments": {"a": NaN}}'), '{"a": NaN}}\n'),
        ("hermes", tagged(r'{"name": "now", "arguments": {"a": "C:\d"}}'), '{"a": "C:\\d"}}\n'),
        ("hermes", tagged('{"name": "now", "city": "Oslo"}'), '"city": "Oslo"}\n'),
        ("llama3", '{"name": "now", "parameters": {"a": "b"c"}}', '{"a": "b"c"}}'),
        ("qwen-xml", tagged("<function=now>Hm.</function>"), "Hm.</function>\n"),
        ("qwen-xml", "<tool_call><function=now><parameter=a>1", '{"a": '),
        ("pythonic", "<|tool_call_start|>[now(1)]<|tool_call_end|>", "{1)]"),
    ],
)
def test_a_broken_call_is_a_call_and_never_text(format_name, output, arguments):
    assert run(output, format_name) == ("", [("now", arguments)])
    assert run.counts.broken == 1


@pytest.mark.parametrize(
    "name, block, arguments",
    [
        ("gemma4", 'call:save{a:None,None:<|"|>None<|"|>}', {"a": None, "None": "None"}),
        ("gemma4", "call:save{a:{12:30:1,xs:id:[2,3]}}", {"a": {"12:30": 1, "xs:id": [2, 3]}}),
        ("pythonic", "[save(a='1\r\n\"2\\'',\n b='')]", {"a": "1\r\n\"2'", "b": ""}),
    ],
)
def test_values_are_read_as_templates_write_them(name, block, arguments):
    output = CALL_FORMATS[name].start + block + CALL_FORMATS[name].end
    assert parsed(family_of(name), output) == ("", "", [("save", arguments)])
