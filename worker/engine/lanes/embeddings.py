"""The native lane for a model that embeds: texts in, one vector each out."""

import math
import re
import struct
from collections.abc import Iterator

from msgspec.structs import replace

from worker.engine import failures
from worker.engine.dialects.dialect import Vectors
from worker.engine.lanes import overlong
from worker.engine.lanes.lane import WholeGeneration
from worker.engine.model.model import Model
from worker.engine.servers.pool import DeploymentPool
from worker.engine.servers.server import Server
from worker.engine.threads import in_thread
from worker.protocol.job import EmbedJob, Job, JobError, decline, fault, invalid
from worker.protocol.to_coordinator import GeneratedText, Progress, Started, Usage
from worker.text.vocabulary import max_characters

_FLOAT_BYTES = 4
_NOT_FINITE = re.compile(r"unsupported value: (NaN|[+-]Inf)|contains NaN|not JSON compliant")


class EmbeddingLane:
    """Hands texts or token ids to the server's embedding route, all of a job's at once."""

    def __init__(self, model: Model, pool: DeploymentPool) -> None:
        self._model = model
        self._pool = pool

    def lacks(self, server: Server) -> dict[str, str]:
        if server.dialect.embeddings:
            return {}
        return {"embed": f"cannot be embedded by this {server.dialect.name} server"}

    def prepare(self, request_id: str, job: Job) -> "EmbeddingGeneration":
        assert isinstance(job, EmbedJob)
        context = self._model.context(self._pool.limits)
        # `max_input` keeps one token for an answer, and here there is none.
        most = context.total if context.max_input == context.total - 1 else context.max_input
        cuts, size = overlong.may_cut(job), sum(map(len, job.inputs))
        inputs = job.inputs
        if cuts:
            inputs = in_thread(lambda: [self._cut(item, most) for item in inputs], size)
        lengths = in_thread(lambda: [self._length(item, most + 1) for item in inputs], size)
        for place, length in enumerate(lengths, job.first_input):
            if length > most and not cuts:  # Some servers would cut it, and say nothing.
                problem = f"is longer than the {most} tokens that this model takes"
                raise overlong.too_long(f"input[{place}]", problem)
        job = replace(job, inputs=inputs, truncate=cuts)
        return EmbeddingGeneration(self._model, request_id, job, sum(lengths))

    def _cut(self, item: str | list[int], most: int) -> str | list[int]:
        if isinstance(item, list):
            return item[:most]
        if vocabulary := self._model.tokenizer:
            return vocabulary.head(item, most - len(vocabulary.prompt("").ids))
        return item[: max_characters(most)]

    def _length(self, item: str | list[int], cap: int) -> int:
        """0 for a text, without a tokenizer: only the server can tell then."""
        vocabulary = self._model.tokenizer
        if isinstance(item, list):
            # llama.cpp takes an id that it does not have for a fault of its own.
            if min(item) < 0 or (vocabulary and max(item) >= vocabulary.size):
                raise invalid("input", "has a token id that is not in this model's vocabulary")
            return len(item)
        if vocabulary is None:
            return 0
        return vocabulary.count(item, cap) + len(vocabulary.prompt("").ids)  # Such as [CLS].


class EmbeddingGeneration(WholeGeneration):
    """One batch of inputs. An attempt gives all of its vectors or none."""

    def __init__(self, model: Model, request_id: str, embedding: EmbedJob, counted: int) -> None:
        self._model, self._id, self._embedding = model, request_id, embedding
        self._counted = counted  # By the worker, for a server that reports no usage.

    def started(self) -> Started:
        return Started(self._id, self._counted, can_continue=False)

    def attempt(self, server: Server) -> Iterator[Progress]:
        inputs, dimensions = self._embedding.inputs, self._embedding.dimensions
        reply = yield from overlong.ask_within_limit(
            lambda some: self._ask(server, some),
            inputs,
            [f"input[{place}]" for place, _ in enumerate(inputs, self._embedding.first_input)],
            self._embedding.truncate,
            Progress(self._id, is_reading=True),
        )
        if reply is None:
            for place, item in enumerate(inputs, self._embedding.first_input):
                if self._ask(server, [item]) is None:
                    raise _not_finite(place)
            raise failures.broken("it made NaN of inputs that it can embed one by one")
        size, *other_sizes = set(map(len, reply.vectors)) or [0]
        if len(reply.vectors) != len(inputs) or other_sizes or not size or size % _FLOAT_BYTES:
            raise failures.broken(f"it did not give {len(inputs)} vectors of one length")
        if dimensions not in (None, size // _FLOAT_BYTES):
            problem = f"is not supported: this server gives vectors of {size // _FLOAT_BYTES}"
            raise decline("dimensions", problem)
        for place, vector in enumerate(reply.vectors, self._embedding.first_input):
            if not math.isfinite(sum(struct.unpack(f"<{size // _FLOAT_BYTES}f", vector))):
                raise _not_finite(place)
        usage = Usage(reply.prompt_tokens or self._counted, 0)
        self._result = GeneratedText(
            self._id, "", "eos_token", usage=usage, embeddings=reply.vectors
        )

    def _ask(self, server: Server, inputs: list[str | list[int]]) -> Vectors | None:
        """None if a vector is not finite, and the server fails them all for it, as Ollama does."""
        embedding = replace(self._embedding, inputs=inputs)
        try:
            return server.embed(embedding, self._model.name_at(server.info))
        except failures.ServerError as error:
            if _NOT_FINITE.search(error.words):
                return None
            raise


def _not_finite(place: int) -> JobError:
    problem = f"The server's vector for input[{place}] holds NaN or infinity"
    return fault("failed", problem, f"input[{place}]")
