"""Finds a model's family: its template writes sample turns, and what reads them back is right."""

import dataclasses
import json
import re
from collections.abc import Iterator

from worker.text.families.family import THINK, Call, CallFormat, Family, Markers
from worker.text.families.formats import CALL_FORMATS, harmony
from worker.text.families.sample_turns import ANSWER, RESULT, THOUGHT, TOOL, Render, SampleTurns
from worker.text.families.shipped import ResponseTemplate
from worker.text.vocabulary import Vocabulary

OUTPUT_FORMATS = (*CALL_FORMATS, "none")

# For templates that never write a thought, but whose text or tokenizer has these markers.
_KNOWN_THOUGHTS = [
    Markers("<|channel>thought", "<channel|>"),
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),
    Markers("<|inner_prefix|>", "<|inner_suffix|>"),
    Markers("◁think▷", "◁/think▷"),
    Markers("Here is my thought process:", "Here is my response:"),
    Markers("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
]
_THOUGHT_TAG = re.compile(r"([<\[]\|?)([\w:]*(?:think|thought|reason)\w*\|?[>\]])", re.IGNORECASE)
# What a template's instructions may ask a model to put around the answer after a thought.
_KNOWN_WRAPPERS = [Markers("<response>", "</response>"), Markers("", "[END FINAL RESPONSE]")]

# The first shows whether a format keeps white space. Not every template can write it.
_SAMPLE_CALLS = [Call(TOOL, {"count": 3, "text": text}) for text in ("\n 7 \n", "word")]


def find_family(
    render: Render | None,
    source: str,
    vocabulary: Vocabulary,
    response_template: object = None,
    name: str | None = None,
) -> Family:
    """`render` is None without a template. `name` overrides the call format. Raises ValueError."""
    if name is not None and name not in OUTPUT_FORMATS:
        raise ValueError(f"{name} is not one of {', '.join(OUTPUT_FORMATS)}")
    detector = _Detector(render or (lambda *_: ""), source, vocabulary, response_template)
    if name == "harmony" or (name is None and detector.has_channels()):
        return dataclasses.replace(harmony.FAMILY, found_by="set" if name else "round trip")
    family = detector.without_calls()
    if name is not None:
        return dataclasses.replace(family, calls=CALL_FORMATS.get(name), found_by="set")
    return detector.with_calls(family) if render else family


class _Detector:
    def __init__(
        self, render: Render, source: str, vocabulary: Vocabulary, response_template: object
    ) -> None:
        self._source = source
        self._tokens = set(vocabulary.added.values())
        self._special = set(vocabulary.special.values())
        self._eos = {vocabulary.added.get(id_) for id_ in vocabulary.eos_ids}
        self._shipped = ResponseTemplate(response_template)
        self._samples = SampleTurns(render, (token for token in self._tokens if token in source))
        self._header, _, self._after_answer = self._samples.answer.partition(ANSWER)

    def has_channels(self) -> bool:
        return self._header.endswith(harmony.ANSWER.start)

    def without_calls(self) -> Family:
        written, after_thought = self._written_thought()
        found = [self._shipped.thought(), written, *self._mentioned_thoughts(), THINK]
        thoughts = tuple(dict.fromkeys(filter(None, found)))
        answer = self._written_wrapper(thoughts) or self._shipped.answer()
        if written and after_thought:  # More than one marker may part a thought from its answer.
            end = after_thought.strip().removesuffix(answer.start.strip() if answer else "").strip()
            thoughts = tuple(t._replace(end=end or t.end) if t is written else t for t in thoughts)
        if answer is None:
            asked_for = (pair for pair in _KNOWN_WRAPPERS if "".join(pair) in self._source)
            return Family(thoughts, next(asked_for, None))
        ends = self._end_token(self._after_answer.lstrip().removeprefix(answer.end))
        return Family(thoughts, answer, wraps_every_answer=True, ends=ends)

    def with_calls(self, family: Family) -> Family:
        shipped, shows_calls = self._shipped.calls(), False
        for call in _SAMPLE_CALLS:
            turn, two_calls = (
                self._turn(self._samples.with_calls(call, n), family) for n in (1, 2)
            )
            shows_calls |= bool(turn)
            for candidate in self._candidates(turn, shipped):
                if not (found := self._read_back(candidate, turn, [call])):
                    continue
                if candidate.name in CALL_FORMATS or self._reads_both(candidate, two_calls, call):
                    block, rest = found
                    return dataclasses.replace(
                        family,
                        calls=self._with_tokens_of(block, _with_opening_of(block, candidate, call)),
                        ends=tuple(dict.fromkeys(family.ends + self._end_token(rest))),
                        found_by="round trip",
                    )
        if shipped:
            shipped = self._with_tokens_of(self._shipped.calls_as_text(), shipped)
            return dataclasses.replace(family, calls=shipped, found_by="response_template")
        if not shows_calls and (marked := self._format_of_markers()):
            return dataclasses.replace(family, calls=marked, found_by="markers")
        return dataclasses.replace(family, found_by="no format fits")

    def _written_thought(self) -> tuple[Markers | None, str]:
        """The markers around a sample thought, and all that stands between it and the answer."""
        before, _, after = self._samples.with_thought().partition(THOUGHT)
        between = after.partition(ANSWER)[0]
        if ANSWER not in after or TOOL in between:
            between = ""
        marker = self._samples.marker.match(after.lstrip())
        if not (end := marker[0] if marker else between.strip()):
            return None, ""
        start = self._samples.beyond(before, self._header).strip()
        if not start:  # Every turn opens a thought, or only the generation prompt does.
            last = "".join(self._samples.marker.findall(before)[-1:])
            opened = self._samples.beyond(self._samples.prompt, before).strip()
            start = opened or (last if _are_a_pair(last, end) else "")
        return (Markers(start, end), between) if start else (None, "")

    def _mentioned_thoughts(self) -> Iterator[Markers]:
        text = "\n".join([self._source, *sorted(self._tokens)])
        for bracket, rest in dict.fromkeys(_THOUGHT_TAG.findall(text)):
            if f"{bracket}/{rest}" in text:
                yield Markers(bracket + rest, f"{bracket}/{rest}")
        yield from (pair for pair in _KNOWN_THOUGHTS if pair.end in text)

    def _written_wrapper(self, thoughts: tuple[Markers, ...]) -> Markers | None:
        """What an answer has around it that the generation prompt does not write."""
        prompt = _without(self._samples.prompt, thoughts).rstrip()
        header = _without(self._header, thoughts)
        start = header.removeprefix(prompt).lstrip() if header.startswith(prompt) else ""
        has_generation_prompt = prompt.strip() not in ("", self._after_answer.strip())
        if not (start and has_generation_prompt and ANSWER in self._samples.answer):
            return None
        end = self._samples.marker.match(self._after_answer.lstrip())
        return Markers(start, end[0] if end and _are_a_pair(start, end[0]) else "")

    def _candidates(self, turn: str, shipped: CallFormat | None) -> Iterator[CallFormat]:
        """The known formats, and then each one's syntax inside the template's own markers."""
        known = [*CALL_FORMATS.values(), *filter(None, [shipped])]
        yield from (each for each in known if turn.startswith(each.start))
        if turn.startswith(("{", "[")):  # Calls without any markers.
            yield CALL_FORMATS["llama3"]
            yield dataclasses.replace(CALL_FORMATS["pythonic"], end="", bare="usually")
        markers = self._samples.marker.findall(turn.partition(RESULT)[0])
        if not (markers and turn.startswith(start := markers[0])):
            return
        inner = [marker for marker in reversed(markers[1:]) if not self._ends_turn(marker)]
        for end in [*sorted(dict.fromkeys(inner), key=lambda m: not _are_a_pair(start, m)), ""]:
            for each in CALL_FORMATS.values():
                name = f"{each.name} in {start}"
                yield dataclasses.replace(each, name=name, start=start, end=end, bare="never")

    def _turn(self, sample: str, family: Family) -> str:
        """What the model would write, without an empty thought."""
        return _without(self._samples.beyond(sample, self._header), family.thoughts).lstrip()

    def _read_back(self, calls: CallFormat, turn: str, made: list[Call]) -> tuple[str, str] | None:
        """The block in which the format reads these calls, and what follows it."""
        turn = turn.removeprefix(calls.start)
        cuts = [marker.start() for marker in self._samples.marker.finditer(turn)]
        for cut in [*cuts, len(turn)]:
            block, rest = turn[:cut], turn[cut:]
            if rest.startswith(calls.end) and _reads(calls, block, made):
                return block, rest.removeprefix(calls.end)
        return None

    def _reads_both(self, calls: CallFormat, turn: str, call: Call) -> bool:
        """A format that was put together from one call may not know what stands between two."""
        if turn.count(TOOL) < 2 or self._read_back(calls, turn, [call, call]):
            return True
        _, rest = self._read_back(calls, turn, [call]) or ("", "")
        after = self._samples.marker.match(rest.lstrip())
        has_next_block = bool(calls.end) and rest.lstrip().startswith(calls.start)
        return has_next_block or bool(after and self._ends_turn(after[0]))

    def _with_tokens_of(self, block: str, calls: CallFormat) -> CallFormat:
        """Whichever parts of a block are special tokens in this model, the parser has to see."""
        tokens = sorted(t for t in self._special if t in block and not self._ends_turn(t))
        inner = tuple(dict.fromkeys([*calls.inner_markers, *tokens]))
        return dataclasses.replace(calls, inner_markers=inner)

    def _format_of_markers(self) -> CallFormat | None:
        """Among the formats whose markers the model has, the one that it shows most signs of."""

        def signs(calls: CallFormat) -> tuple[bool, float]:
            inner = [*calls.inner_markers, calls.before_name.strip()]
            is_json = calls.has_json_arguments and not calls.inner_markers
            return calls.start in self._source, sum(map(self._has, inner)) - (not is_json) / 2

        fitting = [c for c in CALL_FORMATS.values() if self._has(c.start) and c.name != "harmony"]
        return max(fitting, key=signs, default=None)

    def _has(self, marker: str) -> bool:
        return bool(marker) and (marker in self._tokens or marker in self._source)

    def _ends_turn(self, marker: str) -> bool:
        return marker in self._eos or marker in self._after_answer

    def _end_token(self, text: str) -> tuple[str, ...]:
        """The control token that the text starts with. Not every tokenizer flags it as special."""
        marker = self._samples.marker.match(text.lstrip())
        token = marker[0] if marker else ""
        is_control = token in self._special or (token in self._tokens and not token.isalnum())
        return (token,) if is_control else ()


def _reads(calls: CallFormat, block: str, made: list[Call]) -> bool:
    if calls.has_text_values:
        made = [Call(name, {key: str(v) for key, v in values.items()}) for name, values in made]
    try:
        return calls.read(block) == made
    except ValueError:
        return False


def _with_opening_of(block: str, calls: CallFormat, call: Call) -> CallFormat:
    before_name, _, rest = block.partition(call.name)
    after_name, is_json, _ = rest.partition(json.dumps(call.arguments))
    if not is_json:
        return dataclasses.replace(calls, before_name=before_name)
    return dataclasses.replace(
        calls, before_name=before_name, after_name=after_name, has_json_arguments=True
    )


def _without(text: str, thoughts: tuple[Markers, ...]) -> str:
    """Takes out empty thoughts, and their lone markers."""
    markers = "|".join(re.escape(marker) for pair in thoughts for marker in pair)
    return re.sub(rf"(?:{markers})\s*", "", text)


def _are_a_pair(start: str, end: str) -> bool:
    """Such as <|START_RESPONSE|> and <|END_RESPONSE|>: they share a word."""
    words = [set(re.findall("[a-z]{4,}", marker.lower())) for marker in (start, end)]
    return start != end and bool(words[0] & words[1])
