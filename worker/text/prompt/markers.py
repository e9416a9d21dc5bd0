"""Keeps role markers and special tokens in people's text from being read as such."""

import re
import sys
from _thread import RLock  # Unlike `threading`'s, gevent leaves it a lock for real threads.
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import msgspec
from cachetools import FIFOCache

from worker.protocol.job import GenerateJob
from worker.text.vocabulary import ZERO_WIDTH_SPACE, any_of

_IMAGE_LINK = "![]("
_CACHE_BYTES = 2**24
_WORTH_CACHING_CHARACTERS = 256

# For a model whose tokenizer is unknown: the turn boundaries of the common families.
WELL_KNOWN_MARKERS = frozenset(
    """
    <|im_start|> <|im_end|> <|im_sep|> <|im_system|> <|im_user|> <|im_assistant|> <|im_middle|>
    <|endoftext|> <|begin_of_text|> <|end_of_text|> <|startoftext|> <s> </s> <bos> <eos>
    <|system|> <|user|> <|prompter|> <|assistant|> <|tool|> <|observation|> <|end|>
    <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>
    <|header_start|> <|header_end|> <|eot|> <|eom|> <|start_of_role|> <|end_of_role|>
    <|start|> <|message|> <|channel|> <|return|> <|call|> <|constrain|>
    <start_of_turn> <end_of_turn> <|turn> <turn|> <|tool_response> <tool_response|>
    [INST] [/INST] <<SYS>> <</SYS>> [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CALLS]
    [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
    <｜begin▁of▁sentence｜> <｜end▁of▁sentence｜> <｜User｜> <｜Assistant｜>
    <|START_OF_TURN_TOKEN|> <|END_OF_TURN_TOKEN|> <|SYSTEM_TOKEN|> <|USER_TOKEN|> <|CHATBOT_TOKEN|>
    ]~b] [e~[ <tool_response> </tool_response> <end_of_utterance>
    """.split()  # noqa: SIM905
)


def wedged(marker: str) -> str:
    return marker[0] + ZERO_WIDTH_SPACE + marker[1:]


def without_image_links(text: str) -> str:
    """TGI with a vision model fetches the URL of each `![](URL)` that it finds in a prompt."""
    return text.replace(_IMAGE_LINK, wedged(_IMAGE_LINK))


class Defuser:
    """Breaks each marker with a zero-width space after its first character.

    Nothing is deleted, so nested markers cannot close up into new ones. Text without markers is
    returned as it is.
    """

    def __init__(
        self,
        markers: Iterable[str],
        normalize: Callable[[str], str] | None = None,
        deleted: Collection[str] = (),
    ) -> None:
        """`normalize` is the tokenizer's; `deleted` is what the template takes out of a text."""
        markers = set(filter(str.strip, markers))
        rests = defaultdict(list)
        for marker in markers:
            rests[marker[0]].append(marker[1:])
        self._one_character_markers = {first for first in rests if "" in rests[first]}
        # Only the first character is consumed, so that markers may overlap.
        starts = (f"{re.escape(first)}(?={any_of(rests[first])})" for first in rests)
        self._marker_start = re.compile("|".join(starts) or "(?!)")
        self._restorable = markers | {_IMAGE_LINK}
        all_rests = any_of(marker[1:] for marker in markers if marker[1:])
        self._wedged_marker = re.compile(f"(.){ZERO_WIDTH_SPACE}(?=({all_rests}))", re.DOTALL)
        self._normalize = normalize
        self._half_marker = None
        if deleted:
            halves = {each[:n] for each in (*markers, *deleted) for n in range(1, len(each))}
            self._half_marker = re.compile(f"(?:{any_of(halves)})(?={any_of(deleted)})")
        self._harmless: FIFOCache[str, str] = FIFOCache(_CACHE_BYTES, sys.getsizeof)
        self._lock = RLock()

    def text(self, text: str) -> str:
        if len(text) < _WORTH_CACHING_CHARACTERS:
            return self._defused(text)
        with self._lock:
            if text in self._harmless:
                return text
        defused = self._defused(text)
        if defused == text and sys.getsizeof(text) <= _CACHE_BYTES // 2:
            with self._lock:
                self._harmless.setdefault(text, text)
        return defused

    def tree(self, value: Any, limit: int = sys.maxsize) -> Any:
        """Defuse every string in a JSON value, keys included.

        `limit` is the length of a prompt that cannot fit. A longer string is cut to where it is
        still too long, also for a template that trims it: defusing megabytes holds the GIL.
        """
        if isinstance(value, str):
            if len(value) > limit and len(trimmed := value.strip()) > limit:
                value = trimmed[:limit] + "…"
            return self.text(value)
        if isinstance(value, list):
            return [self.tree(item, limit) for item in value]
        if isinstance(value, dict):
            return {self.tree(key, limit): self.tree(item, limit) for key, item in value.items()}
        return value

    def defused_in(self, shown: str | GenerateJob, job: GenerateJob) -> set[str]:
        """The markers that the model is `shown` defused, unless the job itself had them only so."""
        found = set()
        for text in _strings(shown) if not job.is_raw else ():
            if _IMAGE_LINK in text:
                found.add(_IMAGE_LINK)
            if ZERO_WIDTH_SPACE in text:
                found.update(map("".join, self._wedged_marker.findall(text)))
        given = list(_strings(job)) if found else []
        return {
            marker
            for marker in found & self._restorable
            if any(marker in text for text in given)
            or not any(wedged(marker) in text for text in given)
        }

    def _defused(self, text: str) -> str:
        text = self._break(text, ZERO_WIDTH_SPACE)
        # Some tokenizers fold look-alikes or drop invisible characters before they match markers.
        normalized = self._normalize(text) if self._normalize else text
        if normalized != text and self._marker_start.search(normalized):
            return self._break(normalized, " ")
        return text

    def _break(self, text: str, wedge: str) -> str:
        def broken(start: re.Match[str]) -> str:
            return "\ufffd" if start[0] in self._one_character_markers else start[0] + wedge

        if self._half_marker:
            # Or a template that deletes "/think" would make a marker of "<|im/think_end|>".
            text = self._half_marker.sub(lambda half: half[0] + wedge, text)
        return self._marker_start.sub(broken, text)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, msgspec.Struct):
        yield from _strings(msgspec.structs.astuple(value))
    elif isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _strings(item)
