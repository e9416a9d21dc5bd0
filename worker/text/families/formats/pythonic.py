"""A Python list of calls: `<|tool_call_start|>[f(x=1), g()]<|tool_call_end|>`."""

from worker.text.families.block import SPACE, Block, Reading
from worker.text.families.family import CallFormat
from worker.text.families.literals import Literals, as_json

_NAME = r"([\w.-]{1,256})"


def _read(block: Block) -> Reading[None]:
    literals = Literals(block, "python")

    def argument() -> Reading[None]:
        key = yield from block.expect(f"{_NAME}{SPACE}=")
        block.call.write(f"{as_json(key[1])}: ")
        yield from literals.value(block.call.write)

    is_list = yield from block.take(r"\[")
    while True:
        block.begin()
        block.name((yield from block.expect(rf"{SPACE}{_NAME}\("))[1])
        yield from literals.members(r"\)", argument, block.call.write, "{}")
        if not (yield from block.take(rf"{SPACE},(?={SPACE}\w)")):
            break
    if is_list:
        yield from block.expect(rf"{SPACE},?{SPACE}\]")


FORMATS = [CallFormat("pythonic", "<|tool_call_start|>", "<|tool_call_end|>", _read, "[", "(")]
