"""Says how a reply differs from the expected answer."""

import dataclasses

KINDS = ("lost", "duplicated", "altered")
EXCUSED = ("cut off", "refused")  # With the client's own coordinator, or for want of Redis.


def judge(expected, reply):
    """One of KINDS, or None if the reply is exactly right."""
    received = reply.answer
    if reply.error:
        return "lost"
    if expected.completion_tokens is None:
        received = dataclasses.replace(received, completion_tokens=None)
    if received == expected:
        return None
    for wanted, got in zip(_texts(expected), _texts(received), strict=True):
        if wanted != got:
            return _difference(wanted, got)
    return "altered"


def is_a_beginning(expected, reply):
    return all(map(str.startswith, _texts(expected), _texts(reply.answer)))


def _texts(answer):
    calls = "".join(name + arguments for name, arguments in answer.tool_calls)
    return answer.reasoning, answer.content, calls


def _difference(wanted, got):
    start = _shared(wanted, got)
    end = _shared(wanted[start:][::-1], got[start:][::-1])
    missing, extra = wanted[start : len(wanted) - end], got[start : len(got) - end]
    if not extra:
        return "lost"
    return "duplicated" if not missing and extra in wanted else "altered"


def _shared(one, other):
    """The length of their common beginning."""
    shorter = min(len(one), len(other))
    return next((index for index in range(shorter) if one[index] != other[index]), shorter)
