"""A Python list of calls: `<|tool_call_start|>[f(x=1), g()]<|tool_call_end|>`."""

import re

from worker.text.families.family import Call, CallFormat, response_reader

_STRING = re.compile(r"""'(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?""", re.DOTALL)
_LINE_BREAK = re.compile(r"\\.|[\r\n]", re.DOTALL)
_ESCAPED = {"\r": r"\r", "\n": r"\n"}
_read_python = response_reader({"content": "python-call-list"})


def _on_one_line(string: re.Match[str]) -> str:
    return _LINE_BREAK.sub(lambda found: _ESCAPED.get(found[0], found[0]), string[0])


def _read(block: str) -> list[Call]:
    """Templates teach line breaks inside quotes, which Python does not allow."""
    return _read_python(_STRING.sub(_on_one_line, block))


FORMATS = [CallFormat("pythonic", "<|tool_call_start|>", "<|tool_call_end|>", _read, "[", "(")]
