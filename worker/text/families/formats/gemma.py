"""Gemma 4 writes JSON with bare keys, and a token for a quote: `call:f{x:<|"|>text<|"|>}`."""

from worker.text.families.family import CallFormat
from worker.text.families.formats import named_json
from worker.text.families.literals import GEMMA_QUOTE

_read = named_json.reader(rf"call:{named_json.NAME}(?=\{{)", syntax="gemma")

FORMATS = [
    CallFormat("gemma4", "<|tool_call>", "<tool_call|>", _read, "call:", "{", (GEMMA_QUOTE,))
]
