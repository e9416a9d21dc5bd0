"""A stand-in for a server, which streams filler text."""

import dataclasses
import random
import time
from collections.abc import Callable
from typing import TypeVar

from worker.engine.dialects import tgi
from worker.engine.dialects.dialect import Chunk, CompletionRequest, ServerInfo, Vectors
from worker.engine.servers.stream import Chunks
from worker.protocol.features import Task
from worker.protocol.job import EmbedJob, GenerateJob, decline

T = TypeVar("T")

LOREM = "_lorem"
_WORDS = ("lorem", "ipsum", "dolor", "sit", "amet", "elit", "sed", "tempor", "magna", "aliqua")
_SECONDS_PER_WORD = 0.01


class LoremServer:
    url = LOREM
    has_chat: bool | None = False
    has_hidden_output = False
    info = ServerInfo(model=LOREM)
    dialect = dataclasses.replace(
        tgi.DIALECT,
        name="lorem",
        lacks=frozenset({"top_logprobs", "json_schema", "forced_call", "prompt_ids", "echo"})
        | {"min_tokens", "ignore_eos", "logit_bias"},
        chat=None,
        streams_ids=False,
        decodes_tokens_alone=False,
    )

    def __init__(self) -> None:
        self.on_hang_up: Callable[[], None] = lambda: None

    def identify(self) -> None:
        """There is nothing to find out."""

    def try_out(self, trial: Callable[[], T], model: str) -> T:
        return trial()

    def check_health(self) -> None:
        """It cannot fail."""

    def drop_idle_connections(self) -> None:
        """It has none."""

    def find_task(self, model: str) -> Task:
        return "generate"

    def find_chat(self, model: str) -> bool:
        return False

    def chat(self, job: GenerateJob, model: str, has_vision: bool | None = None) -> Chunks:
        raise decline("model", "has no chat route")

    def embed(self, embedding: EmbedJob, model: str) -> Vectors:
        raise decline("model", "makes no embeddings")

    def stream(self, request: CompletionRequest, model: str) -> Chunks:
        choices = random.Random(0 if request.sampling.is_greedy else request.sampling.seed)
        length = choices.randint(20, 60)
        allowed = request.sampling.max_new_tokens
        for index in range(min(length, allowed)):
            time.sleep(_SECONDS_PER_WORD)
            word = choices.choice(_WORDS)
            yield Chunk(f" {word}" if index else word.title(), tokens=1)
        yield Chunk(finish="length" if allowed <= length else "eos_token")
