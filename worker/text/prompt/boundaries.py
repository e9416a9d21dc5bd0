"""Finds what has a meaning to a template, by looking at what it writes around sample texts."""

import re
from collections.abc import Iterable

from worker.text.prompt import samples
from worker.text.prompt.quirks import Attempt
from worker.text.vocabulary import any_of

# <|user|>, <<SYS>>, <tool_call>, [/INST]: not every marker is a token.
_PIPED = r"</?[|｜][\w|｜▁]+>|<[\w▁]+[|｜]>"
_UNUSUAL_TAG = rf"{_PIPED}|<</?\w+>>|</?[^\W_]+[_▁][\w▁]+>|\[/?[A-Z][A-Z_]{{2,}}\]"
_TAG = r"</?\w+>"  # As in anybody's XML.
_LABEL = r"(?:#+ ?)?[A-Za-z]\w+(?: \w+)*:"  # "### Instruction:", "USER:", "user:"
_QUOTED = re.compile(r"""(?=(["'])([^"'\n]{1,40})\1)""")


class Boundaries:
    """The strings with which text could forge a turn, or make the template drop part of it."""

    def __init__(self, source: str, attempt: Attempt, added_tokens: Iterable[str]) -> None:
        plain, with_system = attempt(samples.PLAIN, {}), attempt(samples.WITH_SYSTEM, {})
        loop = attempt([*samples.tool_loop(), *samples.PLAIN[1:]], samples.TOOLS)
        # A template may put a marker together from the role's name, so its source is not enough.
        seen = "\n".join([source, plain, with_system, loop])
        tokens = {
            token
            for token in added_tokens
            if (token in seen and re.search(r"[^\w\s]", token)) or re.fullmatch(_PIPED, token)
        }
        marker = f"{any_of(tokens)}|{_UNUSUAL_TAG}|{_TAG}|{_LABEL}"
        gaps = (
            _between(plain, samples.QUESTION, samples.ANSWER),
            _between(plain, samples.ANSWER, samples.FOLLOW_UP),
        )
        after_question, after_answer = (re.findall(marker, gap) for gap in gaps)
        # Where a single marker parts two turns, it opens the next one rather than ending this one.
        self.end_of_turn: str = after_answer[0] if len(after_answer) > 1 else ""
        self.role_markers = frozenset(after_question + after_answer) - {self.end_of_turn}

        rare = f"(?:{samples.SYSTEM}|{samples.RESULT}|{samples.QUESTION})"
        openers = re.findall(rf"({marker})\s*{rare}", seen)
        closers = re.findall(rf"{rare}\s*({marker})", seen)
        around = {*after_question, *after_answer, *openers, *closers}
        if all(re.search(f"{any_of(tokens)}|{_PIPED}", gap) for gap in gaps):
            # No turn can be forged without one of those, so "User:" and <result> may stay.
            around = {each for each in around if re.fullmatch(_UNUSUAL_TAG, each)}
        else:
            around |= {gap.strip() for gap in gaps if not re.search(marker, gap)}
        in_tool_loop = re.findall(_UNUSUAL_TAG, loop.partition(samples.QUESTION)[2])
        cut_at, self.deleted = _edits(source, attempt)
        text = {*around, *in_tool_loop, *re.findall(_PIPED, seen), *cut_at}
        self.markers = frozenset(tokens | {each for each in text if len(each.strip()) > 1})


def _edits(source: str, attempt: Attempt) -> tuple[frozenset[str], frozenset[str]]:
    """The strings at which the template cuts a message short, and those that it deletes."""
    literals = {match[2].replace("\\n", "\n") for match in _QUOTED.finditer(source)}
    # Some look for an end tag only where its start tag is there too.
    trials = {literal: literal for literal in literals}
    trials |= {f"<{end[2:]} {end}": end for end in literals if re.fullmatch(r"</\w+>", end)}
    cut_at, deleted = set[str](), set[str]()
    for chat in (samples.WITH_SYSTEM, samples.PLAIN, samples.tool_loop()):
        variables = samples.TOOLS if chat[-1]["role"] == "tool" else {}
        untouched = attempt(chat, variables)
        shown = [m["content"] for m in chat if m["content"] and m["content"] in untouched]
        for trial, literal in trials.items():
            tried = [
                {**m, "content": m["content"] and f"{m['content']}1{trial}2{m['content']}"}
                for m in chat
            ]
            if not (prompt := attempt(tried, variables)):
                continue
            if any(f"{text}12{text}" in prompt for text in shown):
                (deleted if trial == literal else cut_at).add(literal)
            if any(f"{text}1" not in prompt or f"2{text}" not in prompt for text in shown):
                cut_at.add(literal)
    # What merely contains such a string has the same effect, and needs no entry of its own.
    return _shortest(cut_at), frozenset(deleted)


def _shortest(strings: set[str]) -> frozenset[str]:
    return frozenset(s for s in strings if not any(other in s for other in strings - {s}))


def _between(text: str, start: str, end: str) -> str:
    return text.partition(start)[2].partition(end)[0]
