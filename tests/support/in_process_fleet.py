"""Schedulers with no sockets: workers are scripted frame by frame, and the test moves the clock.

With two schedulers, the clients' one and the workers' one exchange real batches in memory.
"""

import asyncio
import itertools

from worker import __version__
from worker.coordinator.redis.batches import read_batch
from worker.coordinator.redis.peers import RedisPeers
from worker.coordinator.scheduler.peers import Peers
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.service import AffinityKey, Finished, JobOptions, ServiceError
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.protocol import codec, to_worker
from worker.protocol import to_coordinator as frames
from worker.protocol.features import Features
from worker.protocol.job import GenerateJob, Message
from worker.protocol.replay import GRACE_SECONDS

MODEL = "m"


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


class LoopPeers(Peers):
    _readings = itertools.count()

    def now(self):
        """The test's clock, on which no two readings are the same."""
        return asyncio.get_running_loop().time() + next(self._readings) * 1e-9


class LocalPeers(LoopPeers, RedisPeers):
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
        self._stall_timeout = given.coordinator_stall_timeout
        self._workers, schedulers = [], []
        for name in map(str, range(coordinators)):
            peers = LocalPeers(name, self._peers) if coordinators > 1 else LoopPeers()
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
        """In one step, at whose end the links look for stalls and the coordinators report."""
        self._loop.now += seconds
        for peers in self._peers.values():
            peers._notice_all()
        for worker in self._workers:
            if worker.connected.is_linked:
                self._loop.call_soon(worker.connected.check_for_stalls, self._stall_timeout)
        self.settle()

    def part(self):
        """The coordinators lose each other."""
        for peers in self._peers.values():
            self.do(peers._lose, peers._peers, "they have parted")

    def worker(self, name="w", slots=1, length=1000, plain=False, at=None, model=MODEL, **more):
        """`more` are its features. A plain one speaks only Open-Assistant's protocol."""
        config = frames.WorkerConfig(frames.ModelConfig(model, length, length + 1), slots)
        info = frames.WorkerInfo(config, {}, name=name)
        if not plain:
            info.protocol, info.version = to_worker.PROTOCOL, __version__
            info.features = Features(length, length + 1, **more)
            info.identity = f"process-{next(self._numbers)}"
        return self.admit(info, at)

    def admit(self, info, at=None):
        self._workers.append(ScriptedWorker(self, at or self.host, info))
        return self._workers[-1]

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
        self.jobs, self.cancels = [], []
        self.info = info
        self._fleet = fleet
        self.connected = fleet.do(ConnectedWorker, info, scheduler.update)
        fleet.do(self.connected.link, self._hear)

    def take(self):
        return self.jobs.pop(0)

    def send(self, frame):
        self._fleet.do(self.connected.receive, frame)

    def resize(self, slots, **fields):
        self.send(frames.Capacity(slots, **fields))

    def drop(self):
        """Its link is lost. Unless it reconnects in time, its session ends."""

        def unlink():
            self.connected.unlink()
            end = self.connected.end, "link_lost", "its link was lost, and it did not return"
            self._expiry = asyncio.get_running_loop().call_later(GRACE_SECONDS, *end)

        self._fleet.do(unlink)

    def reconnect(self, holding=(), replay=()):
        """It goes on with its session: first the frames to `replay`, then the jobs it holds."""
        self._expiry.cancel()

        def catch_up():  # In one go, so that peers hear of it all in one batch.
            self.connected.link(self._hear, 0)
            for frame in [*replay, frames.Resumed(self._link_id, [work.id for work in holding])]:
                self.connected.receive(frame)

        self._fleet.do(catch_up)

    def die(self):
        """Its link and its session end at once."""

        def end():
            self.connected.unlink()
            self.connected.end("link_lost", "its link was lost")

        self._fleet.do(end)

    def _hear(self, frame):
        match frame:
            case to_worker.Accept():
                self._link_id = frame.id
            case to_worker.JobFrame():
                self.jobs.append(ScriptedAttempt(self, frame.id, frame.job))
            case {"request_type": "work"}:
                self.jobs.append(ScriptedAttempt(self, frame["id"], None))
            case to_worker.Cancel():
                self.cancels.append(frame.id)


class ScriptedAttempt:
    """Its methods chain."""

    def __init__(self, worker, id, job):
        self.worker, self.id, self.job = worker, id, job  # A plain worker gets no job.
        messages = getattr(job, "messages", None)
        self.question = messages[0].content if messages else None
        self._text = ""

    def start(self, prompt_tokens=5, **fields):
        self.worker.send(frames.Started(self.id, prompt_tokens, **fields))
        return self

    def token(self, text, **fields):
        self._text += text
        self.worker.send(frames.Token(self.id, text, -1, None, **fields))
        return self

    def progress(self, is_reading=False, is_waiting=False):
        self.worker.send(frames.Progress(self.id, is_reading, is_waiting))
        return self

    def finish(self, **fields):
        self.worker.send(frames.GeneratedText(self.id, self._text, "eos_token", **fields))
        return self

    def fail(self, code="server_error", error="it broke", **fields):
        self.worker.send(frames.Error(self.id, error, code, **fields))
        return self

    def answer(self, text="Done"):
        if self.job is not None:
            self.start()
        return self.token(text).finish()
