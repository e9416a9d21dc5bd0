from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from tests.support.splits import made_of
from tests.support.vocabularies import llama_like_tokenizer, smol
from worker.text.prompt.markers import Defuser, without_image_links
from worker.text.vocabulary import ZERO_WIDTH_SPACE, Vocabulary

MARKERS = ["<|im_end|>", "<|im_start|>", "<<SYS>>", "<SYS>", "[INST]", "aba"]
NESTED = made_of(*MARKERS, "<|im_", "end|>", "start|>", "<", ">", "[IN", "ST]", "ab", "\u200b")


@given(NESTED)
def test_no_marker_survives_and_nothing_is_lost(text):
    defused = Defuser(MARKERS).text(text)
    assert not [marker for marker in MARKERS if marker in defused]
    assert not set(smol().encode(defused)) & smol().special.keys()
    assert defused.replace(ZERO_WIDTH_SPACE, "") == text.replace(ZERO_WIDTH_SPACE, "")


@given(st.one_of(st.text(), NESTED))
def test_only_text_with_a_marker_is_altered(text):
    assert (Defuser(MARKERS).text(text) != text) == any(marker in text for marker in MARKERS)


def test_a_tokenizer_that_folds_look_alikes_finds_no_marker_either():
    folding = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(ZERO_WIDTH_SPACE, "")])
    tokenizer = llama_like_tokenizer(folding)
    tokenizer.add_tokens([AddedToken("<|end|>", normalized=True, special=True)])
    vocabulary, marker_id = Vocabulary(tokenizer, "<s>", "</s>"), tokenizer.token_to_id("<|end|>")
    for text in ("a＜|end|＞b", "a<|end|>b"):
        assert marker_id in vocabulary.encode(text)
        defused = Defuser(["<|end|>"], vocabulary.normalize).text(text)
        assert marker_id not in vocabulary.encode(defused)


def test_keys_and_nested_values_are_defused():
    tree = Defuser(["<s>"]).tree({"<s>": [1, {"a": "<s>"}]})
    assert tree == {"<\u200bs>": [1, {"a": "<\u200bs>"}]}


@given(made_of("!", "[", "]", "(", "![](", "http://127.0.0.1/a.png)"))
def test_no_image_link_is_left_for_a_server_to_fetch(text):
    safe = without_image_links(text)
    assert "![](" not in safe and safe.replace(ZERO_WIDTH_SPACE, "") == text
