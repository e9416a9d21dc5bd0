"""Each argument is text between tags: `<function=f><parameter=x>1</parameter></function>`."""

import functools
import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from worker.text.families.block import OVER, SPACE, Block, MalformedError, Reading, Schemas, Write
from worker.text.families.family import CallFormat
from worker.text.families.literals import Literals, as_json, escaping

_NAME, _KEY = r'(?P<name>[^\s<>"\0]{1,256})', r'(?P<key>[^\n<>"\0]{1,256})'
_SHORT = 64  # A longer value is no number and no keyword, so its type is known before its end.
_LOOK_AHEAD = 1024  # Characters from one tag to the next, which are held back meanwhile.
_ANY_PARAMETER = f'<parameter(?: name)?="?{_KEY}"?>'  # Models mix up the formats' spellings.
_JSON_START = rf'(?:{SPACE}[\[{{]){{1,8}}{SPACE}["\d]'


@dataclass(frozen=True)
class _Reader:
    """Each pair is an opening and a closing pattern.

    A value may hold tags: a closing one counts only where what may follow it does.
    """

    call: tuple[str, str]
    argument: tuple[str, str]
    has_own_lines: bool = False  # A line break on either side of a value is not a part of it.

    def __call__(self, block: Block) -> Reading[None]:
        start, end = self.call
        while True:
            block.begin()
            block.name((yield from block.expect(SPACE + start))["name"])
            keys: set[str] = set()
            while opened := (yield from self._open_argument(block)):
                block.call.write(f"{', ' if keys else '{'}{as_json(opened['key'])}: ")
                keys.add(opened["key"])
                value = _Value(block, opened["key"], opened.groupdict().get("string"))
                if (yield from block.peek(_JSON_START)) and value.takes_json():
                    yield from Literals(block).value(block.call.write)
                    if not (yield from block.take(SPACE + self.argument[1])):
                        block.mend()
                else:
                    yield from self._copy_value(block, value.add, keys)
                    value.end()
            if not (end and (yield from block.take(SPACE + end))):
                yield from block.expect(f"{SPACE}(?={block.end}|{block.start})")
                block.call.is_mended |= bool(end)
            block.call.write("}" if keys else "{}")
            block.close()
            if not (end and (yield from block.peek(SPACE + start))):
                return

    def _open_argument(self, block: Block) -> Reading[Any]:
        if (yield from block.take(f"{SPACE}[,;](?={SPACE}<)")):
            block.mend()
        if opened := (yield from block.take(SPACE + self.argument[0])):
            return opened
        opened = yield from block.peek(SPACE + _ANY_PARAMETER)
        if not (opened and opened["key"] in _declared_keys(block)):
            return None
        block.mend()
        return (yield from block.take(SPACE + _ANY_PARAMETER))

    def _copy_value(self, block: Block, write: Write, keys: set[str]) -> Reading[None]:
        tags = _value_patterns(self, block.start, block.end)
        holds_tags = False  # If so, only a closing tag can say where the value ends.
        if self.has_own_lines:
            yield from block.take(r"\n")
        while True:
            yield from block.copy_until(r"<\n", write)
            if not (yield from block.peek(r"\n?[<\0]")):
                write((yield from block.character()))
                continue
            if (yield from block.take(tags.end)):
                return
            if not holds_tags and (yield from block.take(tags.likely_end)):
                return
            if quoted := (yield from block.take(tags.quoted_arguments)):
                write(quoted[0])
                holds_tags = True
                continue
            if unfinished := (yield from block.take(tags.unfinished_call)):
                write(unfinished[0])
                holds_tags = True
                continue
            if (yield from block.peek(tags.call)):
                while not (end := (yield from block.take(self.call[1] or tags.block_end))):
                    write((yield from block.character()))
                    yield from block.copy_until("<", write)
                write(end[0])
                holds_tags = True
                continue
            following = yield from block.peek(tags.after_unclosed)
            if following and _ends_value(block, following, keys, holds_tags):
                yield from block.take(r"\n")
                block.mend()
                return
            holds_tags |= bool((yield from block.peek(tags.argument_tag)))
            write((yield from block.character()))


class _ValuePatterns(NamedTuple):
    end: str
    likely_end: str  # Before an argument's tag that is misspelt, or that an XML file has too.
    quoted_arguments: str  # Whole ones, followed by what follows no real argument.
    call: str  # The start of one. In a value, it is an example.
    unfinished_call: str  # The same, if the only end that follows is the real call's.
    block_end: str
    after_unclosed: str
    argument_tag: str


@functools.lru_cache(64)
def _value_patterns(reader: _Reader, block_start: str, block_end: str) -> _ValuePatterns:
    (call_start, call_end), (opening, closing) = reader.call, reader.argument
    stem = regex.split("[ =>]", opening)[0] + "[ =>]"
    plain = f"(?:(?!{stem}|{closing})[^{OVER}]){{0,{_LOOK_AHEAD}}}?"
    call = f"{call_start}{SPACE}(?:{opening}|{call_end or block_end})"
    last = f"{block_end}{SPACE}(?:{OVER}|{block_start})"  # The end of a block, surely.
    if call_end:
        last = f"(?:{call_end}{SPACE}(?:{call_start}|{block_end})|{last})"
    else:
        call = block_start + SPACE + call
    closed = rf"\n?{closing}" if reader.has_own_lines else closing
    closed_block = f"{opening}|{last}|{block_end}"
    open_block = f"{call_end}{plain}(?:{OVER}|{call})"
    argument = opening + plain + closing
    own_tag = "|".join(filter(None, (stem, call_end, block_end, block_start)))
    other_text = rf"(?!{own_tag})(?:[^\s<,;]|<[^<>\0]{{1,256}}>)"
    written_end = f"(?!{OVER}){block_end}"
    inside = f"(?:(?!{call_end or block_end})[^{OVER}]){{0,{_LOOK_AHEAD}}}"
    rest = f"{inside}{call_end}{SPACE}{written_end}{SPACE}"
    return _ValuePatterns(
        end=f"{closed}(?={SPACE}(?:[,;]{SPACE})?(?:{closed_block})|{SPACE}{open_block})",
        likely_end=f"{closed}(?={SPACE}{stem})",
        quoted_arguments=rf"\n?{argument}(?:{SPACE}{argument}){{0,16}}(?={SPACE}{other_text})",
        call=call,
        unfinished_call=f"{call}(?={rest}(?:{block_start}{rest}){{0,8}}{OVER})",
        block_end=written_end,
        after_unclosed=rf"(?P<new_line>\n?)(?:{opening}|{last})",
        argument_tag=f"{stem}|{closing}",
    )


def _ends_value(block: Block, following: Any, keys: set[str], holds_tags: bool) -> bool:
    """Whether the model forgot to close a value before this key, or before the end of the call."""
    if (key := following["key"]) is None:
        return not holds_tags
    if declared := _declared_keys(block):
        if key not in declared or (key in keys and not following["new_line"]):
            return False
    elif not following["new_line"]:
        return False
    if holds_tags or key in keys:
        raise MalformedError("a tag that may or may not be a part of the value")
    return True


def _declared_keys(block: Block) -> Collection[str]:
    return block.schemas.keys_of(block.call.name) if block.schemas else ()


class _Value:
    """Text that stays a string is passed on as it comes. Any other waits for the value's end."""

    def __init__(self, block: Block, key: str, is_string: str | None) -> None:
        """`is_string` is what the tag itself says, in a format where it does."""
        self._call, self._key, self._is_string = block.call, key, is_string
        self._schemas: Schemas | None = block.schemas
        self._held: list[str] = []
        self._length = 0
        self._is_flowing = False

    def add(self, text: str) -> None:
        was_short, self._length = self._length <= _SHORT, self._length + len(text)
        self._held.append(text)
        if was_short and self._length > _SHORT and self._stays_text():
            self._is_flowing = True
            self._call.write('"')
        if self._is_flowing:
            escaping(self._call.write)("".join(self._held))
            self._held = []

    def end(self) -> None:
        self._call.write('"' if self._is_flowing else as_json(self._typed("".join(self._held))))

    def takes_json(self) -> bool:
        """Whether it has to be an array or an object, as only then is Python's syntax read."""
        if self._is_string:
            return self._is_string == "false"
        return any(self._typed(sample) != sample for sample in ("['']", "{'': 0}"))

    def _stays_text(self) -> bool:
        return all(self._typed(sample) == sample for sample in ("[]", "{}"))

    def _typed(self, text: str) -> object:
        if self._is_string == "false":
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                raise MalformedError("not JSON") from None
        if self._is_string or self._schemas is None:
            return text
        return self._schemas.typed(self._call.name, self._key, text)


_FUNCTION = f"<function={_NAME}>", "</function>"
_QWEN = CallFormat(
    "qwen-xml",
    "<tool_call>",
    "</tool_call>",
    _Reader(_FUNCTION, (f"<parameter={_KEY}>", "</parameter>"), has_own_lines=True),
    before_name="\n<function=",
    after_name=">\n",
    has_text_values=True,
)
_SEED = CallFormat(
    "seed-oss",
    "<seed:tool_call>",
    "</seed:tool_call>",
    _Reader(_FUNCTION, (f"<parameter={_KEY}>", "</parameter>")),
    before_name="\n<function=",
    after_name=">\n",
    has_text_values=True,
)
_GLM = CallFormat(
    "glm",
    "<tool_call>",
    "</tool_call>",
    _Reader(
        (rf"{_NAME}(?={SPACE}[<\0])", ""),
        (rf"<arg_key>{_KEY}</arg_key>\s*<arg_value>", "</arg_value>"),
    ),
    before_name="",
    after_name="",
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    has_text_values=True,
)
_MINIMAX = CallFormat(
    "minimax-m2",
    "<minimax:tool_call>",
    "</minimax:tool_call>",
    _Reader(
        (f'<invoke name="{_NAME}">', "</invoke>"), (f'<parameter name="{_KEY}">', "</parameter>")
    ),
    before_name='\n<invoke name="',
    after_name='">\n',
    has_text_values=True,
)
_DSML = CallFormat(
    "dsml",
    "<｜DSML｜function_calls>",
    "</｜DSML｜function_calls>",
    _Reader(
        (f'<｜DSML｜invoke name="{_NAME}">', "</｜DSML｜invoke>"),
        (rf'<｜DSML｜parameter name="{_KEY}" string="(?P<string>\w+)">', "</｜DSML｜parameter>"),
    ),
    before_name='\n<｜DSML｜invoke name="',
    after_name='">\n',
)

FORMATS = [_QWEN, _SEED, _GLM, _MINIMAX, _DSML]
