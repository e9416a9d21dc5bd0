"""Every route that runs jobs. The HTTP server and its OpenAPI document are made from this table."""

from dataclasses import replace
from typing import Any, NamedTuple

from worker.coordinator.frontends import blocks, embeddings, openai_common, rerank, tokenize
from worker.coordinator.frontends.completions import chat_request, text_request, writer
from worker.coordinator.frontends.frontend import Frontend
from worker.coordinator.frontends.messages import request as message_request
from worker.coordinator.frontends.messages import writer as message_writer
from worker.coordinator.frontends.responses import request as response_request
from worker.coordinator.frontends.responses import shapes


class Endpoint(NamedTuple):
    paths: list[str]  # The document lists the first.
    summary: str
    frontend: Frontend
    takes: Any
    returns: Any
    example: dict[str, Any]  # A body.
    streams: Any = None  # The type of a chunk.


_QUESTION = "What is the capital of France?"
_CHAT: dict[str, Any] = {"model": "MODEL", "messages": [{"role": "user", "content": _QUESTION}]}

RESPONSES = replace(
    openai_common.frontend(None),
    encode_event=blocks.encode_named_event,
    end_of_stream=b"",
    streamed_errors=("context_length_exceeded",),  # Codex knows it only there.
)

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
        ["/v1/responses"],
        "Answer a conversation, in the shape of OpenAI's Responses API.",
        RESPONSES,
        takes=response_request.ResponseRequest,
        returns=shapes.ResponseBody,
        example={"model": "MODEL", "input": _QUESTION},
        streams=shapes.ResponseEvent,
    ),
    Endpoint(
        ["/v1/responses/input_tokens"],
        "Count the tokens of such a conversation's prompt.",
        RESPONSES,
        takes=response_request.ResponseRequest,
        returns=shapes.InputTokens,
        example={"model": "MODEL", "input": _QUESTION},
    ),
    Endpoint(
        ["/v1/messages"],
        "Answer a conversation, in the shape of Anthropic's Messages API.",
        message_writer.frontend(message_request.parse),
        takes=message_request.MessageRequest,
        returns=message_writer.MessageBody,
        example=_CHAT | {"max_tokens": 100},
        streams=message_writer.MessageEvent,
    ),
    Endpoint(
        ["/v1/messages/count_tokens"],
        "Count the tokens of such a conversation's prompt.",
        message_writer.frontend(message_request.parse_count),
        takes=message_request.CountRequest,
        returns=message_writer.TokenCount,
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
    Endpoint(
        ["/v1/rerank", "/v2/rerank", "/rerank"],
        "Rank documents by how well they answer a query. Also served with /v2, or without /v1.",
        openai_common.frontend(rerank.parse),
        takes=rerank.RerankRequest,
        returns=rerank.Ranking,
        example={"model": "MODEL", "query": _QUESTION, "documents": ["Rome", "Paris"]},
    ),
    Endpoint(
        ["/tokenize"],
        "Turn a text, or a conversation's prompt, into token ids.",
        openai_common.frontend(tokenize.parse_tokenize),
        takes=tokenize.TokenizeRequest,
        returns=tokenize.Tokens,
        example={"model": "MODEL", "prompt": _QUESTION},
    ),
    Endpoint(
        ["/detokenize"],
        "Turn token ids into text.",
        openai_common.frontend(tokenize.parse_detokenize),
        takes=tokenize.DetokenizeRequest,
        returns=tokenize.Detokenized,
        example={"model": "MODEL", "tokens": [100, 200]},
    ),
]
