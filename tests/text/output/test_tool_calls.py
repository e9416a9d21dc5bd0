import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.splits import made_of, split
from tests.support.turns import family_of, parsed
from worker.engine.schemas.checker import BoundedChecker
from worker.text.families.formats import CALL_FORMATS
from worker.text.output.tool_calls import ToolCallParser
from worker.text.output.toolbox import Toolbox

WEATHER = '{"name": "weather", "arguments": {"city": "Zürich"}}'
BARE = '{"name": "weather", "parameters": {"city": "Zürich"}}'
CALL = ("weather", '{"city": "Zürich"}')


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def run(pieces, format_name="hermes"):
    parser = ToolCallParser(
        CALL_FORMATS[format_name], Toolbox([{"name": "weather"}, {"name": "now"}], BoundedChecker())
    )
    parts = [*map(parser.feed, pieces), parser.flush()]
    calls = [call for _, new in parts for call in new]
    assert [call.index for call in calls] == list(range(len(calls)))
    return "".join(text for text, _ in parts), [(call.name, call.arguments) for call in calls]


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
        (tagged("{broken") + tagged(WEATHER), tagged("{broken"), [CALL]),
    ],
)
def test_calls(output, text, calls):
    assert run(output) == (text, calls)


@pytest.mark.parametrize(
    "output",
    [
        "Just prose, a < b. \n",
        f"Before {tagged('{broken')} after",
        tagged('{"name": "unknown", "arguments": {}}'),
        tagged('{"name": "now", "arguments": 3}'),
        '<tool_call>\n{"name": "wea',
        '{"name": "Ada", "age": 36}',
        tagged('{"name": "weather", "city": "Oslo"}'),
        tagged('{"name": "weather", "arguments": {}, "city": "Oslo"}'),
        '{"name": "weather", "description": "A tool.", "parameters": {"type": "object"}}',
        f"{BARE} is how to call it",
        " <|python",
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
    "format_name, output",
    [
        (
            "qwen-xml",
            "<tool_call><function=now>Hm.<parameter=a>1</parameter></function></tool_call>",
        ),
        ("qwen-xml", "<tool_call><function=now><parameter=a>1</function></tool_call>"),
        ("qwen-xml", "<tool_call>Hm.<function=now></function></tool_call>"),
        ("glm", "<tool_call>now is the time</tool_call>"),
        ("mistral", "[TOOL_CALLS]now[ARGS]{} and more"),
        ("hermes", tagged('{"name": "now", "arguments": {"a": NaN}}')),
        ("hermes", tagged("[]")),
        ("hermes", tagged("{broken") * 200),
    ],
    ids=lambda value: value[:60],
)
def test_a_block_with_anything_but_calls_in_it_loses_nothing(format_name, output):
    assert run([output], format_name) == (output, [])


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
