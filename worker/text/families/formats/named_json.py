"""The name stands between markers, and the arguments are JSON: `[TOOL_CALLS]f[ARGS]{"x": 1}`."""

from worker.text.families.block import SPACE, Block, Reading
from worker.text.families.family import CallFormat, Reader
from worker.text.families.literals import Literals, Syntax

NAME = r"(?P<name>[^\s<>\[\]{}\0]{1,256}?)"


def reader(before_arguments: str, after_arguments: str = "", syntax: Syntax = "json") -> Reader:
    """Both are patterns, and the first has the `NAME`."""

    def read(block: Block) -> Reading[None]:
        head = yield from block.expect(before_arguments)
        while head:
            block.begin(head["name"])
            yield from Literals(block, syntax).value(block.call.write)
            if not after_arguments:
                return
            if (yield from block.take(SPACE + after_arguments)):
                block.close()
            head = yield from block.take(SPACE + before_arguments)

    return read


_MISTRAL = CallFormat(
    "mistral",
    "[TOOL_CALLS]",
    "",
    reader(rf"{NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]"),
    before_name="",
    after_name="[ARGS]",
    inner_markers=("[ARGS]", "[CALL_ID]"),
    has_json_arguments=True,
)
_KIMI = CallFormat(
    "kimi-k2",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    reader(
        rf"<\|tool_call_begin\|>\s*(?:functions\.)?{NAME}:\d+\s*<\|tool_call_argument_begin\|>",
        r"<\|tool_call_end\|>",
    ),
    before_name="<|tool_call_begin|>functions.",
    after_name=":0<|tool_call_argument_begin|>",
    inner_markers=("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    has_json_arguments=True,
)
# V3 and R1 write `function<sep>NAME` and a code fence, V3.1 writes `NAME<sep>`.
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DEEPSEEK = CallFormat(
    "deepseek-v3",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    reader(rf"{_BEGIN}(?:function{_SEP})?{NAME}(?:{_SEP}|\s*```json)", rf"(?:```\s*)?{_END}"),
    before_name=_BEGIN,
    after_name=_SEP,
    inner_markers=(_BEGIN, _SEP, _END),
    has_json_arguments=True,
)
_FUNCTIONARY = CallFormat(
    "functionary",
    "<function=",
    "</function>",
    reader(f"{NAME}>"),
    before_name="",
    after_name=">",
    has_json_arguments=True,
)

FORMATS = [_MISTRAL, _KIMI, _DEEPSEEK, _FUNCTIONARY]
