import pytest

from tests.support.turns import joined
from worker.engine.dialects.dialect import CallDelta, Chunk
from worker.engine.lanes.chat_reader import ChatReader
from worker.engine.schemas.checker import BoundedChecker
from worker.protocol.job import DeliveredCall, JobError
from worker.text.output.answer import Answer
from worker.text.output.calls import Calls
from worker.text.output.toolbox import Toolbox

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FUNCTIONS = [{"name": "loose"}, {"name": "exact", "strict": True, "parameters": SCHEMA}]
LONG = '{"text": "' + "word " * 40


def frames_of(*deltas, reason="eos_token", **options):
    """Asking again for a bad call brings nothing."""
    answer = Answer("id", {}, calls=Calls(Toolbox(FUNCTIONS, BoundedChecker()), **options))
    reader = ChatReader(answer, split_reasoning=True)
    frames = [reader.add(Chunk(calls=[CallDelta(*delta)])) for delta in deltas]
    frames += reader.finish(reason)
    while not answer.is_done:
        frames.append(answer.settle(None))
    return list(filter(None, frames))


@pytest.mark.parametrize(
    "deltas",
    [
        [(0, "loose", ""), (1, "loose", '{"b"'), (0, "", '{"a":1}'), (1, "", ":2}")],
        [(0, "loose", '{"a":1}'), (0, "loose", '{"b":2}')],
        [(None, "loose", '{"a":1}'), (None, "loose", '{"b":2}')],
        [(0, "loose", '{"a"'), (0, "loose", ":1}"), (1, "loose", '{"b":2}')],
    ],
    ids=["interleaved", "one index", "no index", "name repeated"],
)
def test_calls_are_put_together_however_they_are_numbered(deltas):
    assert joined(frames_of(*deltas)) == [("loose", '{"a":1}'), ("loose", '{"b":2}')]


@pytest.mark.parametrize("call", [("other", "{}"), ("loose", '{"a"'), ("loose", "[]")])
def test_an_unknown_or_broken_call_is_delivered_as_it_was_written(call):
    assert joined(frames_of((0, *call))) == [call]


@pytest.mark.parametrize("pieces", [['{"n": "one"}'], ['{"n"'], [LONG, '"}']])
def test_a_strict_call_that_does_not_fit_is_an_error(pieces):
    with pytest.raises(JobError, match="the model gave a call"):
        frames_of(*((0, "exact", piece) for piece in pieces))


def test_a_call_without_arguments_is_whole_only_at_a_real_end():
    assert joined(frames_of((0, "loose", ""))) == [("loose", "{}")]
    assert joined(frames_of((0, "exact", ""), reason="length")) == [("exact", "")]


def test_a_long_call_streams_unless_it_is_strict_and_nobody_waits():
    deltas = (0, "exact", LONG), (0, "", '", '), (0, "", '"n": 1}')
    assert len(frames_of(*deltas)) == 3
    assert len(frames_of(*deltas, is_streamed=False)) == 1


def test_what_another_worker_delivered_is_skipped_if_it_comes_out_the_same():
    deltas = (0, "loose", "{}"), (1, "loose", '{"a"'), (1, "", ": 12}")
    delivered = [DeliveredCall("loose", "{}"), DeliveredCall("loose", '{"a": 1')]
    pieces = [
        call for frame in frames_of(*deltas, delivered=delivered) for call in frame.tool_calls
    ]
    assert [(call.index, call.name, call.arguments) for call in pieces] == [(1, "", "2}")]
    for other in (deltas[:1], deltas[:2], [*deltas[:2], (1, "", ": 22}")]):
        with pytest.raises(JobError, match="came out differently"):
            frames_of(*other, delivered=delivered)


def test_reasoning_goes_into_the_text_for_a_client_with_no_other_place():
    answer = Answer("id", {})
    reader = ChatReader(answer, split_reasoning=False)
    for text, reasoning in [("", "H"), ("", "m."), ("Yes.", "")]:
        reader.add(Chunk(text, reasoning=reasoning, tokens=1))
    assert answer.text == "<think>Hm.</think>Yes."


def test_a_raw_line_break_is_mended_only_in_a_string():
    written = '{\n"a": "1\\"\n2\\\\",\n"b": "\t"}'
    for pieces in ([written], written):
        frames = frames_of((0, "loose", ""), *((0, "", piece) for piece in pieces))
        assert joined(frames) == [("loose", '{\n"a": "1\\"\\n2\\\\",\n"b": "\\t"}')]
