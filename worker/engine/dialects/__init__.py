"""One module for each kind of generation server."""

import dataclasses

from worker.engine.dialects import llamacpp, openai, tgi, transformers_serve, vllm
from worker.engine.dialects.dialect import Dialect

GENERIC = openai.DIALECT.name  # Describes a server that its own dialect cannot.
FALLBACK = tgi.DIALECT.name  # For a server that says nothing about itself.


def by_name(tgi_route: str) -> dict[str, Dialect]:
    """In the order of detection: TGI and llama.cpp answer OpenAI's routes too."""
    others = (module.DIALECT for module in (llamacpp, vllm, transformers_serve, openai))
    dialects = (dataclasses.replace(tgi.DIALECT, route=tgi_route), *others)
    return {dialect.name: dialect for dialect in dialects}
