"""Every route that runs jobs. The HTTP server and its OpenAPI document are made from this table."""

from typing import Any, NamedTuple

from worker.coordinator.frontends import embeddings, openai_common
from worker.coordinator.frontends.completions import chat_request, text_request, writer
from worker.coordinator.frontends.frontend import Frontend


class Endpoint(NamedTuple):
    paths: list[str]  # The document lists the first.
    summary: str
    frontend: Frontend
    takes: Any
    returns: Any
    example: dict[str, Any]  # A body.
    streams: Any = None  # The type of a chunk.


_QUESTION = "What is the capital of France?"
_CHAT = {"model": "MODEL", "messages": [{"role": "user", "content": _QUESTION}]}

ENDPOINTS = [
    Endpoint(
        ["/v1/chat/completions", "/chat/completions"],
        "Answer a conversation. Also served without /v1.",
        openai_common.frontend(chat_request.parse),
        takes=chat_request.ChatRequest,
        returns=writer.CompletionBody[writer.ChatChoice],
        example=_CHAT,
        streams=writer.CompletionBody[writer.ChatDelta],
    ),
    Endpoint(
        ["/v1/completions"],
        "Continue a raw prompt.",
        openai_common.frontend(text_request.parse),
        takes=text_request.TextRequest,
        returns=writer.CompletionBody[writer.TextChoice],
        example={"model": "MODEL", "prompt": "1, 2, 3,", "max_tokens": 6},
        streams=writer.CompletionBody[writer.TextChoice],
    ),
    Endpoint(
        ["/v1/chat/render", "/chat/render"],
        "Describe a conversation's prompt without generating. Also served without /v1.",
        openai_common.frontend(chat_request.parse_render),
        takes=chat_request.ChatRequest,
        returns=dict[str, Any],
        example=_CHAT,
    ),
    Endpoint(
        ["/v1/embeddings"],
        "Turn texts into vectors.",
        openai_common.frontend(embeddings.parse),
        takes=embeddings.EmbeddingRequest,
        returns=embeddings.EmbeddingList,
        example={"model": "MODEL", "input": [_QUESTION, "Paris"]},
    ),
]
