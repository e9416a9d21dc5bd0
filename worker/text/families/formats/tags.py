"""Each argument is text between tags: `<function=f><parameter=x>1</parameter></function>`."""

from collections.abc import Callable
from typing import Any

from worker.text.families.family import NAME_AND_CONTENT, Call, CallFormat, response_reader

_NAME, _KEY = r'(?P<name>[^\s<>"]+)', r'(?P<key>[^\n<>"]+)'


def _reader(
    call: tuple[str, str], argument: tuple[str, str], **content_args: Any
) -> Callable[[str], list[Call]]:
    """Each pair is an opening and a closing pattern.

    A value may hold a closing tag: one counts only where an opening tag or nothing follows it.
    """

    def closing(start: str, end: str) -> str:
        return rf"{end}(?=\s*(?:\Z|{start.replace('?P<', '?P<next_')}))"

    # Anything else has no key, which the parser takes as an error.
    pattern = rf"{argument[0]}(?P<value>.*?){closing(*argument)}|\S"
    return response_reader(
        {
            "open_pattern": rf"\G\s*{call[0]}",
            "close_pattern": closing(*call),
            "content": "xml-inline",
            "content_args": {"tag_pattern": pattern, **content_args},
            "transform": NAME_AND_CONTENT,
        }
    )


_FUNCTION = f"<function={_NAME}>", "</function>"
_QWEN = CallFormat(
    "qwen-xml",
    "<tool_call>",
    "</tool_call>",
    _reader(_FUNCTION, (rf"<parameter={_KEY}>\n?", r"\n?</parameter>")),  # A line of its own.
    before_name="\n<function=",
    after_name=">\n",
    has_text_values=True,
)
_SEED = CallFormat(
    "seed-oss",
    "<seed:tool_call>",
    "</seed:tool_call>",
    _reader(_FUNCTION, (f"<parameter={_KEY}>", "</parameter>")),
    before_name="\n<function=",
    after_name=">\n",
    has_text_values=True,
)
_GLM = CallFormat(
    "glm",
    "<tool_call>",
    "</tool_call>",
    _reader((_NAME, r"\Z"), (rf"<arg_key>{_KEY}</arg_key>\s*<arg_value>", "</arg_value>")),
    before_name="",
    after_name="",
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    has_text_values=True,
)
_MINIMAX = CallFormat(
    "minimax-m2",
    "<minimax:tool_call>",
    "</minimax:tool_call>",
    _reader(
        (f'<invoke name="{_NAME}">', "</invoke>"), (f'<parameter name="{_KEY}">', "</parameter>")
    ),
    before_name='\n<invoke name="',
    after_name='">\n',
    has_text_values=True,
)
_DSML = CallFormat(
    "dsml",
    "<｜DSML｜function_calls>",
    "</｜DSML｜function_calls>",
    _reader(
        (f'<｜DSML｜invoke name="{_NAME}">', "</｜DSML｜invoke>"),
        (rf'<｜DSML｜parameter name="{_KEY}" string="(?P<string>\w+)">', "</｜DSML｜parameter>"),
        value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
    ),
    before_name='\n<｜DSML｜invoke name="',
    after_name='">\n',
)

FORMATS = [_QWEN, _SEED, _GLM, _MINIMAX, _DSML]
