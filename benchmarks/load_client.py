"""Streams answers over HTTP, and never tries twice."""

import contextlib
import time
from dataclasses import dataclass, field

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.process import PATIENCE
from benchmarks.rig import MODEL
from benchmarks.stories import ExpectedAnswer


@dataclass
class TimedReply:
    """One request, as its asker saw it."""

    answer: ExpectedAnswer = field(default_factory=ExpectedAnswer)
    error: str | None = None
    prompt_tokens: int | None = None
    worker: str | None = None
    may_retry: bool = True  # As the official SDKs read the response.
    is_cut_off: bool = False  # The connection broke, which `error` describes.
    asked_at: float = field(default_factory=time.monotonic)
    arrivals: list = field(default_factory=list)  # Of (time, text).

    def add_text(self, text):
        if text:
            self.arrivals.append((time.monotonic(), text))

    @property
    def first_token_seconds(self):
        return self.arrivals[0][0] - self.asked_at

    def checked(self):
        if self.error:
            raise RuntimeError(f"A request failed: {self.error}")
        return self


class LoadClient(contextlib.AsyncExitStack):
    def __init__(self, reuses_connections=True, key=None, patience=PATIENCE):
        super().__init__()
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=not reuses_connections),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=patience),
        )
        self.push_async_callback(self.http.close)

    async def chat(self, url, messages, request_id=None, **fields):
        """Ask an OpenAI-compatible endpoint. A failure is the reply's `error`."""
        body = {"model": MODEL, "messages": messages, "stream": True}
        body |= {"stream_options": {"include_usage": True}} | fields
        reply, last = TimedReply(), None
        headers = {"X-Request-Id": request_id} if request_id else None
        async for last in self._events(f"{url}/v1/chat/completions", body, reply, headers):
            if last != b"[DONE]":
                _fold(msgspec.json.decode(last), reply)
        if last != b"[DONE]":
            reply.error = reply.error or "the stream ended without [DONE]"
        reply.answer.content = "".join(text for _, text in reply.arrivals)
        return reply

    async def generate(self, url, order, tokens):
        """Ask a scripted TGI server itself."""
        body = {"inputs": order.prompt, "parameters": {"max_new_tokens": tokens}}
        reply = TimedReply()
        async for data in self._events(f"{url}/generate_stream", body, reply):
            reply.add_text(msgspec.json.decode(data).get("token", {}).get("text"))
        return reply

    async def gauge(self, url, name):
        async with self.http.get(f"{url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return int(sum(each.value for f in families if f.name == name for each in f.samples))

    async def _events(self, url, body, reply, headers=None):
        try:
            async with self.http.post(url, json=body, headers=headers) as response:
                if response.status != 200:
                    reply.error = f"HTTP {response.status}: {await response.text()}"
                    reply.may_retry = response.headers.get("X-Should-Retry") != "false"
                    return
                reply.worker = response.headers.get("X-Worker-Name")
                async for line in response.content:
                    if line.startswith(b"data:"):
                        yield line.removeprefix(b"data:").strip()
        except (aiohttp.ClientError, TimeoutError) as error:
            reply.error, reply.is_cut_off = repr(error), not isinstance(error, TimeoutError)


def _fold(chunk, reply):
    answer = reply.answer
    if "error" in chunk:
        reply.error = str(chunk["error"])
    if usage := chunk.get("usage"):
        reply.prompt_tokens = usage["prompt_tokens"]
        answer.completion_tokens = usage["completion_tokens"]
    for choice in chunk.get("choices", ()):
        delta = choice["delta"]
        reply.add_text(delta.get("content"))
        answer.reasoning += delta.get("reasoning_content") or ""
        for call in delta.get("tool_calls") or ():
            while len(answer.tool_calls) <= call["index"]:
                answer.tool_calls.append(["", ""])
            for position, part in enumerate(["name", "arguments"]):
                answer.tool_calls[call["index"]][position] += call["function"].get(part) or ""
        if reason := choice.get("finish_reason"):  # Added up, so that a second one shows.
            answer.finish_reason = (answer.finish_reason or "") + reason
