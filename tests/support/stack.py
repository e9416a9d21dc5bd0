"""The whole path: an official SDK, the real coordinator, real daemons and a server."""

from functools import cached_property

from tests.support.coordinator import CLIENT_KEY, PATIENCE, WORKER_KEY, coordinator, wait_until
from tests.support.daemon import daemon
from tests.support.vocabularies import SMOL_EOS, save_model, smol_tokenizer

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Oslo"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
TOOLS = [
    {"type": "function", "function": WEATHER},
    {"type": "function", "function": {"name": "clock"}},
]


class Stack:
    """Its model has SmolLM2's vocabulary, and any chat template."""

    def __init__(self, cleanup, server, folder, template, **coordinator_settings):
        self._cleanup = cleanup
        self.server = server
        self.hub = cleanup.enter_context(coordinator(**coordinator_settings))
        self.hub.model = str(save_model(folder, smol_tokenizer(), template, eos_token=SMOL_EOS))
        self.openai = self.hub.openai
        self.workers = {}

    @cached_property
    def anthropic(self):
        import anthropic  # Takes a second, which not every test needs to spend.

        client = anthropic.Anthropic(
            base_url=self.hub.url,
            api_key=CLIENT_KEY,
            max_retries=0,
            timeout=PATIENCE,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )
        return self._cleanup.enter_context(client)

    def add_worker(self, **settings):
        name = f"worker-{len(self.workers)}"
        defaults = {
            "BACKEND_URL": self.hub.backend_url,
            "API_KEY": WORKER_KEY,
            "WORKER_NAME": name,
            "INFERENCE_SERVER_URL": self.server.url,
            "MODEL_ID": self.hub.model,
            "MAX_TOTAL_LENGTH": 1024,
            "MAX_PARALLEL_REQUESTS": 4,
        }
        self.workers[name] = self._cleanup.enter_context(daemon(**defaults | settings))
        wait_until(lambda: f"Worker {name} joined" in self.hub.log, 90)

    def request(self, question="Hi", **fields):
        return {
            "model": self.hub.model,
            "messages": [{"role": "user", "content": question}],
        } | fields

    def whole(self, *args, **fields):
        return self.openai.chat.completions.create(**self.request(*args, **fields))

    def streamed(self, *args, **fields):
        """The completion that the client's accumulator makes of the stream."""
        request = self.request(*args, stream_options={"include_usage": True}, **fields)
        with self.openai.chat.completions.stream(**request) as stream:
            return stream.until_done().current_completion_snapshot


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
