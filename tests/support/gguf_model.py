"""Converts a SmolLM2 model to GGUF, so that llama.cpp runs the same weights as transformers."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file


def gguf_path(model_id):
    """Return the model's GGUF file, downloading and converting it on first use."""
    source = Path(snapshot_download(model_id, allow_patterns=["*.json", "model.safetensors"]))
    target = _cache_path(source)
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        # Parallel test runs may both convert, but neither can see half a file.
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            _convert(source, draft)
            draft.replace(target)
    return target


def _cache_path(source):
    """A new revision of the model, or of this converter, gets a new file."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = hashlib.sha256(source.name.encode() + Path(__file__).read_bytes()).hexdigest()
    return cache / "inference-worker" / f"smollm2-{digest[:12]}.gguf"


def _convert(source, target):
    config = _read_json(source / "config.json")
    writer = gguf.GGUFWriter(target, arch="llama")
    _add_architecture(writer, config)
    _add_tokenizer(writer, source, config)
    _add_weights(writer, source, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_architecture(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer, source, config):
    tokenizer = _read_json(source / "tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read_json(source / "tokenizer_config.json")["chat_template"])


def _add_weights(writer, source, config):
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in load_file(source / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _interleave_head_halves(tensor, head_size)
        # llama.cpp takes half precision for matrices only.
        tensor = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(gguf_names.get_name(name, try_suffixes=[".weight"]), tensor.numpy())


def _interleave_head_halves(matrix, head_size):
    """Rotary embedding pairs a head's two halves in transformers, but neighbours in llama.cpp."""
    half = head_size // 2
    order = [
        head + offset
        for head in range(0, len(matrix), head_size)
        for row in range(half)
        for offset in (row, half + row)
    ]
    return matrix[order]


def _read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))
