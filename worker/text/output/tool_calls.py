"""Tells the blocks of calls in an answer from its text.

After an opening marker comes a call, however broken, unless the text only mentions the marker. A
block without its opening marker has to show that it is one, and is held back until it has.
"""

from enum import Enum, auto

import regex

from worker.text.families.block import OVER, SPACE, Block, MalformedError, Reading
from worker.text.families.family import CallFormat
from worker.text.output.calls import HELD_CHARACTERS, Calls

_MAX_FALSE_STARTS = 64  # In one answer. Each makes the parser read some text again.
_STRAY = r"[\s}\]`;,.]|</[^<>\0]{1,32}>"  # After the last call, as one bracket too many is.
_AS_IN_A_SENTENCE = r" \w|[`'\".,:)*]"
_NAME = r"([\w.-]{1,256})"


class _Start(Enum):
    MARKED = auto()
    LIKELY = auto()  # With a tag of the format, or as the whole answer. A known tool proves it.
    POSSIBLE = auto()  # JSON amid text. The closing marker proves it, or else the turn's end.


class ToolCallParser:
    def __init__(self, call_format: CallFormat, calls: Calls) -> None:
        self._format, self._calls, self._toolbox = call_format, calls, calls.toolbox
        self._block = Block(call_format.start, call_format.end, calls.toolbox)
        self._start = _Start.MARKED  # Of the block that is being read,
        self._published = 0  # and how many of its calls `Calls` has.
        self._false_starts = 0
        self._text: list[str] = []
        self._space: list[str] = []  # Dropped if it turns out to stand beside a call.
        self._last_character = ""  # Of the text since the last call, white space aside.
        self._has_bare_head = False  # The block starts just as a model without markers calls.
        self._reading = self._read_answer()

    def feed(self, text: str) -> str:
        """Returns more text."""
        self._block.feed(text)
        next(self._reading, None)
        if self._is_proven():
            self._publish()
        text, self._text = "".join(self._text), []
        return text

    def flush(self, is_cut: bool = False) -> str:
        """`is_cut`: the model did not end its turn itself."""
        if is_cut:
            self._block.cut()
        text = self.feed(OVER)
        return (
            text if self._calls.written or self._toolbox.is_forced else text + "".join(self._space)
        )

    def _read_answer(self) -> Reading[None]:
        block, calls = self._block, self._format
        lead = calls.before_name.strip()
        is_tag = lead.startswith("<")
        if not (is_tag or ('"name"' in lead and (calls.end or calls.bare == "usually"))):
            lead = ""
        first_characters = regex.escape(calls.start[0] + lead[:1])
        lead = regex.escape(lead) if is_tag else _with_any_spacing(lead)

        yield from block.copy_until(r"\S", self._prose)
        bracket = r"[{\[]" if calls.before_name.startswith("[") else r"\{"
        if calls.bare != "never" and (yield from block.peek(bracket)):
            block.restart()
            yield from self._read_block(_Start.MARKED if self._toolbox.is_forced else _Start.LIKELY)
        while not self._calls.is_full:
            yield from block.copy_until(first_characters, self._prose)
            block.restart()
            may_lack_marker = lead and self._false_starts < _MAX_FALSE_STARTS
            if (yield from block.peek(OVER)):
                return
            if (yield from block.take(block.start)):
                yield from self._read_block(_Start.MARKED)
            elif may_lack_marker and (yield from block.peek(lead)):
                yield from self._read_block(_Start.LIKELY if is_tag else _Start.POSSIBLE)
            else:
                self._prose((yield from block.character()))

    def _read_block(self, start: _Start) -> Reading[None]:
        block = self._block
        self._start, self._published = start, 0
        may_be_mention = yield from self._may_be_mention()
        self._has_bare_head = yield from self._is_at_bare_head()
        try:
            yield from block.skip_space()
            yield from self._format.reader(block)
            is_call = yield from self._read_end()
        except MalformedError:
            if start is _Start.MARKED:
                is_call = not may_be_mention or any(call.name for call in block.calls)
            else:
                is_call = start is _Start.LIKELY and self._names_a_tool() and block.call.length > 0
            if is_call:
                yield from self._read_broken_rest()
        if is_call:
            block.close()
            if start is not _Start.MARKED and self._format.bare != "usually":
                block.calls[0].is_mended = True
            self._publish()
            block.restart()
        else:
            self._false_starts += 1
            block.rewind()
            self._prose((yield from block.character()))

    def _may_be_mention(self) -> Reading[bool]:
        if self._toolbox.is_forced or (yield from self._block.peek(SPACE + r"[{\[]")):
            return False
        named = yield from self._block.peek(f"{SPACE}{_NAME}{SPACE}[({{]")
        if named and named[1] in self._toolbox.names and self._last_character != "`":
            return False
        return self._is_amid_line() or bool((yield from self._block.peek(_AS_IN_A_SENTENCE)))

    def _is_amid_line(self) -> bool:
        return bool(self._last_character) and not any("\n" in space for space in self._space)

    def _is_at_bare_head(self) -> Reading[bool]:
        calls = self._format
        if calls.bare != "usually" or (self._is_amid_line() and self._last_character not in ".!"):
            return False
        before, after = map(_with_any_spacing, (calls.before_name, calls.after_name or ""))
        return bool((yield from self._block.peek(before + _NAME + after)))

    def _read_end(self) -> Reading[bool]:
        """Returns whether the block is one of calls, by what follows the last."""
        block, is_proven = self._block, self._is_proven()
        yield from block.skip_space()
        if self._has_bare_head and block.calls[0].name in self._toolbox.names:
            # JSON that is only shown is in a fence, in a sentence, or between two.
            if self._start is _Start.POSSIBLE:
                return bool((yield from block.peek(OVER)))
            is_proven |= bool((yield from block.peek(r"\p{Lu}")))
        if (yield from block.take(rf"(?!{block.end})(?:{_STRAY}){{1,16}}?(?={block.end})")):
            block.mend()
        if self._format.end and (yield from block.take(regex.escape(self._format.end))):
            return True
        if (yield from block.peek(f"{OVER}|{block.start}")):
            if self._format.end and not (yield from block.peek(OVER)):
                block.mend()
            is_like_a_call = self._has_bare_head or self._names_a_tool()
            return is_proven or (self._start is _Start.LIKELY and is_like_a_call)
        if not is_proven:
            return False
        yield from block.expect(r"(?=\p{L})")  # The model goes on with a sentence.
        block.mend()
        return True

    def _read_broken_rest(self) -> Reading[None]:
        block = self._block
        if not (block.calls and block.call.is_open):
            block.begin()
        block.call.is_broken = True
        yield from block.copy_to_end(block.call.write)
        if self._format.end:
            yield from block.take(regex.escape(self._format.end))

    def _names_a_tool(self) -> bool:
        """Where markers are not usual, any name with arguments is a call, and no JSON answer."""
        if not (self._block.calls and (call := self._block.calls[0]).name):
            return False
        is_usual = self._format.bare == "usually" and call.length > len("{}")
        return is_usual or call.name in self._toolbox.names

    def _is_proven(self) -> bool:
        if self._start is not _Start.LIKELY:
            return self._start is _Start.MARKED
        return self._names_a_tool() and self._block.calls[0].length > HELD_CHARACTERS

    def _publish(self) -> None:
        """A marked block without a name may yet turn out to be a mention."""
        for call in self._block.calls[self._published :]:
            if call.name or (not call.is_open and (self._published or call.is_broken)):
                self._calls.add(call)
                self._published += 1
                self._space, self._last_character = [], ""

    def _prose(self, text: str) -> None:
        if not (prose := text.rstrip()):
            self._space.append(text)
        elif self._toolbox.is_forced:
            self._calls.is_over = True
        else:
            self._text += [*self._space, prose]
            self._space, self._last_character = [text[len(prose) :]], prose[-1]


def _with_any_spacing(json_text: str) -> str:
    """A pattern for this piece of JSON, be it compact or indented."""
    return SPACE.join(map(regex.escape, regex.findall(r'"\w+"|\S', json_text)))
