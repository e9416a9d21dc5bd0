"""What agents need of all three APIs: calls in pieces, and results that never end a session."""

import base64

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.frontends import PIXEL, Route, token, user
from worker.coordinator.service import Begun, Finished
from worker.coordinator.token_log import TokenLog
from worker.coordinator.tool_images import IMAGE_NOTE
from worker.protocol.job import MAX_IMAGES, Image
from worker.protocol.to_coordinator import ToolCall, Usage

CHAT = Route("/v1/chat/completions", messages=[user("Hi")])
RESPONSES = Route("/v1/responses", input="Hi")
MESSAGES = Route("/v1/messages", messages=[user("Hi")], max_tokens=100)
ARGUMENTS = '{"path": "a", "text": "é"}'
NOTES = base64.b64encode("\ufeffÉtape 1".encode()).decode()


def piece(index, name, arguments):
    return token("", tool_calls=(ToolCall(index, name, arguments),))


def answer(route, tokens, reason="eos_token", **fields):
    return route.answer([Begun("w"), *tokens, Finished(reason, Usage(5, 9))], **fields)


@settings(max_examples=25)
@given(st.lists(st.integers(0, len(ARGUMENTS)), max_size=3).map(sorted), st.booleans())
def test_pieces_of_calls_fold_into_whole_calls(cuts, is_held):
    first, *rest = (ARGUMENTS[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
    tokens = [piece(0, "save", first), *(piece(0, "", each) for each in rest)]
    tokens += [token("Next."), piece(1, "stop", "{"), piece(1, "", "}")]
    if is_held:
        log = TokenLog()
        for each in tokens:
            log.add(each)
        tokens = [*log.replay()]
        assert len(tokens) == 3
    expected = [("save", ARGUMENTS), ("stop", "{}")]
    calls = answer(CHAT, tokens)[1]["choices"][0]["message"]["tool_calls"]
    assert [(c["function"]["name"], c["function"]["arguments"]) for c in calls] == expected
    save, _, stop = answer(RESPONSES, tokens)[1]["output"]
    assert [(c["name"], c["arguments"]) for c in (save, stop)] == expected
    save, text, stop = answer(MESSAGES, tokens, stream=True)[1]["content"]
    assert (save["input"], text["text"], stop["input"]) == ({"path": "a", "text": "é"}, "Next.", {})


def test_only_a_calls_first_piece_names_it():
    tokens = [piece(0, "save", "{"), piece(0, "", "}")]
    chunks, _ = answer(CHAT, tokens)
    first, second = (chunk["choices"][0]["delta"]["tool_calls"][0] for chunk in chunks[1:3])
    assert first.keys() == {"id", "type", "function", "index"}
    assert second == {"index": 0, "function": {"arguments": "}"}}
    message = answer(CHAT, tokens, functions=[{"name": "save"}])[1]["choices"][0]["message"]
    assert message["function_call"] == {"name": "save", "arguments": "{}"}


def test_a_call_that_is_cut_is_partial():
    tokens = [piece(0, "save", cut := '{"path": "a", "text": "hal')]
    [choice] = answer(CHAT, tokens, "length")[1]["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["arguments"]) == ("length", cut)
    [call] = answer(RESPONSES, tokens, "length")[1]["output"]
    assert (call["status"], call["arguments"]) == ("incomplete", cut)
    message = answer(MESSAGES, tokens, "length", stream=True)[1]
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {"path": "a"})


def test_a_chats_usage_counts_reasoning():
    usage = Usage(5, 9, reasoning_tokens=6)
    _, whole = CHAT.answer([Begun("w"), Finished("eos_token", usage)], usage)
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": 6}


def outputs(*results):
    """A Responses input in which each (id, output) has a call, in the order of the ids."""
    call = {"type": "function_call", "name": "read", "arguments": "{}"}
    calls = [call | {"call_id": id_} for id_, _ in sorted(results, key=lambda each: each[0])]
    output = {"type": "function_call_output"}
    return [user("?"), *calls, *(output | {"call_id": i, "output": o} for i, o in results)]


@pytest.mark.parametrize(("ids", "order"), [("cab", "120"), ("bab", "012")])
def test_results_follow_the_order_of_calls_that_have_ids_of_their_own(ids, order):
    job = RESPONSES.job(input=outputs(*zip(ids, "012", strict=True)))
    assert "".join(message.content for message in job.messages[2:]) == order


def tool_result(*blocks):
    return [user([{"type": "tool_result", "tool_use_id": "a", "content": blocks}])]


@pytest.mark.parametrize(
    "block",
    [
        {"source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}},
        {"source": {"type": "base64", "media_type": "text/plain", "data": "/w=="}},
        {"source": {"type": "url", "url": "https://example.org/a.pdf"}},
        {"type": "image", "source": {"type": "file", "file_id": "f"}},
    ],
)
def test_an_unreadable_file_is_a_note_from_a_tool_and_a_refusal_from_the_user(block):
    block = {"type": "document"} | block
    [message] = MESSAGES.job(messages=tool_result(block)).messages
    assert message.content.startswith("[The tool returned") and not message.parts
    refusal = MESSAGES.refusal(messages=[user([block])])
    assert refusal.param.startswith("messages[0].content[0].source")


def test_a_pdf_in_a_functions_output_is_a_note():
    pdf = {"type": "input_file", "file_data": "data:application/pdf;base64,JVBE"}
    assert "application/pdf" in RESPONSES.job(input=outputs(("a", [pdf]))).messages[-1].content


def test_an_image_by_id_is_a_note_from_a_tool_and_a_refusal_from_the_user():
    image = {"type": "input_image", "file_id": "f"}
    assert RESPONSES.job(input=outputs(("a", [image]))).messages[-1].content == IMAGE_NOTE
    assert RESPONSES.refusal(input=[user([image])]).param == "input[0].content[0].file_id"


def test_only_a_tools_document_may_ask_for_citations():
    source = {"type": "text", "data": "Read me"}
    document = {"type": "document", "source": source, "citations": {"enabled": True}}
    assert MESSAGES.job(messages=tool_result(document)).messages[0].content == "Read me"
    refusal = MESSAGES.refusal(messages=[user([document])])
    assert refusal.param == "messages[0].content[0].citations"


def test_plain_text_documents_are_read():
    data = {"file_data": f"data:text/plain;base64,{NOTES}"}
    source = {"type": "text", "media_type": "text/plain", "data": "1"}
    jobs = [
        CHAT.job(messages=[user([{"type": "file", "file": data}])]),
        RESPONSES.job(input=[user([{"type": "input_file", **data}])]),
        MESSAGES.job(messages=[user([{"type": "document", "title": "Step", "source": source}])]),
    ]
    assert [job.messages[0].content for job in jobs] == ["Étape 1", "Étape 1", "Step\n1"]


def test_tools_images_that_are_too_many_or_only_links_become_notes():
    urls = [PIXEL] * (MAX_IMAGES + 1) + ["https://example.org/a.png"]
    images = [{"type": "input_image", "image_url": url} for url in urls]
    parts = RESPONSES.job(input=outputs(("a", images))).messages[-1].parts
    assert parts == [IMAGE_NOTE, *[Image(PIXEL)] * MAX_IMAGES, IMAGE_NOTE]


def test_fields_that_steer_only_the_makers_own_servers_pass():
    fields = {"diagnostics": {}, "inference_geo": "us", "fallbacks": [], "safeguards": [{}]}
    assert MESSAGES.job(**fields, thinking={"type": "between_tools"}) == MESSAGES.job()
    fields = {"context_management": [], "reasoning": {"mode": "standard"}, "storage_routing": {}}
    assert RESPONSES.job(**fields) == RESPONSES.job()
