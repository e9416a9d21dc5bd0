from hypothesis import given
from hypothesis import strategies as st

from tests.support.splits import split
from worker.text.output.stop_matcher import StopMatcher

ALPHABET = "ab]^🙂"
TEXTS = st.text(ALPHABET, max_size=20)
STOPS = st.lists(st.text(ALPHABET, min_size=1, max_size=4), max_size=4)


def run(stops, pieces):
    matcher, released = StopMatcher(stops), ""
    for piece in pieces:
        released += matcher.feed(piece)
        if matcher.matched:
            break
    return released, matcher


def by_definition(stops, text):
    for end in range(len(text) + 1):
        if complete := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(complete, key=len)
            return text[: end - len(stop)], stop
    return text, None


@given(STOPS, TEXTS, st.data())
def test_any_split_gives_the_text_before_the_first_complete_stop(stops, text, data):
    released, matcher = run(stops, data.draw(split(text)))
    assert (released + matcher.flush(), matcher.matched) == by_definition(stops, text)


@given(STOPS, TEXTS, st.data())
def test_exactly_what_could_become_a_stop_is_held(stops, text, data):
    _, matcher = run(stops, data.draw(split(text)))
    endings = (text[start:] for start in range(len(text)))
    possible = next((end for end in endings if any(s.startswith(end) for s in stops)), "")
    assert matcher.held == ("" if matcher.matched else possible)
