"""Reads a model's tokenizer and configuration from the hub or a folder. Remote code never runs."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from worker.runtime import inputs, logs, network
from worker.runtime.exits import ConfigError, ExitError
from worker.runtime.imports import import_quickly
from worker.text.vocabulary import Vocabulary

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_VISION_KEYS = ("vision_config", "vision_tower_config", "visual", "img_processor")
_IMPLAUSIBLE_LENGTH = 10**8  # transformers says 1e30 when it does not know.


class ModelFiles(NamedTuple):
    vocabulary: Vocabulary
    max_length: int | None = None
    templates: Mapping[str, str] = {}  # "default", and for some models "tool_use".
    template_tokens: Mapping[str, Any] = {}  # bos_token and the like.
    response_template: dict[str, Any] | None = None  # How to parse what the model writes.
    has_vision: bool | None = None  # None: it has no config to tell.
    config: Mapping[str, Any] = {}  # Of its text model.
    has_pooling: bool = False  # It is published as sentence-transformers' embedders are.
    sampling_defaults: Mapping[str, Any] = {}  # From generation_config.json.


def load(source: str, revision: str | None) -> ModelFiles:
    """Raises ConfigError if there is no such tokenizer, ExitError if the hub is out of reach."""
    transformers = _import_transformers()
    try:
        if not os.path.isdir(source):
            _share_trust_with_the_hub()
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # Its exceptions are as various as the files that it reads.
        reason = " ".join(str(error).split())[:400]
        kind = ExitError if _is_the_hubs_fault(error) else ConfigError
        raise kind(
            f"Cannot load a tokenizer from {source!r}. Set MODEL_ID or TOKENIZER_ID to the "
            f"model's hub name or folder, and HF_TOKEN if it is gated. The cause: {reason}"
        ) from None

    config = _read_json(source, revision, "config.json")
    has_vision = any(map(config.get, _VISION_KEYS)) if config else None
    config = config.get("text_config") or config
    generation = _read_json(source, revision, "generation_config.json")
    eos = (generation or config).get("eos_token_id")
    eos_ids = [id_ for id_ in (eos if isinstance(eos, list) else [eos]) if isinstance(id_, int)]
    lengths = [*map(config.get, _LENGTH_KEYS), tokenizer.model_max_length]
    # A multimodal model keeps its template with its processor, where no tokenizer looks.
    template = tokenizer.chat_template or _read_json(source, revision, "chat_template.json").get(
        "chat_template"
    )
    return ModelFiles(
        Vocabulary(backend, tokenizer.bos_token, tokenizer.eos_token, eos_ids),
        next((n for n in lengths if isinstance(n, int) and 1 < n < _IMPLAUSIBLE_LENGTH), None),
        _by_name(template),
        dict(tokenizer.special_tokens_map),
        getattr(tokenizer, "response_template", None),
        has_vision,
        config,
        bool(_read_json(source, revision, "1_Pooling/config.json")),
        {name: generation[name] for name in _SAMPLING_KEYS if generation.get(name)},
    )


def read_templates(path: Path) -> Mapping[str, str]:
    """From a Jinja file, or from a JSON file with a `chat_template`. Raises ConfigError."""
    setting = "Bad setting. CHAT_TEMPLATE_FILE:"
    try:
        text = "".join(inputs.read_lines(path))
    except ConfigError as error:
        raise ConfigError(f"{setting} {error}") from None
    problem = f"{setting} {path}"
    try:
        is_json = text.lstrip().startswith("{") and text.lstrip()[1:].lstrip().startswith('"')
        templates = _by_name(json.loads(text).get("chat_template") if is_json else text)
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{problem} is not valid JSON of a chat template: {error}") from None
    if not templates.get("default", "").strip():
        raise ConfigError(f"{problem} holds no chat template")
    return templates


def for_lorem() -> ModelFiles:
    """A vocabulary that counts words and needs no download."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    backend = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["</s>"])
    return ModelFiles(Vocabulary(backend, bos=None, eos="</s>"), max_length=256)


def _by_name(template: Any) -> Mapping[str, str]:
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        return template
    return {"default": template} if template and isinstance(template, str) else {}


def _is_the_hubs_fault(error: BaseException | None) -> bool:
    """transformers raises OSError for everything, so its causes have to tell."""
    from huggingface_hub import errors

    no_such = errors.RepositoryNotFoundError | errors.RevisionNotFoundError
    if error is None or isinstance(error, no_such | errors.RemoteEntryNotFoundError):
        return False
    outage = errors.LocalEntryNotFoundError | errors.HfHubHTTPError | ConnectionError
    return isinstance(error, outage) or _is_the_hubs_fault(error.__cause__ or error.__context__)


def _import_transformers() -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Printed before `adopt`.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Where they are installed, transformers imports these: seconds and 200 MB, for nothing.
    for unused in () if "transformers" in sys.modules else ("torch", "PIL"):
        sys.modules.setdefault(unused, None)  # type: ignore[arg-type]
    transformers = import_quickly("transformers")
    logs.adopt("transformers", "huggingface_hub")
    return transformers


def _share_trust_with_the_hub() -> None:
    """Its client would let a private CA in SSL_CERT_FILE replace the public ones."""
    import huggingface_hub

    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return
    usual, context = huggingface_hub.get_session(), network.tls_context()
    huggingface_hub.set_client_factory(
        lambda: type(usual)(  # Which HTTP library that is depends on the hub's version.
            verify=context,
            event_hooks=usual.event_hooks,
            follow_redirects=usual.follow_redirects,
            timeout=usual.timeout,
        )
    )


def _read_json(source: str, revision: str | None, name: str) -> dict[str, Any]:
    """Empty if the model has no such file."""
    from transformers.utils import cached_file

    try:
        path = cached_file(source, name, revision=revision)
    except OSError:
        return {}
    try:
        content: dict[str, Any] = json.loads(Path(path).read_bytes()) if path else {}
    except ValueError as error:
        raise ConfigError(f"{name} of {source!r} is not JSON: {error}") from None
    return content
