from hypothesis import strategies as st


@st.composite
def split(draw, text):
    """The text in pieces, cut anywhere."""
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=len(text))))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def made_of(*fragments, max_size=12):
    return st.lists(st.sampled_from(fragments), max_size=max_size).map("".join)
