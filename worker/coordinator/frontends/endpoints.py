"""Every route that runs jobs. The HTTP server and its OpenAPI document are made from this table."""

from typing import Any, NamedTuple

from worker.coordinator.frontends import openai_common
from worker.coordinator.frontends.completions.chat_request import (
    ChatRequest,
    parse_chat,
    parse_render,
)
from worker.coordinator.frontends.completions.completion_request import TextRequest, parse_text
from worker.coordinator.frontends.completions.completion_types import (
    ChatChoice,
    ChatDelta,
    CompletionBody,
    TextChoice,
)
from worker.coordinator.frontends.frontend import Frontend


class Endpoint(NamedTuple):
    paths: list[str]  # The document lists the first.
    summary: str
    frontend: Frontend
    takes: Any
    returns: Any
    streams: Any = None  # The type of a chunk.


ENDPOINTS = [
    Endpoint(
        ["/v1/chat/completions", "/chat/completions"],
        "Answer a conversation. Also served without /v1.",
        openai_common.frontend(parse_chat),
        takes=ChatRequest,
        returns=CompletionBody[ChatChoice],
        streams=CompletionBody[ChatDelta],
    ),
    Endpoint(
        ["/v1/completions"],
        "Continue a raw prompt.",
        openai_common.frontend(parse_text),
        takes=TextRequest,
        returns=CompletionBody[TextChoice],
        streams=CompletionBody[TextChoice],
    ),
    Endpoint(
        ["/v1/chat/render", "/chat/render"],
        "Describe a conversation's prompt without generating. Also served without /v1.",
        openai_common.frontend(parse_render),
        takes=ChatRequest,
        returns=dict[str, Any],
    ),
]
