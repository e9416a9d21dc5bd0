"""A stand-in for a server, which streams filler text."""

import dataclasses
import random
import time

from worker.engine.dialects import tgi
from worker.engine.dialects.dialect import Chunk, CompletionRequest, ServerInfo
from worker.engine.stream import Chunks

LOREM = "_lorem"
_WORDS = ("lorem", "ipsum", "dolor", "sit", "amet", "elit", "sed", "tempor", "magna", "aliqua")
_SECONDS_PER_WORD = 0.01


class LoremServer:
    url = LOREM
    info = ServerInfo(model=LOREM)
    dialect = dataclasses.replace(
        tgi.DIALECT,
        name="lorem",
        lacks=frozenset({"logprobs", "response_format"}),
        streams_ids=False,
        decodes_tokens_alone=False,
    )

    def identify(self) -> None:
        """There is nothing to find out."""

    def check_health(self) -> None:
        """It cannot fail."""

    def stream(self, request: CompletionRequest, model: str) -> Chunks:
        choices = random.Random(request.sampling.seed if request.sampling.temperature else 0)
        length = choices.randint(20, 60)
        allowed = request.sampling.max_new_tokens
        for index in range(min(length, allowed)):
            time.sleep(_SECONDS_PER_WORD)
            word = choices.choice(_WORDS)
            yield Chunk(f" {word}" if index else word.title(), tokens=1)
        yield Chunk(finish="length" if allowed <= length else "eos_token")
