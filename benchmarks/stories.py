"""Seeded answers that are hard to relay, and what a client has to receive of each.

The expectation follows from how a story is put together, never from the worker's own parsers.
"""

import json
import random
from dataclasses import dataclass, field

from tokenizers.decoders import DecodeStream

STOP = "<<The End>>"
TOOL = {"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
ENDINGS = ("eos", "stop", "length", "tool_calls", "json", "forced_call")
SMALL_CONTEXT = 1024  # Tokens. Some stories have a prompt that needs more.

_PLAIN = ["the", "river", "runs", "under", "an", "old", "bridge,", "and", "then.\n\nIt", '"bends"']
_SEVERAL_TOKENS_EACH = ["🦙", "🎉🎉", "你好世界", "naïve", "Ωμέγα", "👩‍🚀"]
_HELD_BACK = ["<", "<<The", "<<The End>", "<<<The En", "</thin", "<tool_c", "<|im_en"]


@dataclass
class ExpectedAnswer:
    content: str = ""
    reasoning: str = ""
    tool_calls: list = field(default_factory=list)  # Of [name, arguments].
    finish_reason: str | None = None
    completion_tokens: int | None = None  # Not expected where an answer may take several tries.


@dataclass
class Story:
    tokens: list  # The model's whole output, as (id, text). Text waits for a whole character.
    request: dict  # Fields of the chat request.
    expected: ExpectedAnswer
    preface: list = field(default_factory=list)  # Messages before the question.


def compose(seed, tokenizer):
    rng = random.Random(seed)
    ending = rng.choice(ENDINGS)
    tell = _constrained if ending in ("json", "forced_call") else _free
    story = tell(ending, rng, tokenizer)
    # Not every worker can do these.
    if rng.random() < 0.1:
        story.preface = [{"role": "system", "content": "rain " * SMALL_CONTEXT}]
    if rng.random() < 0.1:
        story.request["presence_penalty"] = 0.5
    return story


def _constrained(ending, rng, tokenizer):
    record = json.dumps({"text": _prose(rng)}, ensure_ascii=False)
    if ending == "json":
        wanted = {"type": "json_schema", "json_schema": {"name": "record", "schema": SCHEMA}}
        request, expected = {"response_format": wanted}, ExpectedAnswer(record, "", [], "stop")
    else:
        request = {"tools": [TOOL], "tool_choice": "required"}
        expected = ExpectedAnswer("", "", [["note", record]], "tool_calls")
    return Story(_tokenize(record, tokenizer), request, expected)


def _free(ending, rng, tokenizer):
    expected = ExpectedAnswer(
        _prose(rng), _prose(rng) if rng.random() < 0.3 else "", finish_reason="stop"
    )
    thinking = f"<think>\n{expected.reasoning}\n</think>\n\n" if expected.reasoning else ""
    raw = thinking + expected.content
    request = {"stop": [STOP]}

    if ending == "tool_calls":
        request["tools"] = [TOOL]
        expected.finish_reason = "tool_calls"
        for _ in range(rng.randint(1, 2)):
            arguments = json.dumps({"text": _prose(rng, 4)}, ensure_ascii=False)
            expected.tool_calls.append(["note", arguments])
            raw += f'\n<tool_call>\n{{"name": "note", "arguments": {arguments}}}\n</tool_call>'
    tokens = _tokenize(raw + (f"{STOP} Never shown." if ending == "stop" else ""), tokenizer)

    if ending == "stop":
        expected.completion_tokens = _tokens_to_reach(len(raw + STOP), tokens)
    elif ending == "length":  # It may fall inside a character, or inside held-back text.
        limit = rng.randrange(_tokens_to_reach(len(thinking) + 1, tokens), len(tokens))
        request["max_tokens"] = expected.completion_tokens = limit
        expected.content = "".join(text for _, text in tokens[:limit]).removeprefix(thinking)
        expected.finish_reason = "length"
    else:
        expected.completion_tokens = len(tokens) + 1  # The EOS counts.
    return Story(tokens, request, expected)


def _prose(rng, most_words=24):
    """The numbers keep it from repeating itself, which could hide a repeated piece."""
    kinds = [_PLAIN, _PLAIN, _SEVERAL_TOKENS_EACH, _HELD_BACK, range(1000)]
    words = (rng.choice(rng.choice(kinds)) for _ in range(rng.randint(3, most_words)))
    return " ".join(map(str, words))


def _tokenize(text, tokenizer):
    stream = DecodeStream(skip_special_tokens=False)
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    return [(token_id, stream.step(tokenizer, token_id) or "") for token_id in ids]


def _tokens_to_reach(characters, tokens):
    for count, (_, text) in enumerate(tokens, 1):
        characters -= len(text)
        if characters <= 0:
            return count
    return len(tokens)


def rest(story, answer_so_far, has_grammar, tokenizer):
    """The tokens that follow, or None if the story does not begin that way."""
    closing = []
    if "tool_choice" in story.request:  # The worker has opened the call.
        answer_so_far = answer_so_far.partition('"arguments":')[2].lstrip(" ")
        closing = [] if has_grammar else _tokenize("}\n</tool_call>", tokenizer)
    if has_grammar:  # It starts at its root, whatever the prompt holds.
        return story.tokens
    tokens = story.tokens + closing
    told = _tokens_to_reach(len(answer_so_far), tokens) if answer_so_far else 0
    is_faithful = "".join(text for _, text in tokens[:told]) == answer_so_far
    return tokens[told:] if is_faithful else None
