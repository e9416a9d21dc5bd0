"""One module for each kind of generation server."""

import dataclasses

from worker.engine.dialects import (
    llamacpp,
    lookalikes,
    ollama,
    openai,
    sglang,
    tgi,
    transformers_serve,
    vllm,
)
from worker.engine.dialects.dialect import Dialect

# In the order of detection: most servers answer OpenAI's routes too, and some answer Ollama's.
_DIALECTS = (
    tgi.DIALECT,
    lookalikes.LLAMA_SWAP,
    lookalikes.TABBYAPI,
    llamacpp.DIALECT,
    sglang.DIALECT,
    vllm.DIALECT,
    transformers_serve.DIALECT,
    lookalikes.LOCALAI,
    ollama.DIALECT,
    lookalikes.LM_STUDIO,
    lookalikes.MLX,
    openai.DIALECT,
)

NAMES: tuple[str, ...] = tuple(dialect.name for dialect in _DIALECTS)
GENERIC = openai.DIALECT.name  # Describes a server that its own dialect cannot.
FALLBACK = tgi.DIALECT.name  # For a server that says nothing about itself.


def by_name(tgi_route: str) -> dict[str, Dialect]:
    dialects = {dialect.name: dialect for dialect in _DIALECTS}
    return dialects | {tgi.DIALECT.name: dataclasses.replace(tgi.DIALECT, route=tgi_route)}
