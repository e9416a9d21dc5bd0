"""Gemma 4 writes JSON with bare keys, and a token for a quote: `call:f{x:<|"|>text<|"|>}`."""

import json
import re

from worker.text.families.family import Call, CallFormat
from worker.text.families.formats import named_json

_QUOTE = '<|"|>'
_NOT_QUITE_JSON = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:\\.|[^"\\])*+"|(?<=[{,])(?P<key>[^{}\[\],"<]+)(?=:)|None',
    re.DOTALL,
)
_read_json = named_json.reader(rf"call:{named_json.NAME}(?=\{{)", r"\Z")


def _as_json(match: re.Match[str]) -> str:
    if match["string"] is not None:
        return json.dumps(match["string"])
    if match["key"]:
        return json.dumps(match["key"].strip())
    return "null" if match[0] == "None" else match[0]  # As its template prints a null.


def _read(block: str) -> list[Call]:
    return _read_json(_NOT_QUITE_JSON.sub(_as_json, block))


FORMATS = [CallFormat("gemma4", "<|tool_call>", "<tool_call|>", _read, "call:", "{", (_QUOTE,))]
