import math

import msgspec
import pytest

from worker.protocol import codec

ANY = msgspec.json.Decoder()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (rb"plain", "plain"),
        (rb"\ud83d\ude00", "😀"),
        (rb"a\uD83D", "a\ufffd"),
        (rb"\ude00\ud83d", "\ufffd\ufffd"),
        (rb"\\ud83d", r"\ud83d"),
        (b"\xff", "\ufffd"),
    ],
)
def test_what_only_python_writes_is_read(written, meant):
    number, text = codec.decode(b'[NaN, "%b"]' % written, ANY)
    assert math.isnan(number)
    assert text == meant


def test_a_lone_surrogate_in_a_string_is_replaced():
    assert codec.decode('["\ud83d"]', ANY) == ["\ufffd"]
