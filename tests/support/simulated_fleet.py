"""The real scheduler with machines of given speeds, on a clock that jumps to the next event."""

import asyncio
import itertools
import math
import selectors
import zlib
from collections import OrderedDict

from tests.support.in_process_fleet import LoopPeers
from worker import __version__
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.service import AffinityKey, Finished, JobOptions, ServiceError
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.protocol import to_coordinator as frames
from worker.protocol import to_worker
from worker.protocol.features import Features
from worker.protocol.job import GenerateJob, Message, Sampling

_BLOCK_BYTES, _CACHE_BLOCKS = 80, 3000


class _JumpingSelector(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing will ever happen"
        self.now += timeout
        return []


def simulate(story):
    """Runs `story(fleet)`, and returns its result."""
    selector = _JumpingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(story(SimulatedFleet()))


class SimulatedFleet:
    def __init__(self):
        self.scheduler = Scheduler(CoordinatorSettings.model_construct(), LoopPeers())
        self._numbers = itertools.count()

    def machine(self, step, **traits):
        return Machine(self.scheduler, step, **traits)

    async def ask(self, tokens, *turns, chat=None):
        """The seconds that the answer took."""
        loop = asyncio.get_running_loop()
        began, end = loop.time(), loop.create_future()
        messages = [Message("user", turn) for turn in turns or ["Hi"]]
        job = GenerateJob(messages, sampling=Sampling(max_new_tokens=tokens))
        options = JobOptions(AffinityKey(chat or str(next(self._numbers)), len(turns) > 2))

        def hear(event):
            if isinstance(event, Finished | ServiceError) and not end.done():
                end.set_result(event)

        withdraw = await self.scheduler.submit("m", job, options, hear, False)
        assert isinstance(await end, Finished), end.result()
        withdraw()
        return loop.time() - began


class Machine:
    """It writes a token per `step`, and at half that speed with `halved_at` answers at once."""

    def __init__(self, scheduler, step, slots=1, halved_at=math.inf, read=0, warmth="loaded"):
        """`read`: its seconds for 4 bytes of a prompt that are not in its cache."""
        self.step, self._halved_at, self._read = step, halved_at, read
        self.jobs = self.blocks = self.misses = 0
        self._answers, self._cache = set(), OrderedDict()
        config = frames.WorkerConfig(frames.ModelConfig("m"), slots)
        info = frames.WorkerInfo(config, {}, protocol=to_worker.PROTOCOL, version=__version__)
        info.features, info.warmth = Features(10**6, 10**6), warmth
        self.worker = ConnectedWorker(info, scheduler.update)
        self.worker.link(self._hear)

    def _hear(self, frame):
        if isinstance(frame, to_worker.JobFrame):
            self.jobs += 1
            self._answers.add(task := asyncio.create_task(self._answer(frame.id, frame.job)))
            task.add_done_callback(self._answers.discard)

    async def _answer(self, id, job):
        self.worker.receive(frames.Started(id, 1))
        await asyncio.sleep(self._read * self._look_up(job) * _BLOCK_BYTES / 4)
        for _ in range(tokens := job.sampling.max_new_tokens):
            await asyncio.sleep(self.step * (1 + len(self._answers) / self._halved_at))
            self.worker.receive(frames.Token(id, "x", 1, None))
        self.worker.receive(frames.GeneratedText(id, "x" * tokens, "length"))

    def _look_up(self, job):
        """The blocks that had to be read. The cache has a fixed size, as vLLM's."""
        text, keys = "\n".join(message.content for message in job.messages).encode(), [0]
        for end in range(_BLOCK_BYTES, len(text) + 1, _BLOCK_BYTES):
            keys.append(zlib.crc32(text[end - _BLOCK_BYTES : end], keys[-1]))
        misses = sum(key not in self._cache for key in keys[1:])
        for key in reversed(keys[1:]):
            self._cache[key] = None
            self._cache.move_to_end(key)
        while len(self._cache) > _CACHE_BLOCKS:
            self._cache.popitem(last=False)
        self.blocks, self.misses = self.blocks + len(keys) - 1, self.misses + misses
        return misses
