"""Schedulers with no sockets: workers are scripted frame by frame, and the test moves the clock.

With two schedulers, the clients' one and the workers' one exchange real batches in memory.
"""

import asyncio
import itertools

import msgspec

from worker.coordinator.redis.batches import read_batch
from worker.coordinator.redis.peers import RedisPeers
from worker.coordinator.scheduler.scheduler import NoPeers, Scheduler
from worker.coordinator.service import AffinityKey, Finished, JobOptions, ServiceError
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.protocol import codec, to_worker
from worker.protocol import to_coordinator as frames
from worker.protocol.features import KNOWN, Features
from worker.protocol.job import GenerateJob, Message

MODEL = "m"
RELEASED = ["job", "cancel", "capacity", "usage", "resume"]


class SteppedLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now


class LocalMailbox:
    def __init__(self, name, everyone):
        self.id, self._everyone = name, everyone

    async def send(self, batches):
        for name, batch in batches.items():
            self._everyone[name]._peers[self.id].receive(read_batch(codec.encode(batch)))


class LocalPeers(RedisPeers):
    """Everything of RedisPeers but Redis."""

    def __init__(self, name, everyone):
        super().__init__("redis://127.0.0.1")  # It never connects.
        self.outage = None
        self._mailbox = LocalMailbox(name, everyone)
        everyone[name] = self


class InProcessFleet:
    """Clients ask `home`, and workers join `host`. With one coordinator, those are the same."""

    def __init__(self, coordinators, **settings):
        self._loop = SteppedLoop()
        self._peers = {}
        self._numbers = itertools.count()
        given = CoordinatorSettings.model_construct(coordinator_startup_grace=0, **settings)
        schedulers = []
        for name in map(str, range(coordinators)):
            peers = LocalPeers(name, self._peers) if coordinators > 1 else NoPeers()
            schedulers.append(Scheduler(given, peers))
            peers._scheduler = schedulers[-1]
        for one, other in itertools.permutations(self._peers, 2):
            self._peers[one]._meet(other)
        self.home, self.host = schedulers[0], schedulers[-1]

    def close(self):
        for task in asyncio.all_tasks(self._loop):
            task.cancel()
        self.settle()
        self._loop.close()

    def do(self, function, *args):
        """Call it inside the loop, and let everything that follows happen."""

        async def call():
            result = function(*args)
            return await result if asyncio.iscoroutine(result) else result

        task = self._loop.create_task(call())
        self.settle()
        while not task.done():
            self.wait(0.25)
        return task.result()

    def settle(self):
        async def turn():
            for _ in range(8):
                await asyncio.sleep(0)
                for peers in self._peers.values():
                    await peers._flush()

        self._loop.run_until_complete(turn())

    def wait(self, seconds):
        self._loop.now += seconds
        self.settle()

    def part(self):
        """The coordinators lose each other."""
        for peers in self._peers.values():
            self.do(peers._lose, peers._peers, "they have parted")

    def worker(self, name="w", slots=1, length=1000, released=False, at=None, model=MODEL, **more):
        features = None if released else Features(length, length + 1, **{"knows": KNOWN} | more)
        config = frames.WorkerConfig(frames.ModelConfig(model, length, length + 1), slots)
        capabilities = RELEASED if released else [*RELEASED, "features"]
        info = frames.WorkerInfo(config, {}, name, capabilities, features)
        return ScriptedWorker(self, at or self.host, info)

    def ask(self, text="Hi", job=None, at=None, model=MODEL, options=None, is_repeat=False, **more):
        job = job or GenerateJob([Message("user", text)])
        options = options or JobOptions(AffinityKey(str(next(self._numbers)), False), **more)
        client = RecordingClient()
        reading = client.read(at or self.home, model, job, options, is_repeat=is_repeat)
        client.task = self._loop.create_task(reading)
        self.settle()
        return client

    def ask_for_choices(self, count, **more):
        """A client for each. Their questions are their numbers, to tell them apart."""
        options = JobOptions(AffinityKey("choices", False), **more)
        return [self.ask(str(i), options=options, is_repeat=i > 0) for i in range(count)]


class RecordingClient:
    def __init__(self):
        self.events = []
        self.error = None
        self._ended = asyncio.Event()

    async def read(self, service, *request, is_repeat):
        try:
            withdraw = await service.submit(*request, self._hear, is_repeat)
        except ServiceError as error:
            self.error = error
            return
        try:
            await self._ended.wait()
        finally:
            self._ended.set()
            withdraw()

    def _hear(self, event):
        if self._ended.is_set():
            return
        if isinstance(event, ServiceError):
            self.error = event
        else:
            self.events.append(event)
        if isinstance(event, ServiceError | Finished):
            self._ended.set()

    @property
    def text(self):
        return "".join(event.text for event in self.events if isinstance(event, frames.Token))

    @property
    def outcome(self):
        """The whole answer, an error's code, or None so far."""
        if self.error:
            return self.error.code
        return self.text if self.events and isinstance(self.events[-1], Finished) else None


class ScriptedWorker:
    """`jobs` are those that it was sent, and that the test has not taken yet."""

    def __init__(self, fleet, scheduler, info):
        self.jobs, self.cancels, self.proceeds = [], [], []
        self._fleet, self._scheduler = fleet, scheduler
        self.connected = ConnectedWorker(info, self._hear)
        fleet.do(scheduler.join, self.connected)

    def take(self):
        return self.jobs.pop(0)

    def send(self, frame):
        def receive():
            if self.connected.receive(frame):
                self._scheduler.update(self.connected)

        self._fleet.do(receive)

    def resize(self, slots, **fields):
        self.send(frames.Capacity(slots, **fields))

    def die(self):
        def leave():
            self._scheduler.leave(self.connected)
            self.connected.disconnect(was_dismissed=False)

        self._fleet.do(leave)

    def _hear(self, frame):
        if isinstance(frame, to_worker.JobFrame):
            self.jobs.append(ScriptedAttempt(self, frame))
        elif isinstance(frame, to_worker.Cancel):
            self.cancels.append(frame.id)
        elif isinstance(frame, to_worker.Proceed):
            self.proceeds.append(frame.id)


class ScriptedAttempt:
    """Its methods chain."""

    def __init__(self, worker, frame):
        self.worker, self.id, self.job = worker, frame.id, frame.job
        self.fields = msgspec.to_builtins(frame.job)
        self.question = frame.job.messages[0].content if frame.job.messages else None
        self._text = ""

    def start(self, prompt_tokens=5, **fields):
        self.worker.send(frames.Started(self.id, prompt_tokens, **fields))
        return self

    def token(self, text, **fields):
        self._text += text
        self.worker.send(frames.Token(self.id, text, -1, None, **fields))
        return self

    def retry(self, deaths, is_ready=False):
        self.worker.send(frames.Retry(self.id, deaths, is_ready))
        return self

    def finish(self, **fields):
        self.worker.send(frames.GeneratedText(self.id, self._text, "eos_token", **fields))
        return self

    def fail(self, code="unavailable", error="it broke", **fields):
        self.worker.send(frames.Error(self.id, error, code, **fields))
        return self

    def answer(self, text="Done"):
        return self.start().token(text).finish()
