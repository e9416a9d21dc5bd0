"""Where a value ends, in the formats that write it as text between tags."""

import json

import pytest

from tests.support.turns import family_of, fold, frames_of, joined, new_answer, written_call
from worker.text.families.formats import CALL_FORMATS, tags

EVERY_FORMAT = pytest.mark.parametrize("name", [each.name for each in tags.FORMATS])
TEXT = {"type": "string"}
PROPERTIES = {"source": TEXT, "target": TEXT, "edits": {"type": "array"}, "anything": {}}
TOOLS = [{"name": "move", "parameters": {"properties": PROPERTIES}}]
MOVE = {"source": "a", "target": "b"}
CLOSING = {"glm": "</arg_value>", "dsml": "</｜DSML｜parameter>"}


def read(name, output):
    """The text, the calls, and how many were mended and broken, however the output is split."""
    results = []
    for pieces in (output, [output]):
        answer = new_answer(family_of(name), TOOLS)
        _, text, calls = fold(frames_of(answer, pieces))
        counts = answer.calls.counts
        results.append((text, [arguments for _, arguments in calls], counts.mended, counts.broken))
    assert results[0] == results[1]
    return results[0]


def with_first_closing(name, replacement, **arguments):
    closing = CLOSING.get(name, "</parameter>")
    return written_call(name, "move", **arguments).replace(closing, replacement.format(closing), 1)


@EVERY_FORMAT
def test_a_block_that_is_not_closed_ends_at_the_next(name):
    first = written_call(name, "move", **MOVE).removesuffix(CALL_FORMATS[name].end)
    second = written_call(name, "move", source="c")
    assert read(name, first + second) == ("", [MOVE, {"source": "c"}], 1, 0)


@pytest.mark.parametrize("name", ["qwen-xml", "seed-oss", "minimax-m2", "dsml"])
def test_a_block_that_is_not_closed_ends_at_a_sentence(name):
    call = written_call(name, "move", **MOVE).removesuffix(CALL_FORMATS[name].end)
    assert read(name, call + "Done.") == ("Done.", [MOVE], 1, 0)


@EVERY_FORMAT
def test_a_comma_between_arguments_is_dropped(name):
    assert read(name, with_first_closing(name, "{},", **MOVE)) == ("", [MOVE], 1, 0)


@EVERY_FORMAT
@pytest.mark.parametrize("count", [1, 3])
def test_a_value_may_show_how_a_call_begins(name, count):
    beginning = written_call(name, "other", x="VALUE").partition("VALUE")[0].strip()
    arguments = {"source": f"It begins with '{beginning}'", "target": "b"}
    output = "\n".join([written_call(name, "move", **arguments)] * count)
    assert read(name, output) == ("", [arguments] * count, 0, 0)


@pytest.mark.parametrize(
    "name, own, other",
    [
        ("qwen-xml", "=target", ' name="target"'),
        ("seed-oss", "=target", ' name="target"'),
        ("minimax-m2", ' name="target"', "=target"),
    ],
)
def test_another_formats_spelling_opens_a_declared_argument(name, own, other):
    output = written_call(name, "move", **MOVE)
    assert read(name, output.replace(own, other)) == ("", [MOVE], 1, 0)
    assert read(name, output.replace(own, other.replace("target", "force")))[2:] == (0, 1)
    assert read(name, output.replace(own, " target"))[2:] == (0, 1)


@EVERY_FORMAT
def test_words_between_arguments_break_the_call(name):
    assert read(name, with_first_closing(name, "{} and ", **MOVE))[2:] == (0, 1)


@EVERY_FORMAT
def test_a_value_may_show_whole_calls(name):
    example = written_call(name, "move", **MOVE)
    arguments = {"source": f"Like so:\n{example}\n{example}\nSee?", "target": "b"}
    assert read(name, written_call(name, "move", **arguments)) == ("", [arguments], 0, 0)


@pytest.mark.parametrize(
    "text",
    [
        "Open with <parameter=x>, and close with </parameter>.",
        "Close with </parameter>, and open with <parameter=x>.",
        "Two:\n<parameter=x>\n1\n</parameter>\n<parameter=target>\n2\n</parameter>",
        "One:\n<parameter=x>\n1\n</parameter>\n" + "And more. " * 110,
        "Usage:\n<parameter=name>\nis the opening tag",
        "It ends:\n</parameter>\n</function>\nDone.",
        '<a>\n<parameter name="x">1</parameter>\n<parameter name="target">2</parameter>\n</a>',
    ],
    ids=["tags", "tags reversed", "arguments", "long", "lone", "ending", "xml"],
)
def test_a_value_may_show_tags(text):
    arguments = {"source": text, "target": "b"}
    output = written_call("qwen-xml", "move", **arguments)
    assert read("qwen-xml", output) == ("", [arguments], 0, 0)


@EVERY_FORMAT
def test_an_array_arrives_as_it_is_written(name):
    edits = [{"old": "word " * 40, "new": "</parameter>"}, "last"]
    output = written_call(name, "move", edits=json.dumps(edits)).replace('"true"', '"false"')
    answer = new_answer(family_of(name), TOOLS)
    frames = [answer.add(character, 1) for character in output[: output.index("last")]]
    so_far = json.dumps({"edits": edits}).partition("last")[0]
    assert joined(filter(None, frames)) == [("move", so_far)]
    assert read(name, output) == ("", [{"edits": edits}], 0, 0)


@pytest.mark.parametrize("key", ["source", "anything"])
def test_text_that_starts_like_json_stays_text_where_it_may(key):
    arguments = {key: "[1] is a footnote"}
    assert read("qwen-xml", written_call("qwen-xml", "move", **arguments))[1] == [arguments]
