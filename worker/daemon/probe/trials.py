"""Sends a server a batch of requests of an exact length, and says how it fared."""

import contextlib
import functools
import random
from collections.abc import Callable, Generator
from time import monotonic

import gevent
from gevent.event import Event
from gevent.pool import Group
from loguru import logger

from worker.daemon.probe.search import Failure, TrialError
from worker.engine.dialects.dialect import CompletionRequest
from worker.engine.failures import Kind, ServerError
from worker.engine.lanes.choice import Lanes
from worker.engine.servers.server import Server
from worker.engine.threads import in_thread
from worker.protocol.job import EmbedJob, GenerateJob, Job, JobError, Message, RerankJob, Sampling
from worker.protocol.to_coordinator import Token
from worker.runtime.exits import ExitError
from worker.text.vocabulary import Prompt, Vocabulary

_WORDS = ("the", "of", "and", "to", "in", "is", "that", "for", "it", "with", "as", "on", "be", "at")
_LENGTH_TRIAL_TOKENS = 8
_BATCH_TRIAL_TOKENS = 32
_MAX_QUEUE_TRIAL_TOKENS = 256
_PREFILL_PER_STEP = 256  # The least that a server is taken to read between two tokens.
_SECOND_CHANCES = 2
_SETTLE_SECONDS = 0.1
_FAILURES: dict[Kind, Failure] = {
    Kind.REFUSAL: "refusal",
    Kind.OVERLOAD: "overload",
    Kind.OUT_OF_MEMORY: "out of memory",
}

# Sends one request, and yields how many tokens each event of its answer brings.
Sender = Callable[[], Generator[int, None, None]]


def filler_prompt(vocabulary: Vocabulary, tokens: int) -> Prompt:
    """Random words, so that no prefix cache has seen them."""
    own_tokens = tokens - len(vocabulary.prompt("").ids)
    for _ in range(20):  # A cut inside a word may tokenize differently.
        words = [str(random.randrange(10**6)), *random.choices(_WORDS, k=tokens)]
        prompt = vocabulary.prompt(vocabulary.head(" ".join(words), own_tokens))
        if len(prompt.ids) == tokens:
            break
    return prompt


class Trials:
    """Prompts are built from tokens where the worker can, and else go through the usual lane."""

    def __init__(self, server: Server, lanes: Lanes) -> None:
        self.expects_queue = server.dialect.queues
        self._server = server
        self._lanes = lanes
        self._added_tokens = 0  # What the server's template or tokenizer adds to a text.
        self._second_chances = _SECOND_CHANCES
        self._may_yet_crash = False  # A server can report an error first, and die a moment later.

    def run(self, length: int, batch: int) -> int:
        """How many advanced together. Raises TrialError, once the server is healthy again."""
        subject = f"{self._server.url}: {batch} × {length} tokens"
        follows_a_failure, self._may_yet_crash = self._may_yet_crash, True
        try:
            together = self._send(length, batch)
        except ServerError as error:
            if error.kind is Kind.FATAL:
                raise ExitError(f"Cannot probe {self._server.url}: {error}") from None
            has_crashed = self._wait_for_recovery()
            self._may_yet_crash = not has_crashed and error.kind is not Kind.REFUSAL
            failure = _FAILURES.get(error.kind, "crash" if has_crashed else "error")
            logger.info("{}: {} ({})", subject, failure, error)
            if failure == "crash" and follows_a_failure:
                return self.run(length, batch)
            may_be_chance = failure == "error" or (failure == "overload" and batch == 1)
            if may_be_chance and self._second_chances:
                self._second_chances -= 1
                return self.run(length, batch)
            raise TrialError(failure, str(error)) from None
        self._may_yet_crash = False
        logger.info("{}: {}", subject, "ok" if together == batch else f"{together} at a time")
        gevent.sleep(_SETTLE_SECONDS)
        return together

    def _new_tokens(self, length: int, batch: int) -> int:
        if self._lanes.task != "generate":
            return 1
        server = self._server
        new_tokens = _LENGTH_TRIAL_TOKENS if batch == 1 else _BATCH_TRIAL_TOKENS
        if batch > 1 and self.expects_queue:  # The first must still run when the last has begun.
            steps = batch * length // _PREFILL_PER_STEP
            new_tokens = min(new_tokens + steps, _MAX_QUEUE_TRIAL_TOKENS)
        new_tokens = min(new_tokens, length // 4) or 1
        if server.info.limit and server.info.limit.input:
            new_tokens = max(new_tokens, length - server.info.limit.input)
        return new_tokens

    def _sender(self, prompt_tokens: int, new_tokens: int) -> Sender:
        # A server that cannot ignore the EOS is probed all the same.
        sampling = Sampling(temperature=0.0, max_new_tokens=new_tokens, ignore_eos=True)
        model = self._lanes.model
        if model.renderer is None or self._lanes.task != "generate" or self._lanes.chats_natively:
            return functools.partial(self._send_words, prompt_tokens, sampling)
        vocabulary = model.renderer.vocabulary
        text, ids = in_thread(lambda: filler_prompt(vocabulary, prompt_tokens))
        as_ids = model.shares_tokenizer_with(self._server.info)
        request = CompletionRequest(text, ids if as_ids else None, sampling)
        return functools.partial(self._send_tokens, request)

    def _send_tokens(self, request: CompletionRequest) -> Generator[int, None, None]:
        chunks = self._server.stream(request, self._lanes.model.name_at(self._server.info))
        with contextlib.closing(chunks):
            for chunk in chunks:
                yield chunk.tokens

    def _send_words(self, prompt_tokens: int, sampling: Sampling) -> Generator[int, None, None]:
        """Each word is one token in any tokenizer. The server's count shows what it adds."""
        words = max(1, prompt_tokens - self._added_tokens)
        text = " ".join(random.choices(_WORDS, k=words))
        job: Job = GenerateJob([Message("user", text)], sampling=sampling, best_effort=True)
        if self._lanes.task == "embed":
            job = EmbedJob([text])
        elif self._lanes.task == "rerank":
            job = RerankJob("a", [text])
        try:
            generation = self._lanes.default.prepare("probe", job)
            for frame in generation.attempt(self._server):
                yield frame.tokens if isinstance(frame, Token) else 0
        except JobError as error:
            raise ServerError(Kind.REFUSAL, str(error)) from None
        if (usage := generation.result().usage) and usage.prompt_tokens:
            self._added_tokens = max(0, usage.prompt_tokens - words)

    def _send(self, length: int, batch: int) -> int:
        new_tokens, streams = self._new_tokens(length, batch), Group()
        requests = [self._sender(length - new_tokens, new_tokens) for _ in range(batch)]
        progress = [0] * batch
        errors: list[ServerError] = []
        leader_is_ending = Event()

        def read(index: int, send: Sender) -> None:
            try:
                with contextlib.closing(send()) as counts:
                    for tokens in counts:
                        progress[index] += tokens
                        if progress[index] >= 0.9 * new_tokens:
                            leader_is_ending.set()
            except ServerError as error:
                errors.append(error)
            finally:
                leader_is_ending.set()

        began_at = monotonic()
        try:
            readers = [streams.spawn(read, *numbered) for numbered in enumerate(requests)]
            # Count before any slot is freed, or queued streams would seem to have fitted.
            leader_is_ending.wait()
            if self._lanes.task != "generate":
                streams.join()  # Nothing streams, so only a failure can show a limit.
            waiting = [
                reader
                for reader, tokens in zip(readers, progress, strict=True)
                if tokens <= 1 and not reader.dead
            ]
            if waiting and not self.expects_queue:
                # These may only lag. A queued stream would take as long again as the leader.
                gevent.joinall(waiting, timeout=(monotonic() - began_at) / 2 + _SETTLE_SECONDS)
                waiting = [reader for reader in waiting if not reader.dead]
            together = max(1, len(requests) - len(waiting))
            if errors or together == len(requests):
                streams.join()  # Their memory is only all taken at the end.
        finally:
            streams.kill()
        if errors:
            raise errors[0]
        return together

    def _wait_for_recovery(self) -> bool:
        """Whether the server had gone down."""
        was_down = False
        while True:
            gevent.sleep(0.5 if was_down else _SETTLE_SECONDS)
            try:
                self._server.check_health()
            except ServerError:
                if not was_down:
                    logger.warning("{} is down; waiting for it to return", self._server.url)
                was_down = True
            else:
                return was_down
