"""One module for each kind of generation server."""

import dataclasses

from worker.engine.dialects import llamacpp, ollama, openai, sglang, tgi, transformers_serve, vllm
from worker.engine.dialects.dialect import Dialect

# In the order of detection: most servers answer OpenAI's routes too, and some answer Ollama's.
_MODULES = (tgi, llamacpp, sglang, vllm, transformers_serve, ollama, openai)

NAMES: tuple[str, ...] = tuple(module.DIALECT.name for module in _MODULES)
GENERIC = openai.DIALECT.name  # Describes a server that its own dialect cannot.
FALLBACK = tgi.DIALECT.name  # For a server that says nothing about itself.


def by_name(tgi_route: str) -> dict[str, Dialect]:
    dialects = {module.DIALECT.name: module.DIALECT for module in _MODULES}
    return dialects | {tgi.DIALECT.name: dataclasses.replace(tgi.DIALECT, route=tgi_route)}
