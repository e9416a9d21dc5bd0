"""A stand-in for a server, which streams filler text."""

import dataclasses
import random
import time

from worker.engine.dialects import tgi
from worker.engine.dialects.dialect import Chunk, CompletionRequest, ServerInfo
from worker.engine.servers.server import Server
from worker.engine.servers.stream import Chunks

LOREM = "_lorem"
_WORDS = ("lorem", "ipsum", "dolor", "sit", "amet", "elit", "sed", "tempor", "magna", "aliqua")
_SECONDS_PER_WORD = 0.01
_LACKS = {"top_logprobs", "json_schema", "forced_call", "prompt_ids", "echo"}
_DIALECT = dataclasses.replace(
    tgi.DIALECT,
    name="lorem",
    lacks=frozenset({*_LACKS, "min_tokens", "ignore_eos", "logit_bias"}),
    chat=None,
    streams_ids=False,
    decodes_tokens_alone=False,
)


class LoremServer(Server):
    def identify(self) -> None:
        self.dialect, self.info, self.has_chat = _DIALECT, ServerInfo(model=LOREM), False

    def stream(self, request: CompletionRequest, model: str) -> Chunks:
        choices = random.Random(0 if request.sampling.is_greedy else request.sampling.seed)
        length = choices.randint(20, 60)
        allowed = request.sampling.max_new_tokens
        for index in range(min(length, allowed)):
            time.sleep(_SECONDS_PER_WORD)
            word = choices.choice(_WORDS)
            yield Chunk(f" {word}" if index else word.title(), tokens=1)
        yield Chunk(finish="length" if allowed <= length else "eos_token")
