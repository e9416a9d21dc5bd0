"""A Python list of calls: `<|tool_call_start|>[f(x=1), g()]<|tool_call_end|>`."""

from worker.text.families.family import CallFormat, response_reader

_read = response_reader({"content": "python-call-list"})

FORMATS = [CallFormat("pythonic", "<|tool_call_start|>", "<|tool_call_end|>", _read, "[", "(")]
