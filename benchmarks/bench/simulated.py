"""Workers that are only a websocket, so that a few cores can play a whole fleet."""

import asyncio
import contextlib
import time

import aiohttp
import msgspec

from benchmarks import orders
from benchmarks.rig import MODEL
from worker import __version__
from worker.protocol import to_worker

_CONFIG = {"model_id": MODEL, "max_input_length": 4096, "max_total_length": 8192}


class SimulatedWorker:
    def __init__(self, http, url, slots):
        self._http = http
        self._url = url + to_worker.PATH
        self._slots = slots
        self.is_linked = False

    async def serve(self):
        """Until cancelled. It reconnects with no backoff, which is harsher than a real worker."""
        while True:
            with contextlib.suppress(aiohttp.ClientError, ConnectionError):
                await self._serve_one_link()
            self.is_linked = False
            await asyncio.sleep(0.1)

    async def _serve_one_link(self):
        headers = {"X-API-Key": "0000", "X-Protocol-Version": to_worker.VERSION}
        async with self._http.ws_connect(self._url, headers=headers) as socket:
            await _send(
                socket,
                config={"model_config": _CONFIG, "max_parallel_requests": self._slots},
                hardware_info={"gpus": [{"name": "Simulated GPU"}]},
                protocol=to_worker.PROTOCOL,
                version=__version__,
            )
            async with asyncio.TaskGroup() as answers:
                async for message in socket:
                    frame = msgspec.json.decode(message.data)
                    self.is_linked = True
                    if frame["request_type"] == "job":
                        answers.create_task(_answer(socket, frame["id"], frame["job"]))


async def _answer(socket, request_id, job):
    order = orders.parse(job["messages"][-1]["content"])
    count = job["sampling"]["max_new_tokens"]

    async def send(response_type, **fields):
        await _send(socket, response_type=response_type, request_id=request_id, **fields)

    await send("started", prompt_tokens=1)
    texts, began_at = [], time.monotonic()
    for number in range(count):
        await asyncio.sleep(began_at + number * order.interval - time.monotonic())
        texts.append(orders.stamp())
        await send("token", text=texts[-1], token_id=-1, log_prob=None)
    usage = {"prompt_tokens": 1, "completion_tokens": count}
    await send("generated_text", text="".join(texts), finish_reason="length", usage=usage)


async def _send(socket, **frame):
    await socket.send_frame(msgspec.json.encode(frame), aiohttp.WSMsgType.TEXT)


@contextlib.asynccontextmanager
async def simulated_workers(url, count, slots):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        workers = [SimulatedWorker(http, url, slots) for _ in range(count)]
        async with asyncio.TaskGroup() as tasks:
            links = [tasks.create_task(worker.serve()) for worker in workers]
            yield workers
            for link in links:
                link.cancel()
