"""Fetches files of small models from the Hugging Face hub, into its usual cache."""

import contextlib
from pathlib import Path

from huggingface_hub import hf_hub_download

TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")


def download(model_id, *names):
    """Return the folder that holds these files. Each is named, as mirrors may fail to list them."""
    (folder,) = {Path(_download_file(model_id, name)).parent for name in names}
    return folder


def _download_file(model_id, name):
    with contextlib.suppress(OSError):  # The hub has its bad moments.
        return hf_hub_download(model_id, name)
    return hf_hub_download(model_id, name)
