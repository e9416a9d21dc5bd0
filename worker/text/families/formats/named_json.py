"""The name stands between markers, and the arguments are JSON: `[TOOL_CALLS]f[ARGS]{"x": 1}`."""

from collections.abc import Callable

from worker.text.families.family import NAME_AND_CONTENT, Call, CallFormat, response_reader

NAME = r"(?P<name>[^\s<>\[\]{}]+?)"


def reader(before_arguments: str, after_arguments: str) -> Callable[[str], list[Call]]:
    """Both are patterns. A closing one counts only where another call or nothing follows it."""
    next_call = before_arguments.replace("?P<name>", "?:")
    return response_reader(
        {
            "open_pattern": rf"\G\s*{before_arguments}",
            "close_pattern": rf"(?<=\}}\s*){after_arguments}(?=\s*(?:\Z|{next_call}))",
            "content": "json",
            "transform": NAME_AND_CONTENT,
        }
    )


_MISTRAL = CallFormat(
    "mistral",
    "[TOOL_CALLS]",
    "",
    reader(rf"{NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]", r"\[TOOL_CALLS\]"),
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
    reader(f"{NAME}>", r"\Z"),
    before_name="",
    after_name=">",
    has_json_arguments=True,
)

FORMATS = [_MISTRAL, _KIMI, _DEEPSEEK, _FUNCTIONARY]
