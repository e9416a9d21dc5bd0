"""A scripted coordinator for one worker, which does nothing but note when frames arrive."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field

import msgspec
from aiohttp import web

from benchmarks.load_client import TimedReply
from benchmarks.process import PATIENCE, until
from worker.protocol import codec, replay, to_worker


@dataclass
class Pending:
    id: str
    reply: TimedReply = field(default_factory=TimedReply)
    started_at: float | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    async def result(self):
        await asyncio.wait_for(self.ended.wait(), PATIENCE)
        return self.reply


class Hub:
    def __init__(self):
        self._socket = None
        self._pending = {}
        self._ids = map(str, itertools.count())

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get(to_worker.PATH, self._serve)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"ws://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def linked(self):
        await until(lambda: self._socket is not None, "the worker's link")

    async def send(self, messages, tokens):
        job = {"task": "generate", "messages": messages, "sampling": {"max_new_tokens": tokens}}
        request_id = next(self._ids)
        frame = msgspec.json.encode({"request_type": "job", "id": request_id, "job": job}).decode()
        pending = self._pending[request_id] = Pending(request_id)
        await self._socket.send_str(frame)
        return pending

    async def ask(self, messages, tokens):
        pending = await self.send(messages, tokens)
        return (await pending.result()).checked()

    async def cancel(self, pending):
        await self._socket.send_json({"request_type": "cancel", "id": pending.id})

    async def _serve(self, request):
        socket = web.WebSocketResponse(compress=False)
        await socket.prepare(request)
        await socket.receive_str()  # The info frame.
        await socket.send_str(
            codec.encode(to_worker.Accept("", to_worker.PROTOCOL, "hub")).decode()
        )
        self._socket, receiver = socket, replay.Receiver()
        async for message in socket:
            if message.type is web.WSMsgType.TEXT:
                frames = msgspec.json.decode(message.data)
                for frame in frames if isinstance(frames, list) else [frames]:
                    self._note(frame)
                if receiver.count(len(message.data)):
                    await socket.send_str(
                        codec.encode(to_worker.Acknowledge("", receiver.received)).decode()
                    )
        return socket

    def _note(self, frame):
        pending = self._pending.get(frame.get("request_id"))
        match frame["response_type"]:
            case "token":
                pending.reply.add_text(frame["text"])
            case "started":
                pending.started_at = time.monotonic()
            case "generated_text" | "error":
                pending.reply.error = frame.get("error")
                self._pending.pop(pending.id).ended.set()
