"""The fingerprint that the settings promise, the one that a server shows, and their comparison."""

import os
import re

from msgspec.structs import replace

from worker.engine.dialects.dialect import SAMPLE_TEXT, ServerInfo, first_positive
from worker.engine.model.files import ModelFiles
from worker.protocol.fingerprint import Fingerprint, contradiction, is_same_repository

_HUB_NAME = re.compile(r"(?!models?/)\w[\w.-]*/[\w.-]+(?<!\.gguf)")  # The others are paths.
_SIZE_IN_NAME = re.compile(r"(?<![a-z0-9.])(?<!\d_)(\d+(?:\.\d+)?)b(?![a-z0-9]|-\d+e\b)")
_ROUNDING_IN_NAMES = 3
# Plain dense models, whose config tells their size, and what a GGUF file calls each.
_DENSE_ARCHITECTURES = {
    "": "",
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "granite": "granite",
    "olmo2": "olmo2",
    "phi3": "",  # Some conversions make a Llama of it.
}


def shown_by(server: ServerInfo) -> Fingerprint:
    shown = replace(server.fingerprint, sample_ids=tuple(server.sample_ids or ())[-64:])
    return shown if _HUB_NAME.fullmatch(shown.hub_name) else replace(shown, hub_name="")


class ExpectedModel:
    """What MODEL_ID and the model's files say that a server must have."""

    def __init__(self, model_id: str, tokenizer_id: str, files: ModelFiles | None) -> None:
        self._model_id, self._tokenizer_id = model_id, tokenizer_id
        self._is_hub_name = _is_hub_name(model_id) or bool(
            files and model_id == tokenizer_id and not os.path.isdir(model_id)
        )
        self.fingerprint = _of_tokenizer(files) if files else Fingerprint()
        if files and model_id == tokenizer_id:  # A tokenizer may be borrowed from another size.
            self.fingerprint = self.fingerprint.completed_by(_of_config(files))

    def objection(self, server: ServerInfo) -> str | None:
        """Why the server surely has another model, and what to change."""
        shown = shown_by(server)
        if found := contradiction(shown, self.fingerprint):
            is_borrowed = self._tokenizer_id != self._model_id
            setting = "TOKENIZER_ID" if is_borrowed else "MODEL_ID"
            facts = f"which has {found.first}, but {self._tokenizer_id} has {found.second}"
        elif self._is_other_repository(shown.hub_name) and not self._may_be_base_of(server):
            setting, facts = "MODEL_ID", f"which is not {self._model_id}"
        elif self._is_other_size(shown.parameters):
            size = f"{shown.parameters / 1e9:.3g}B parameters"
            setting, facts = "MODEL_ID", f"which has {size}, and so is not {self._model_id}"
        else:
            return None
        served = shown.hub_name or server.model or "a model"
        remedy = "start the server with this one"
        if len(server.names) > 1:
            remedy = "SERVED_MODEL_NAME to the server's name for this one"
        return f"it serves {served}, {facts}. Set {setting} to the server's model, or {remedy}"

    def _is_other_repository(self, hub_name: str) -> bool:
        ours = self._model_id, self._tokenizer_id
        is_ours = any(is_same_repository(hub_name, name.rstrip("/")) for name in ours)
        return bool(hub_name) and self._is_hub_name and not is_ours

    def _may_be_base_of(self, server: ServerInfo) -> bool:
        """MODEL_ID may name an adapter's base, which has the tokenizer."""
        base = server.model or ""
        is_other = _HUB_NAME.fullmatch(base) and self._is_other_repository(base)
        return server.is_adapter and not is_other

    def _is_other_size(self, parameters: int) -> bool:
        """A repository's name gives a rough size, where its files give none.

        Another number in it may count the tokens that it was trained on, or a teacher's size.
        """
        sizes = _SIZE_IN_NAME.findall(self._model_id.rpartition("/")[2].lower())
        if self.fingerprint.parameters or not (self._is_hub_name and sizes and parameters):
            return False
        ratios = (float(size) * 1e9 / parameters for size in sizes)
        return not any(1 / _ROUNDING_IN_NAMES < ratio < _ROUNDING_IN_NAMES for ratio in ratios)


def _is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not os.path.isdir(name)


def _of_tokenizer(files: ModelFiles) -> Fingerprint:
    vocabulary, template = files.vocabulary, "".join(files.templates.values())
    # A GGUF file names one end token, which is often the template's and not the config's.
    in_template = [id_ for id_, token in vocabulary.special.items() if token in template]
    ends = list(dict.fromkeys([*vocabulary.eos_ids, *in_template])) if vocabulary.eos_ids else []
    spelled = (vocabulary.added.get(id_) or vocabulary.decode([id_]) for id_ in ends[:256])
    return Fingerprint(
        vocabulary_size=vocabulary.size,
        sample_ids=tuple(vocabulary.encode(SAMPLE_TEXT)),
        end_ids=tuple(ends[:256]),
        end_tokens=tuple(token[:256] for token in spelled),
    )


def _of_config(files: ModelFiles) -> Fingerprint:
    config = files.config

    def count(*keys: str) -> int:
        return first_positive(*map(config.get, keys)) or 0

    width, layers = count("hidden_size", "n_embd"), count("num_hidden_layers", "n_layer")
    architecture = _DENSE_ARCHITECTURES.get(config.get("model_type") or "")
    parameters = 0
    if architecture is not None and width and layers and count("intermediate_size"):
        heads = count("num_attention_heads") or 1
        head_size = count("head_dim") or width // heads
        attention = 2 * head_size * (heads + (count("num_key_value_heads") or heads))
        tables = 1 if config.get("tie_word_embeddings", True) else 2
        rows = layers * (attention + 3 * count("intermediate_size")) + tables * count("vocab_size")
        parameters = rows * width
    if architecture is None or files.has_vision:  # Ollama names that after the whole model.
        architecture = ""
    return Fingerprint("", architecture, parameters, width, layers)
