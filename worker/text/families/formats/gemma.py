"""Gemma 4 writes JSON with bare keys, and a token for a quote: `call:f{x:<|"|>text<|"|>}`."""

import json
import re

from worker.text.families.family import Call, CallFormat
from worker.text.families.formats import named_json

_QUOTE = '<|"|>'
_STRING_OR_KEY = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:\\.|[^"\\])*+"|(?<=[{,])(?P<key>[^{}\[\],:"<]++)(?=:)',
    re.DOTALL,
)
_read_json = named_json.reader(rf"call:{named_json.NAME}(?=\{{)", r"\Z")


def _as_json(match: re.Match[str]) -> str:
    if match["string"] is not None:
        return json.dumps(match["string"])
    return json.dumps(match["key"].strip()) if match["key"] else match[0]


def _read(block: str) -> list[Call]:
    return _read_json(_STRING_OR_KEY.sub(_as_json, block))


FORMATS = [CallFormat("gemma4", "<|tool_call>", "<tool_call|>", _read, "call:", "{", (_QUOTE,))]
