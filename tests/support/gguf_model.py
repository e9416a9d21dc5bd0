"""Converts small models from the hub to GGUF, so that llama.cpp and Ollama run their weights."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
from gguf import MODEL_ARCH, GGMLQuantizationType
from safetensors.torch import load_file

from tests.support import hub

_SOURCE_FILES = (*hub.TOKENIZER_FILES, "model.safetensors")
_VISION_PREFIXES = ("model.vision_model.", "model.connector.")


@dataclass(frozen=True)
class Recipe:
    """How one kind of model becomes a GGUF file."""

    architecture: MODEL_ARCH
    # Writes the file's metadata, and returns its tensors under their names in transformers.
    describe: Callable
    matrix_type: GGMLQuantizationType
    more_files: tuple[str, ...] = ()


def gguf_path(model_id):
    """Return the model's GGUF file, downloading and converting it on first use."""
    source = hub.download(model_id, *_SOURCE_FILES)
    recipe = _RECIPES[_read_json(source / "config.json")["model_type"]]
    return _converted(model_id, recipe, "model")


def projector_path(model_id):
    """Return the GGUF file of a vision model's image encoder, for `--mmproj`."""
    return _converted(model_id, _PROJECTOR, "projector")


def _converted(model_id, recipe, part):
    source = hub.download(model_id, *_SOURCE_FILES, *recipe.more_files)
    # A new revision of the model, or of this converter, gets a new file.
    digest = hashlib.sha256(source.name.encode() + Path(__file__).read_bytes()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    target = cache / "inference-worker" / f"{part}-{digest[:12]}.gguf"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        # Parallel test runs may both convert, but neither can see half a file.
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            _convert(source, recipe, draft)
            draft.replace(target)
    return target


def _convert(source, recipe, target):
    writer = gguf.GGUFWriter(target, arch=gguf.MODEL_ARCH_NAMES[recipe.architecture])
    config, weights = _read_json(source / "config.json"), load_file(source / "model.safetensors")
    tensors = recipe.describe(writer, source, config, weights)
    gguf_names = gguf.get_tensor_name_map(recipe.architecture, n_blocks=len(tensors))
    for name, tensor in tensors.items():
        # llama.cpp takes less than full precision for matrices only.
        kind = recipe.matrix_type if tensor.ndim == 2 else GGMLQuantizationType.F32
        writer.add_tensor(
            gguf_names.get_name(name, try_suffixes=[".weight", ".bias"]),
            gguf.quantize(tensor.float().numpy(), kind),
            raw_dtype=kind,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _smollm(writer, source, config, weights):
    _add_byte_pair_tokenizer(writer, source, "smollm")
    return _decoder(writer, config, weights)


def _smolvlm(writer, source, config, weights):
    text_weights = {
        name.replace("text_model.", ""): tensor
        for name, tensor in weights.items()
        if not name.startswith(_VISION_PREFIXES)
    }
    return _smollm(writer, source, config["text_config"], text_weights)


def _granite(writer, source, config, weights):
    _add_byte_pair_tokenizer(writer, source, "dbrx")
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        gate, up = weights.pop(f"{layer}.shared_mlp.input_linear.weight").chunk(2)
        down = weights.pop(f"{layer}.shared_mlp.output_linear.weight")
        for name, matrix in {"gate": gate, "up": up, "down": down}.items():
            weights[f"{layer}.mlp.{name}_proj.weight"] = matrix
    return _decoder(writer, config, weights)


def _bert(writer, source, config, weights):
    _add_sizes(writer, config)
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    ranks = "classifier.weight" in weights
    writer.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    _add_word_piece_tokenizer(writer, source)
    if ranks:  # llama.cpp knows the two layers of the head by RoBERTa's names.
        weights = {
            name.replace("classifier.", "classifier.out_proj.")
            .replace("bert.pooler.", "classifier.")
            .removeprefix("bert."): tensor
            for name, tensor in weights.items()
        }
    unused = ("pooler.", "embeddings.position_ids")
    return {name: tensor for name, tensor in weights.items() if not name.startswith(unused)}


def _projector(writer, source, config, weights):
    """It sees images at half the trained width, which takes seconds on a CPU and not minutes."""
    vision, pixels = config["vision_config"], _read_json(source / "preprocessor_config.json")
    width = vision["image_size"] // 2
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_image_size(width)
    writer.add_vision_preproc_image_size(width)
    writer.add_vision_image_mean(pixels["image_mean"])
    writer.add_vision_image_std(pixels["image_std"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])

    positions = "model.vision_model.embeddings.position_embedding.weight"
    side = vision["image_size"] // vision["patch_size"]
    weights[positions] = weights[positions].unflatten(0, (side, side))[::2, ::2].flatten(0, 1)
    return {name: tensor for name, tensor in weights.items() if name.startswith(_VISION_PREFIXES)}


# By the `model_type` in config.json.
_RECIPES = {
    # A llama.cpp that is built for any CPU takes over twice as long for F16.
    "llama": Recipe(MODEL_ARCH.LLAMA, _smollm, GGMLQuantizationType.F32),
    "idefics3": Recipe(MODEL_ARCH.LLAMA, _smolvlm, GGMLQuantizationType.Q8_0),
    "granitemoehybrid": Recipe(
        MODEL_ARCH.GRANITE, _granite, GGMLQuantizationType.Q8_0, ("chat_template.jinja",)
    ),
    "bert": Recipe(MODEL_ARCH.BERT, _bert, GGMLQuantizationType.F32),
}
_PROJECTOR = Recipe(
    MODEL_ARCH.MMPROJ, _projector, GGMLQuantizationType.F32, ("preprocessor_config.json",)
)


def _add_sizes(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])


def _decoder(writer, config, weights):
    """What all models that are built like Llama share."""
    _add_sizes(writer, config)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights[name] = _interleave_head_halves(tensor, head_size)
    return weights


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


def _add_byte_pair_tokenizer(writer, source, pre_tokenizer):
    tokenizer = _read_json(source / "tokenizer.json")
    settings = _read_json(source / "tokenizer_config.json")
    ids = _add_tokens(writer, tokenizer)
    merges = tokenizer["model"]["merges"]  # Each is "a b" in older files, and ["a", "b"] in newer.
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(
        settings.get("chat_template") or (source / "chat_template.jinja").read_text("utf-8")
    )


def _add_word_piece_tokenizer(writer, source):
    def spell(piece):
        """BERT marks the pieces that go on with a word, and llama.cpp those that begin one."""
        return piece.removeprefix("##") if piece.startswith("##") else f"▁{piece}"

    ids = _add_tokens(writer, _read_json(source / "tokenizer.json"), spell)
    writer.add_tokenizer_model("bert")
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_eos_token_id(ids["[SEP]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids["[UNK]"])


def _add_tokens(writer, tokenizer, spell=str):
    """Write the vocabulary with its added tokens, and return the id of each."""
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    kinds = {
        text: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for text, token in added.items()
    }
    tokens = sorted(ids, key=ids.get)
    writer.add_token_list([text if text in added else spell(text) for text in tokens])
    writer.add_token_types([kinds.get(text, gguf.TokenType.NORMAL) for text in tokens])
    return ids


def _read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))
