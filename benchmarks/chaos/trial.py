"""One chaos run: clients ask for stories while faults strike, until there were enough of both."""

import asyncio
import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass, field

from benchmarks import stories
from benchmarks.chaos import background_client, faults, verdict
from benchmarks.chaos.fleet import MACHINE_MODELS, SLOTS, assemble
from benchmarks.chaos.growth import Growth
from benchmarks.load_client import LoadClient
from benchmarks.orders import Order
from benchmarks.rig import Rig
from tests.support.swapping_server import answer_of
from tests.support.vocabularies import smol_tokenizer

_SECONDS_BETWEEN_FAULTS = 0.85


@dataclass(frozen=True)
class Plan:
    seed: int = 1
    requests: int = 20_000
    faults: int = 500
    workers: int = 4
    time_limit: int = 1800
    redis: bool = False
    token_interval: float = 0.005
    clients_per_worker: int = SLOTS  # A quarter as many again ask in the background.
    tour: tuple = ()  # Kinds of fault that strike one after another, in place of the schedule.


@dataclass
class Outcome:
    answers: Counter = field(default_factory=Counter)  # By verdict, or "exact".
    faults: Counter = field(default_factory=Counter)  # By kind.
    in_background: int = 0  # Of the answers.
    hand_overs: int = 0
    continuations: int = 0  # Calls that brought a server part of an answer.
    resumptions: int = 0  # Of a worker's session, on a new link.
    set_asides: int = 0
    hidden_deaths: int = 0
    resources: list = field(default_factory=list)
    failures: list = field(default_factory=list)


class Trial:
    def __init__(self, plan, folder):
        """The processes' logs and the list of faults go to `folder`."""
        self.outcome = Outcome()
        self._plan = plan
        self._folder = folder
        self._numbers = itertools.count()
        self._struck = []
        self._is_over = False

    async def run(self):
        async with Rig(self._folder) as rig, LoadClient() as client:
            fleet = await assemble(rig, self._plan.workers, self._plan.redis)
            growth = Growth([fleet.coordinators[0], fleet.veteran.process])
            try:
                async with asyncio.timeout(self._plan.time_limit), asyncio.TaskGroup() as tasks:
                    for _ in range(clients := self._plan.workers * self._plan.clients_per_worker):
                        tasks.create_task(self._keep_asking(client, fleet))
                    for model in MACHINE_MODELS:
                        tasks.create_task(self._keep_asking(client, fleet, model))
                    for _ in range(clients // 4):
                        tasks.create_task(self._keep_asking_in_background(client, fleet))
                    if self._plan.tour:
                        for fault in faults.tour(self._plan.seed, fleet, self._plan.tour):
                            await self._strike(fault, [])
                    else:
                        await self._keep_striking(fleet, growth)
                    self._is_over = True
            except* Exception as errors:  # A process died or did not recover, or time ran out.
                self.outcome.failures += [f"stopped early: {e!r}" for e in errors.exceptions]
        self._sum_up(growth)
        return self.outcome

    async def _keep_asking(self, client, fleet, machine_model=None):
        while not self._is_over:
            order = Order(f"{self._plan.seed}-{next(self._numbers)}", self._plan.token_interval)
            if machine_model:
                expected = stories.ExpectedAnswer(answer_of(machine_model), finish_reason="stop")
                story = stories.Story([], {"model": machine_model}, expected)
            else:
                story = stories.compose(order.story, smol_tokenizer())
            coordinator = fleet.balancer.pick()
            messages = story.preface + order.messages
            reply = await client.chat(coordinator.url, messages, order.story, **story.request)
            kind = verdict.judge(story.expected, reply)
            if reply.error and verdict.is_a_beginning(story.expected, reply):
                excuses = (fault.excuse(coordinator, reply) for fault in self._struck)
                kind = next(filter(None, excuses), kind)
            await self._count(kind, order, story, reply)

    async def _keep_asking_in_background(self, client, fleet):
        """No fault excuses the loss of such an answer."""
        coordinators = [*fleet.coordinators, *fleet.twins]
        while not self._is_over:
            order = Order(f"{self._plan.seed}-{next(self._numbers)}", self._plan.token_interval)
            story = stories.compose(order.story, smol_tokenizer())
            if background_client.can_ask_for(story):
                messages = story.preface + order.messages
                reply = await background_client.ask(client.http, coordinators, story, messages)
                self.outcome.in_background += 1
                await self._count(verdict.judge(story.expected, reply), order, story, reply)

    async def _count(self, kind, order, story, reply):
        self.outcome.answers[kind or "exact"] += 1
        if kind in verdict.KINDS:
            self._note_failure(
                f"{time.strftime('%X')} story {order.story} was {kind}: {reply.error or ''}\n"
                f"  expected {story.expected}\n  received {reply.answer}"
            )
        if kind:
            await asyncio.sleep(1)  # Refusals come at once, and would flood the run.

    async def _keep_striking(self, fleet, growth):
        plan, outcome = self._plan, self.outcome
        latest = {}  # Each victim's last fault, by the victim's name.
        last_of_kind = {}
        async with asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(growth.watch())
            for fault in faults.schedule(plan.seed, fleet):
                if (
                    outcome.faults.total() >= plan.faults
                    and outcome.answers.total() >= plan.requests
                    and len(last_of_kind) == len(faults.kinds_for(fleet))
                ):
                    watcher.cancel()  # In the calm that follows, connection pools fill up.
                    return
                names = [victim.name for victim in fault.victims]
                earlier = [latest[n] for n in names if n in latest and not latest[n].done()]
                last = last_of_kind.get(type(fault))
                if earlier and last and (fault.may_be_skipped or not last.done()):
                    await asyncio.sleep(0.02)
                    continue
                last_of_kind[type(fault)] = task = tasks.create_task(self._strike(fault, earlier))
                latest |= dict.fromkeys(names, task)
                await asyncio.sleep(_SECONDS_BETWEEN_FAULTS)

    async def _strike(self, fault, earlier):
        await asyncio.gather(*earlier)
        await fault.ready()
        # Real faults do not wait for a request. Struck at once, a target that has just come back
        # would always die under the very request that is being tried again.
        await asyncio.sleep(random.random())
        self._record(fault)
        await fault.strike()
        self.outcome.hidden_deaths += fault.hidden_deaths
        if fault.problem:
            self._note_failure(fault.problem)
        await fault.mend()

    def _note_failure(self, description):
        self.outcome.failures.append(description)
        with (self._folder / "failures.txt").open("a") as log:
            print(description, file=log)

    def _record(self, fault):
        self._struck.append(fault)
        kind = type(fault).__name__
        self.outcome.faults[kind] += 1
        with (self._folder / "faults.txt").open("a") as log:
            print(time.strftime("%X"), kind, fault.target.name, f"{fault.severity:.2f}", file=log)

    def _sum_up(self, growth):
        outcome = self.outcome
        for path in self._folder.glob("*.log"):
            log = path.read_text(errors="replace")
            outcome.hand_overs += log.count("An answer was interrupted")
            outcome.continuations += log.count("\ncontinued ")
            outcome.resumptions += log.count(" is back: ")
            outcome.set_asides += log.count("Set aside for ")
            if "Traceback" in log or " ERROR " in log:
                outcome.failures.append(f"{path.name} holds an error")
        outcome.resources = growth.rows()
        grown = (row["resource"] for row in outcome.resources if row["trend"] == "grew")
        outcome.failures += [f"{resource} grew" for resource in grown]
