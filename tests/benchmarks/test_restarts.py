import asyncio
import itertools
from collections import Counter

from benchmarks import stories
from benchmarks.balancer import Balancer
from benchmarks.chaos import verdict
from benchmarks.load_client import LoadClient
from benchmarks.orders import Order
from benchmarks.process import until
from benchmarks.rig import Rig, joined
from tests.support.vocabularies import smol_tokenizer

WORKERS, SLOTS = 2, 4


async def restart_everything_under_load():
    verdicts, numbers, is_over = Counter(), itertools.count(), False

    async def keep_asking():
        while not is_over:
            order = Order(f"rolling-{next(numbers)}", interval=0.02)
            story = stories.compose(order.story, smol_tokenizer())
            messages = story.preface + order.messages
            reply = await client.chat(balancer.pick().url, messages, **story.request)
            verdicts[reply.error or verdict.judge(story.expected, reply) or "exact"] += 1

    async def under_load():
        enough = verdicts.total() + WORKERS * SLOTS
        await until(lambda: verdicts.total() > enough, "answers")

    async with Rig() as rig, LoadClient() as client:
        server = await rig.server(dialect="vllm")
        coordinators = await rig.service(await rig.redis())
        balancer = Balancer(coordinators)
        workers = await asyncio.gather(
            *(
                rig.worker(coordinators, [server], f"worker-{n}", MAX_PARALLEL_REQUESTS=SLOTS)
                for n in range(WORKERS)
            )
        )
        await joined(coordinators, WORKERS)
        async with asyncio.TaskGroup() as tasks:
            for _ in range(WORKERS * SLOTS):
                tasks.create_task(keep_asking())
            for worker in workers:
                await under_load()
                await worker.terminate()
                await worker.start()
            for coordinator in coordinators:
                await under_load()
                await balancer.terminate(coordinator)
                await balancer.start(coordinator)
            await under_load()
            is_over = True
    return verdicts


def test_a_rolling_restart_of_all_workers_and_both_coordinators_loses_nothing():
    verdicts = asyncio.run(restart_everything_under_load())
    print(verdicts)
    assert set(verdicts) == {"exact"}
