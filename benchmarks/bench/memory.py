"""The coordinator's peak memory under the costliest requests, with clients that read late."""

import asyncio
import base64
import io
import random
import re
import struct
from collections import Counter
from pathlib import Path

import aiohttp
import msgspec

from benchmarks import command
from benchmarks.process import until
from benchmarks.rig import joined
from worker import __version__
from worker.protocol import to_worker

_CHAT = "/v1/chat/completions"
_HI = [{"role": "user", "content": "Hi"}]
_LOGPROBS = {"model": "logprobs", "messages": _HI, "logprobs": True, "top_logprobs": 20}
_PROSE = {"model": "prose", "max_tokens": 2**21}

# Each is a route and a body. The model's name tells a worker how to answer.
_VECTORS = "/v1/embeddings", {"model": "vectors", "input": ["a"] * 2048}
_CHOICES = _CHAT, _LOGPROBS | {"n": 32, "max_tokens": 1024}
_STREAM = _CHAT, _LOGPROBS | {"stream": True, "max_tokens": 16_384}
_ECHO = "/v1/completions", {"model": "echo", "prompt": "Hi", "logprobs": 20, "max_tokens": 40_000}
_TEXTS = [
    (_CHAT, _PROSE | {"messages": _HI}),
    ("/v1/messages", _PROSE | {"messages": _HI}),
    ("/v1/responses", {"model": "prose", "input": "Hi", "max_output_tokens": 2**21}),
    (
        "/v1/responses",
        {"model": "prose", "input": "Hi", "max_output_tokens": 2**21, "stream": True},
    ),
]
_BODY = _CHAT, {"model": "busy", "messages": [{"role": "user", "content": "😀" + "x" * 15 * 2**20}]}

_MIXES = {
    "2,048 vectors of 4,096 floats": [_VECTORS],
    "32 choices of 1,024 tokens with 20 logprobs": [_CHOICES],
    "20 requests for those vectors": [_VECTORS] * 20,
    "all kinds at once": [
        *[_BODY] * 60,
        *[_VECTORS, _CHOICES, _STREAM] * 10,
        *_TEXTS * 3,
        *[_ECHO] * 2,
    ],
}

_RANDOM = random.Random(0)
_VECTOR = struct.pack("<4096f", *(_RANDOM.random() for _ in range(4096)))
_TOP = [[f" word{number}", -_RANDOM.random()] for number in range(20)]
_ENTRY = msgspec.Raw(msgspec.json.encode({"token": "word", "logprob": -0.5, "top": _TOP}))
_TOKENS_PER_FRAME = {"logprobs": 16, "echo": 40_000, "prose": 4096}


async def measure(rig, options):
    rows = []
    for name, requests in _MIXES.items():
        redis = await rig.redis() if options.redis else None
        coordinators = await rig.service(redis, COORDINATOR_QUEUE_SIZE=2000)
        outcomes = await _run(coordinators, requests)
        row = {"mix": name, "peak MiB": _peak_mib(coordinators[0])}
        if redis:
            row["the workers' coordinator"] = _peak_mib(coordinators[1])
        rows.append(row | {"outcomes": ", ".join(f"{n} {each}" for each, n in outcomes.items())})
        command.progress(f"  {rows[-1]}")
        for process in filter(None, [*coordinators, redis]):
            process.kill()
    return {"Peak resident size, each mix on a new coordinator": rows}


def _peak_mib(process):
    status = Path(f"/proc/{process.stats.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024


async def _run(coordinators, requests):
    """No client reads, and no large body is answered, until the workers have nothing else to do."""
    may_read, running = asyncio.Event(), set()
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(600)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        models = {body["model"] for _, body in requests}
        before = sum(each.log().count(" joined") for each in coordinators)
        url = coordinators[-1].url + to_worker.PATH
        workers = [asyncio.create_task(_work(http, url, m, may_read, running)) for m in models]
        await joined(coordinators, before + len(models))
        encoded = {id(body): body for _, body in requests}
        encoded = {key: msgspec.json.encode(body) for key, body in encoded.items()}
        clients = []
        for route, body in requests:
            asking = _ask(http, coordinators[0].url + route, encoded[id(body)], may_read)
            clients.append(asyncio.create_task(asking))
            await asyncio.sleep(0.05)
        await asyncio.sleep(3)
        await until(lambda: not running, "the workers to finish", seconds=600)
        may_read.set()
        outcomes = Counter(await asyncio.gather(*clients))
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
    return dict(sorted(outcomes.items()))


async def _ask(http, url, body, may_read):
    try:
        async with http.post(url, data=io.BytesIO(body)) as response:
            await may_read.wait()
            ending = b""
            async for piece in response.content.iter_any():
                ending = (ending + piece)[-500:]
    except aiohttp.ClientError:
        return "disconnected"
    if response.status != 200:
        return f"got {response.status}"
    return "broke off" if b'"error":{' in ending else "whole"


async def _work(http, url, model, may_read, running):
    """A worker that answers as fast as its link takes it."""
    lengths = {"max_input_length": 2**24, "max_total_length": 2**25}
    task = "embed" if model == "vectors" else "generate"
    headers = {"X-API-Key": "0000", "X-Protocol-Version": to_worker.VERSION}
    async with http.ws_connect(url, headers=headers, max_msg_size=0) as socket:
        await socket.send_json(
            {
                "config": {"model_config": {"model_id": model}, "max_parallel_requests": 64},
                "hardware_info": {},
                "protocol": to_worker.PROTOCOL,
                "version": __version__,
                "features": lengths | {"task": task},
            }
        )
        cancelled, turn = set(), asyncio.Lock()

        async def answer(request_id, job):
            if model == "busy":
                await may_read.wait()
            for frame in _frames(model, job):
                if request_id in cancelled:
                    frame = {"response_type": "error", "code": "cancelled", "error": ""}
                async with turn:  # Or 64 large frames would wait in this process.
                    data = msgspec.json.encode(frame | {"request_id": request_id})
                    await socket.send_frame(data, aiohttp.WSMsgType.TEXT)
                    await asyncio.sleep(0)
                if frame["response_type"] == "error":
                    break
            await asyncio.sleep(1)  # Its slot's next job is on its way.
            running.discard(request_id)

        async with asyncio.TaskGroup() as answers:
            async for message in socket:
                frame = msgspec.json.decode(message.data)
                if frame["request_type"] == "cancel":
                    cancelled.add(frame["id"])
                elif frame["request_type"] == "job":
                    if model != "busy":
                        running.add(frame["id"])
                    answers.create_task(answer(frame["id"], frame["job"]))


def _frames(model, job):
    yield {"response_type": "started", "prompt_tokens": 1}
    result = {"response_type": "generated_text", "text": "", "finish_reason": "length"}
    if model == "vectors":
        vector = base64.b64encode(_VECTOR).decode()
        result["embeddings"] = [vector] * len(job["inputs"])
    elif count := _TOKENS_PER_FRAME.get(model):
        frames, text = job["sampling"]["max_new_tokens"] // count, "😀" + "word" * (count - 1)
        token = {"response_type": "token", "text": text, "token_id": -1, "log_prob": None}
        logprobs = [] if model == "prose" else [_ENTRY] * count
        yield from [token | {"tokens": count, "logprobs": logprobs}] * frames
        result["text"] = text * frames
    yield result
