"""A real coordinator and one real worker in front of a real server, set up as a user would."""

import base64
import contextlib
import io
from dataclasses import dataclass

import openai
from PIL import Image, ImageDraw

from tests.support.coordinator import WORKER_KEY, Coordinator, coordinator, wait_until
from tests.support.daemon import Daemon, daemon
from tests.support.real_servers import RealServer

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 16}
SLOW_MODEL_PATIENCE = 120


@dataclass(frozen=True)
class Fleet:
    server: RealServer
    hub: Coordinator
    worker: Daemon
    client: openai.OpenAI  # Of the coordinator.
    direct: openai.OpenAI  # Of the server itself.

    def chat(self, messages, **fields):
        request = {"model": self.hub.model, "messages": messages} | GREEDY | fields
        return self.client.chat.completions.create(**request)

    def chat_directly(self, messages, **fields):
        request = {"model": self.hub.model, "messages": messages} | GREEDY | fields
        return self.direct.chat.completions.create(**request)


@contextlib.contextmanager
def fleet_of(server, **settings):
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(lambda: print(server.log[-3000:]))  # pytest shows it when a test fails.
        hub = cleanup.enter_context(coordinator())
        defaults = {
            "BACKEND_URL": hub.backend_url,
            "API_KEY": WORKER_KEY,
            "INFERENCE_SERVER_URL": server.url,
        }
        worker = cleanup.enter_context(daemon(**defaults | settings))
        wait_until(lambda: " joined" in hub.log or worker.process.poll() is not None, 90)
        [hub.model] = wait_until(hub.models)
        client = hub.openai.with_options(timeout=SLOW_MODEL_PATIENCE)
        yield Fleet(server, hub, worker, client, client.with_options(base_url=f"{server.url}/v1"))


def outcome(completion):
    """What must be the same through the fleet as directly."""
    [choice], usage = completion.choices, completion.usage
    text = choice.text if completion.object == "text_completion" else choice.message.content
    return text, choice.finish_reason, usage.prompt_tokens, usage.completion_tokens


def about_a_circle(color):
    """A conversation whose question only its image can answer."""
    image, png = Image.new("RGB", (256, 256), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill=color)
    image.save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What color is the circle?"},
    ]
    return [{"role": "user", "content": parts}]
