"""What models write: one sample turn for each call format, and a way to parse turns."""

import json

from worker.coordinator.scheduler.output import Output
from worker.coordinator.service import AffinityKey, JobOptions
from worker.engine.schemas.checker import BoundedChecker
from worker.protocol.to_coordinator import Token
from worker.text.families.family import Family, Markers
from worker.text.families.formats import CALL_FORMATS, harmony
from worker.text.families.written_call import WrittenCall
from worker.text.output.answer import Answer
from worker.text.output.calls import Calls
from worker.text.output.schemas import is_json
from worker.text.output.toolbox import Toolbox
from worker.text.output.turn import turn_parser

SAVE = {
    "name": "save",
    "parameters": {
        "type": "object",
        "properties": {"text": {"type": "string"}, "copies": {"type": "integer"}},
        "required": ["text"],
    },
}
NOW = {"name": "now"}


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _object(name, arguments, key="arguments"):
    return _json({"name": name, key: arguments})


def _tags(arguments, pattern):
    return "".join(pattern.format(*entry) for entry in arguments.items())


def _dsml(arguments):
    pattern = '<｜DSML｜parameter name="{}" string="{}">{}</｜DSML｜parameter>\n'
    return "".join(pattern.format(k, _json(type(v) is str), v) for k, v in arguments.items())


def _gemma(arguments):
    values = {k: f'<|"|>{v}<|"|>' if type(v) is str else v for k, v in arguments.items()}
    return "{" + _tags(values, "{}:{},").rstrip(",") + "}"


# By format, the inside of a block with one call.
_BLOCKS = {
    "hermes": lambda n, a: f"\n{_object(n, a)}\n",
    "llama3": lambda n, a: _object(n, a, "parameters"),
    "mistral-list": lambda n, a: f"[{_object(n, a)}]",
    "granite3": lambda n, a: f"[{_object(n, a)}]",
    "nemotron": lambda n, a: f"[{_object(n, a)}]",
    "cohere": lambda n, a: _json([{"tool_call_id": "0", "tool_name": n, "parameters": a}]),
    "apertus": lambda n, a: _json([{n: a}]),
    "mistral": lambda n, a: f"{n}[ARGS]{_json(a)}",
    "kimi-k2": lambda n, a: (
        f"<|tool_call_begin|>functions.{n}:0<|tool_call_argument_begin|>{_json(a)}<|tool_call_end|>"
    ),
    "deepseek-v3": lambda n, a: (
        f"<｜tool▁call▁begin｜>{n}<｜tool▁sep｜>{_json(a)}<｜tool▁call▁end｜>"
    ),
    "functionary": lambda n, a: f"{n}>{_json(a)}",
    "qwen-xml": lambda n, a: (
        f"\n<function={n}>\n" + _tags(a, "<parameter={}>\n{}\n</parameter>\n") + "</function>\n"
    ),
    "seed-oss": lambda n, a: (
        f"\n<function={n}>\n" + _tags(a, "<parameter={}>{}</parameter>\n") + "</function>\n"
    ),
    "glm": lambda n, a: n + _tags(a, "<arg_key>{}</arg_key><arg_value>{}</arg_value>"),
    "minimax-m2": lambda n, a: (
        f'\n<invoke name="{n}">\n' + _tags(a, '<parameter name="{}">{}</parameter>') + "</invoke>"
    ),
    "dsml": lambda n, a: f'\n<｜DSML｜invoke name="{n}">\n{_dsml(a)}</｜DSML｜invoke>\n',
    "gemma4": lambda n, a: f"call:{n}{_gemma(a)}",
    "pythonic": lambda n, a: f"[{n}({_tags(a, '{}={!r}, ').removesuffix(', ')})]",
    "harmony": lambda n, a: f"{n} <|constrain|>json<|message|>{_json(a)}",
}


def written_call(format_name, name, **arguments):
    call_format = CALL_FORMATS[format_name]
    return call_format.start + _BLOCKS[format_name](name, arguments) + call_format.end


def family_of(format_name):
    if format_name == "harmony":
        return harmony.FAMILY
    answer = Markers("<|START_RESPONSE|>", "<|END_RESPONSE|>") if format_name == "cohere" else None
    return Family(calls=CALL_FORMATS[format_name], answer=answer, wraps_every_answer=bool(answer))


def new_answer(family, functions=(SAVE, NOW), prompt="", stops=None, delivered=()):
    calls = Calls(Toolbox(functions, BoundedChecker()), delivered) if functions else None
    parser = turn_parser(family, family.open_thought(prompt), calls)
    return Answer("id", stops or {}, drops_leading_space=True, parser=parser, calls=calls)


def frames_of(answer, pieces, reason="eos_token"):
    """Asking again for a bad call brings a call of `now`, but only if it has no name."""
    frames = [answer.add(piece, 1) for piece in pieces if not answer.finish_reason]
    frames.append(None if answer.finish_reason else answer.finish(reason))
    while not answer.is_done:
        frames.append(answer.settle(None if answer.calls.bad.name else WrittenCall("now", ["{}"])))
    return list(filter(None, frames))


def resume_of(frames):
    """What a coordinator that got these frames tells the next worker."""
    output = Output(lambda _: None, JobOptions(AffinityKey("", is_under_way=False)))
    for frame in frames:
        output.add(frame)
    return output.as_resume()


def joined(frames):
    """Each call's name and arguments, from its pieces."""
    calls = []
    for piece in (piece for frame in frames for piece in frame.tool_calls):
        if piece.name:
            calls.append((piece.name, ""))
        assert piece.index == len(calls) - 1
        calls[-1] = calls[-1][0], calls[-1][1] + piece.arguments
    return calls


def _value_or_text(arguments):
    return json.loads(arguments) if is_json(arguments) else arguments


def fold(frames):
    """The reasoning, the text and the calls."""
    frames = [frame for frame in frames if isinstance(frame, Token)]
    named = [(name, _value_or_text(arguments)) for name, arguments in joined(frames)]
    return "".join(f.reasoning for f in frames), "".join(f.text for f in frames), named


def parsed(family, output, reason="eos_token", **options):
    """Read one character at a time."""
    return fold(frames_of(new_answer(family, **options), output, reason))
