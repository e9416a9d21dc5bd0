"""Each argument is text between tags: `<function=f><parameter=x>1</parameter></function>`."""

import json
from dataclasses import dataclass

from worker.text.families.block import OVER, SPACE, Block, MalformedError, Reading, Schemas, Write
from worker.text.families.family import CallFormat
from worker.text.families.literals import as_json, escaping

_NAME, _KEY = r'(?P<name>[^\s<>"\0]{1,256})', r'(?P<key>[^\n<>"\0]{1,256})'
_SHORT = 64  # A longer value is no number and no keyword, so its type is known before its end.


@dataclass(frozen=True)
class _Reader:
    """Each pair is an opening and a closing pattern.

    A value may hold a closing tag: one counts only where what may follow it does.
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
            while opened := (yield from block.take(SPACE + self.argument[0])):
                block.call.write(f"{', ' if keys else '{'}{as_json(opened['key'])}: ")
                keys.add(opened["key"])
                value = _Value(block, opened["key"], opened.groupdict().get("string"))
                yield from self._copy_value(block, value.add, keys)
                value.end()
            if not (end and (yield from block.take(SPACE + end))):
                yield from block.expect(f"{SPACE}(?={block.end})")
                block.call.is_mended |= bool(end)
            block.call.write("}" if keys else "{}")
            block.close()
            if not (end and (yield from block.peek(SPACE + start))):
                return

    def _copy_value(self, block: Block, write: Write, keys: set[str]) -> Reading[None]:
        (next_call, call_end), (opening, closing) = self.call, self.argument
        margin = r"\n?" if self.has_own_lines else ""
        last = f"{block.end}{SPACE}(?:{OVER}|{block.start})"  # The end of a block, surely.
        if call_end:
            last = f"(?:{call_end}{SPACE}(?:{next_call}|{block.end})|{last})"
        if self.has_own_lines:
            yield from block.take(r"\n")
        while True:
            yield from block.copy_until(r"<\n", write)
            if (
                yield from block.take(
                    f"{margin}{closing}(?={SPACE}(?:{opening}|{last}|{block.end}))"
                )
            ):
                return
            following = yield from block.peek(rf"(\n?)(?:{opening}|{last})")
            if following and _ends_value(block, following["key"], keys, bool(following[1])):
                yield from block.take(r"\n")
                block.mend()
                return
            write((yield from block.character()))


def _ends_value(block: Block, key: str | None, keys: set[str], starts_line: bool) -> bool:
    """Whether the model forgot to close a value before this key, or before the end of the call."""
    if key is None:
        return True
    declared = block.schemas.keys_of(block.call.name) if block.schemas else ()
    return key not in keys and (key in declared if declared else starts_line)


class _Value:
    """A string is passed on as it comes. Any other type waits for the value's end."""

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
