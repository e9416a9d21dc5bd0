"""What the fields mean that many of the APIs' types have. A field's own `note` goes first."""

from worker.coordinator.frontends.fields import Object

_MEANINGS = {
    # In any object.
    "type": "Which kind of object this is.",
    "object": "Which kind of object this is.",
    "id": "Its unique name.",
    "index": "Its place in its list, from 0.",
    "output_index": "The item's place in the response's `output`.",
    "created": "When it was made, in Unix time.",
    "model": "The model's name.",
    "status": "How far it has come.",
    "metadata": "The client's own notes, which come back in the response.",
    # In conversations and answers.
    "previous_response_id": "The stored response whose conversation this goes on from.",
    "background": "The answer is stored as it is written, and needs no open connection.",
    "instructions": "The system prompt.",
    "messages": "The conversation, oldest first.",
    "message": "The whole answer.",
    "role": "Whose turn this is.",
    "content": "What is said.",
    "text": "The text.",
    "part": "One part of the item's content.",
    "delta": "What is new since the last event.",
    "refusal": "What the assistant said in declining. It is read as more content.",
    "reasoning": "Whether and how long the model thinks.",
    "reasoning_content": "What the model thought before it answered.",
    "thinking": "What the model thought before it answered.",
    "image_url": "The image, as a base64 data URL. No other URL is fetched.",
    "file_data": "The file, as a base64 data URL of a `text/` type.",
    "detail": "How closely to look at the image. It goes to the generation server.",
    "choices": "The answers, `n` for each prompt. A chunk has a piece of one.",
    "finish_reason": "Why the answer ended. Null until it has.",
    "stop_reason": "Why the answer ended. Null until it has.",
    "stop_sequence": "Which of `stop_sequences` ended the answer.",
    # Of tools and schemas.
    "tools": "The functions that the model may call.",
    "tool_choice": "Whether the model may, must or must not call a tool, or which one it must.",
    "mode": "`required` forces a call.",
    "parallel_tool_calls": "false keeps only the first call.",
    "tool_calls": "The calls that the assistant makes.",
    "function_call": "The older form of `tool_calls`.",
    "function": "The function to call.",
    "name": "The function's name.",
    "namespace": "The group that the function is in.",
    "description": "Tells the model what the function is for.",
    "strict": "Calls always fit the schema.",
    "arguments": "The call's arguments, as JSON text.",
    "call_id": "Pairs a call with its output.",
    "format": "Makes the answer JSON.",
    "schema": "The JSON Schema that the answer must fit.",
    # Of lengths.
    "max_tokens": "The answer is cut after so many tokens, its reasoning included.",
    "max_output_tokens": "The answer is cut after so many tokens, its reasoning included.",
    "truncation": "`auto` shortens an overlong prompt, and `disabled` refuses it.",
    "truncated": "Whether a prompt was shortened. Null if the worker does not say.",
    "stream_options": "What a stream has besides the answer.",
    "usage": "Token counts, at the end of the answer.",
    "prompt_tokens": "The prompt's length.",
    "input_tokens": "The prompt's length.",
    "completion_tokens": "The answer's length, its reasoning included.",
    "output_tokens": "The answer's length, its reasoning included.",
    "total_tokens": "The prompt's and the answer's lengths together.",
    "cached_tokens": "How many of the prompt's tokens the server had cached.",
    # Of log probabilities.
    "logprobs": "The tokens' log probabilities, if they were asked for.",
    "token": "The token's text.",
    "logprob": "The natural logarithm of its probability.",
    "bytes": "The token's text in UTF-8.",
    "top_logprobs": "The likeliest tokens at that place.",
    # Of errors.
    "error": "What went wrong.",
    "code": "The cause, for programs to tell apart.",
    # Where a request's field appears again, as a default or in the response.
    **dict.fromkeys(
        ["temperature", "top_k", "top_p", "chat_id", "chat_template_kwargs", "max_thinking_tokens"]
        + [f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")],
        "As the request's field of this name.",
    ),
}


def describe(components: dict[str, Object]) -> None:
    """Completes the schemas of an OpenAPI document."""
    for schema in components.values():
        for name, field in schema.get("properties", {}).items():
            if name in _MEANINGS:
                field.setdefault("description", _MEANINGS[name])
