"""Fetches a model, with progress bars. Runs as a child, as downloads cannot be interrupted."""

import logging
import sys

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError

from worker.clients.terminal import remark

_WEIGHTS_AND_TOKENIZER = ["*.safetensors", "*.json", "*.jinja", "*.model", "*.txt"]


def main(model: str) -> int:
    huggingface_hub.logging.set_verbosity(logging.ERROR)
    try:
        huggingface_hub.snapshot_download(
            model, allow_patterns=_WEIGHTS_AND_TOKENIZER, ignore_patterns="*/*"
        )
    except LocalEntryNotFoundError as error:
        # A mirror may serve files that it cannot list. The server asks for each by name.
        reason = str(error).partition("\n")[0]
        remark(f"Leaving the download to the server. {reason}")
    except Exception as error:  # The hub's client raises many unrelated types.
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
