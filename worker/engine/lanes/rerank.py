"""The lane for a model that reranks: a query and documents in, one score each out."""

import math
from collections.abc import Iterator

from worker.engine import failures
from worker.engine.lanes import overlong
from worker.engine.lanes.lane import WholeGeneration
from worker.engine.model.model import Model
from worker.engine.servers.pool import DeploymentPool
from worker.engine.servers.server import Server
from worker.engine.threads import in_thread
from worker.protocol.job import Job, RerankJob, fault
from worker.protocol.to_coordinator import GeneratedText, Progress, Started, Usage
from worker.text.vocabulary import max_characters


class RerankLane:
    def __init__(self, model: Model, pool: DeploymentPool) -> None:
        self._model, self._pool = model, pool

    def lacks(self, server: Server) -> dict[str, str]:
        if server.dialect.rerank:
            return {}
        return {"rerank": f"cannot be ranked by this {server.dialect.name} server"}

    def prepare(self, request_id: str, job: Job) -> "Ranking":
        assert isinstance(job, RerankJob)
        size = len(job.query) + sum(map(len, job.documents))
        return Ranking(self._model, request_id, job, in_thread(lambda: self._fit(job), size))

    def _fit(self, job: RerankJob) -> list[str]:
        """Some servers would cut a document, and say nothing."""
        total, vocabulary = self._model.context(self._pool.limits).total, self._model.tokenizer
        cuts = overlong.may_cut(job)
        if vocabulary is None:
            return [text[: max_characters(total)] if cuts else text for text in job.documents]
        # Two texts get at least one marker more than one does, such as a second [SEP].
        room = total - vocabulary.count(job.query, total) - len(vocabulary.prompt("").ids) - 1
        limit = f"the {total} tokens that this model takes"
        if room < 1:
            raise overlong.too_long("query", f"leaves a document no room in {limit}")
        if cuts:
            return [vocabulary.head(text, room) for text in job.documents]
        for place, text in enumerate(job.documents):
            if vocabulary.count(text, room + 1) > room:
                problem = f"and the query are longer than {limit}"
                raise overlong.too_long(f"documents[{place}]", problem)
        return job.documents


class Ranking(WholeGeneration):
    """An attempt gives all scores, from one request to one server, or none."""

    def __init__(self, model: Model, request_id: str, job: RerankJob, documents: list[str]) -> None:
        self._model, self._id, self._job, self._documents = model, request_id, job, documents

    def started(self) -> Started:
        return Started(self._id, None, can_continue=False)

    def attempt(self, server: Server) -> Iterator[Progress]:
        job, name = self._job, self._model.name_at(server.info)
        params = [f"documents[{place}]" for place in range(len(job.documents))]
        reply = yield from overlong.ask_within_limit(
            lambda documents: server.rerank(RerankJob(job.query, documents), name),
            self._documents,
            params,
            overlong.may_cut(job),
            Progress(self._id, is_reading=True),
        )
        if len(reply.scores) != len(params):
            raise failures.broken(f"it did not give {len(params)} scores")
        for param, score in zip(params, reply.scores, strict=True):
            if not math.isfinite(score):
                raise fault("failed", f"The server's score for {param} is NaN or infinity", param)
        usage = Usage(reply.prompt_tokens, 0) if reply.prompt_tokens else None
        self._result = GeneratedText(self._id, "", "eos_token", usage=usage, scores=reply.scores)
