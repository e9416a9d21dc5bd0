"""The lane that turns text into token ids and back. The model does not run, so it takes no slot."""

from collections.abc import Iterator

from worker.engine.failures import as_job_errors
from worker.engine.lanes.lane import WholeGeneration, require_known_ids
from worker.engine.model.model import Model
from worker.engine.servers.pool import DeploymentPool
from worker.engine.servers.server import Server
from worker.engine.threads import without_stalling
from worker.protocol.job import Job, TokenizeJob, fault
from worker.protocol.to_coordinator import GeneratedText, Started, Token
from worker.text.vocabulary import Prompt, Vocabulary


class TokenizerLane:
    """Uses the worker's own tokenizer, unless it has none or the server's is another."""

    def __init__(self, model: Model, pool: DeploymentPool) -> None:
        self._model, self._pool = model, pool

    def lacks(self, server: Server) -> dict[str, str]:
        if self._own_tokenizer(server) or server.dialect.tokenizer:
            return {}
        problem = f"is on a server ({server.dialect.name}) that does not tokenize"
        return {"tokenize": f"{problem}: set the worker's TOKENIZER_ID"}

    def prepare(self, request_id: str, job: Job) -> "Tokenization":
        assert isinstance(job, TokenizeJob)
        if not self._pool.healthy:
            raise fault("returned", "no generation server is healthy")
        server = self._pool.healthy[0].server
        if own := self._own_tokenizer(server):
            size = len(job.content)
            prompt = without_stalling(lambda check: _convert(own.checking(check), job), size)
        else:
            prompt = self._ask(server, job)
        return Tokenization(request_id, job, prompt, self._model.context(self._pool.limits).total)

    def _own_tokenizer(self, server: Server) -> Vocabulary | None:
        return self._model.tokenizer if self._model.shares_tokenizer_with(server.info) else None

    def _ask(self, server: Server, job: TokenizeJob) -> Prompt:
        name, content = self._model.name_at(server.info), job.content
        with as_job_errors():
            if isinstance(content, str):
                return Prompt(content, server.encode(content, name, job.add_special_tokens))
            require_known_ids("tokens", content, server.info.fingerprint.vocabulary_size)
            return Prompt(server.decode(content, name), content)


class Tokenization(WholeGeneration):
    """It is done from the start, and its result is a description like that of a rendered prompt."""

    def __init__(self, request_id: str, job: TokenizeJob, prompt: Prompt, max_length: int) -> None:
        self._id = request_id
        result = {"input_ids": prompt.ids} if job.is_text else {"input_prompt": prompt.text}
        self._description = {**result, "max_seq_len": max_length}
        self._result = GeneratedText(request_id, "", "eos_token")

    def started(self) -> Started:
        return Started(self._id, None, debug=self._description, can_continue=False)

    def attempt(self, server: Server) -> Iterator[Token]:
        return iter(())


def _convert(vocabulary: Vocabulary, job: TokenizeJob) -> Prompt:
    content = job.content
    if isinstance(content, list):
        require_known_ids("tokens", content, vocabulary.size)
        text = vocabulary.decode(content)
        return Prompt(text.removeprefix(" ") if vocabulary.is_sentencepiece else text, content)
    if job.add_special_tokens:
        return vocabulary.prompt(content)
    return Prompt(content, vocabulary.encode(content))
