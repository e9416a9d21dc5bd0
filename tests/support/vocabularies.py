"""Tokenizers for tests: SmolLM2's real one, and a small one that works like Llama's."""

import functools
import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support import hub
from tests.support.real_servers import MODEL_ID
from worker.text.vocabulary import Vocabulary

SMOL_EOS = "<|im_end|>"
WORDS = ["one", "two", "three", "Hello", "there", "friend", "word"]


@functools.cache
def smol_folder():
    return hub.download(MODEL_ID, *hub.TOKENIZER_FILES, "generation_config.json")


@functools.cache
def smol_tokenizer():
    return Tokenizer.from_file(str(smol_folder() / "tokenizer.json"))


def smol():
    return Vocabulary(smol_tokenizer(), "<|im_start|>", SMOL_EOS)


def llama_like_tokenizer(normalizer=None):
    """SentencePiece: spaces are ▁, unknown characters are bytes, and a BOS is added."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += [chr(code) for code in range(33, 127)] + [f"▁{word}" for word in [*WORDS, "a"]]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.normalizer = normalizer or normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def llama_like(normalizer=None):
    return Vocabulary(llama_like_tokenizer(normalizer), "<s>", "</s>")


class Counting:
    """A tokenizer that counts the characters that it is given."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.characters = 0

    def __getattr__(self, name):
        attribute = getattr(self._tokenizer, name)

        def counted(texts, **options):
            self.characters += sum(map(len, texts))
            return attribute(texts, **options)

        return counted if name.startswith("encode_batch") else attribute


def save_model(folder, tokenizer, template=None, **config):
    """Write a folder that MODEL_ID can name."""
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
