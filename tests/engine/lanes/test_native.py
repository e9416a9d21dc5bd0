"""The native lane gives the same events on every server's chat route."""

import copy
import json
import re

import pytest

from tests.support import dialects
from tests.support.engine import tiny_model
from tests.support.lanes import identified, pool_of, scripted, smol_model, wait_until_idle
from tests.support.scripted_server import (
    DROP,
    FOREVER,
    End,
    Http,
    Invocation,
    Thought,
    always,
    event,
    in_turn,
)
from tests.support.turns import joined
from worker.engine.failures import ServerError
from worker.engine.lanes.native import NativeLane
from worker.protocol.job import GenerateJob, Image, JobError, Message, Sampling
from worker.protocol.to_coordinator import Progress, Token, Usage

PIXEL = "data:image/png;base64,iVBORw0KGgo="
PICTURE = Message("user", "What is it?", parts=["What is it?", Image(PIXEL)])
TOOL = {"type": "function", "function": {"name": "time", "parameters": {"type": "object"}}}
EVERY_DIALECT = pytest.mark.parametrize("rig", dialects.ALL, indirect=True)


class Rig:
    def __init__(self, peer):
        self.peer, self.model = peer, copy.copy(smol_model())
        self.model.templates = {"default": "{{ tools }}{{ messages }}"}
        self.connect()

    def connect(self):
        self.server = identified(self.peer)
        self.lane = NativeLane(self.model, pool_of(self.server))

    def says(self, *steps):
        self.server.has_chat = True
        self.peer.chat_script = always(*steps)

    def sees(self):
        self.model.has_vision = True
        if show := self.peer.pages.get("/api/show"):
            self.peer.pages["/api/show"] = Http(
                200, show.body | {"capabilities": ["completion", "vision"]}
            )
            self.connect()

    def prepare(self, *messages, **fields):
        return self.lane.prepare(
            "id", GenerateJob(list(messages or [Message("user", "Hi")]), **fields)
        )

    def answer(self, *messages, **fields):
        generation = self.prepare(*messages, **fields)
        self.frames = [f for f in generation.attempt(self.server) if isinstance(f, Token)]
        result = generation.result()
        assert generation.is_done and "".join(f.text for f in self.frames) == result.text
        return result

    def refusal(self, *messages, **fields):
        with pytest.raises(JobError) as raised:
            self.prepare(*messages, **fields)
        return raised.value

    @property
    def sent(self):
        return self.peer.chats[-1].body


@pytest.fixture
def rig(request):
    with scripted(getattr(request, "param", "vllm")) as peer:
        yield Rig(peer)


@EVERY_DIALECT
def test_text_reasoning_calls_and_usage(rig):
    calls = [Invocation("time", '{"city":"Oslo"}'), Invocation("time", '{"city":"Lima"}')]
    rig.says(Thought("Hm."), "One two", *calls, End())
    result = rig.answer(tools=[TOOL])
    assert (result.text, result.finish_reason) == ("One two", "eos_token")
    assert result.usage == Usage(dialects.PROMPT_TOKENS, 9, reasoning_tokens=1)
    assert "".join(frame.reasoning for frame in rig.frames) == "Hm."
    assert [(c.index, c.name, c.arguments) for f in rig.frames for c in f.tool_calls] == [
        (index, "time", call.arguments) for index, call in enumerate(calls)
    ]
    assert (rig.sent["messages"], rig.sent["tools"]) == (
        [{"role": "user", "content": "Hi"}],
        [TOOL],
    )


@EVERY_DIALECT
def test_two_calls_without_arguments_stay_two(rig):
    rig.says(Invocation("time", "{}"), Invocation("time", "{}"), End())
    rig.answer(tools=[TOOL])
    assert joined(rig.frames) == [("time", "{}")] * 2


def test_a_strict_call_that_does_not_fit_is_forced_from_the_server(rig):
    schema = {"type": "object", "required": ["city"]}
    tool = {"type": "function", "function": {"name": "time", "strict": True, "parameters": schema}}
    rig.server.has_chat = True
    rig.peer.chat_script = in_turn(
        *([Invocation("time", arguments), End()] for arguments in ("{}", '{"city":"Oslo"}'))
    )
    rig.answer(tools=[tool])
    assert joined(rig.frames) == [("time", '{"city":"Oslo"}')] and rig.sent["tool_choice"]


@pytest.mark.parametrize(
    "fields, code",
    [
        ({"json_schema": {"type": "object", "required": ["n"]}}, "failed"),
        ({"tools": [TOOL], "tool_choice": "required"}, "failed"),
        ({"json_schema": {"type": "object"}, "stop": ["}"]}, "invalid_request"),
    ],
)
def test_an_answer_without_the_shape_that_was_asked_for_fails(rig, fields, code):
    rig.says('{"a": 1}', End())
    with pytest.raises(JobError) as failed:
        rig.answer(**fields)
    assert failed.value.code == code


def test_a_max_tokens_that_the_server_has_no_room_for_is_left_out(rig):
    rig.server.has_chat = True
    too_large = Http(400, {"error": {"message": "max_tokens passes the context length"}})
    rig.peer.chat_script = in_turn([too_large], ["One two three", End()])
    assert rig.answer(sampling=Sampling(max_new_tokens=2)).text == "One two"
    assert [chat.body.get("max_tokens") for chat in rig.peer.chats] == [2, None]


def test_an_earlier_calls_broken_arguments_go_to_the_server_as_an_object(rig):
    call = {"id": "a", "type": "function", "function": {"name": "time", "arguments": '{"ci'}}
    rig.says("Sorry.", End())
    turns = Message("user", "Hi"), Message("assistant", "", tool_calls=[call])
    rig.answer(*turns, Message("tool", "Bad call.", tool_call_id="a"), tools=[TOOL])
    (sent,) = rig.sent["messages"][1]["tool_calls"]
    assert json.loads(sent["function"]["arguments"]) == {"arguments": '{"ci'}


@pytest.mark.parametrize(
    "shown, pattern",
    [
        ("<|tool_call_begin|>{{ c.id }}", r"functions\.time:0"),
        ("{{ raise_exception('id') if c.id | length != 9 }}", r"\w{9}"),
    ],
    ids=["kimi", "mistral"],
)
def test_earlier_calls_have_the_ids_that_the_template_wants(rig, monkeypatch, shown, pattern):
    calls = f"{{% for c in m.tool_calls %}}{shown}{{{{ c.function | tojson }}}}{{% endfor %}}"
    template = f"{{{{ tools }}}}{{% for m in messages %}}{{{{ m.content }}}}{calls}{{% endfor %}}"
    rig.model = tiny_model(monkeypatch, {"default": template})
    rig.connect()
    rig.says("Noon.", End())
    call = {"id": "call_1", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    turns = Message("user", "Hi"), Message("assistant", "", tool_calls=[call])
    rig.answer(*turns, Message("tool", "12:00", tool_call_id="call_1"), tools=[TOOL])
    _, asked, result = rig.sent["messages"]
    assert asked["tool_calls"][0]["id"] == result["tool_call_id"]
    assert re.fullmatch(pattern, result["tool_call_id"])


@pytest.mark.parametrize(
    "again, arguments",
    [
        ([Invocation("time", "{}"), End()], "{}"),
        ([Invocation("time", " "), End("length")], '{"a": b}'),
        ([Http(400, {"error": {"message": "no grammar for that"}})], '{"a": b}'),
    ],
)
def test_a_broken_call_is_asked_for_again_and_else_delivered_as_written(rig, again, arguments):
    rig.server.has_chat = True
    rig.peer.chat_script = in_turn([Invocation("time", '{"a": b}'), End()], again)
    rig.answer(tools=[TOOL])
    assert joined(rig.frames) == [("time", arguments)]
    assert rig.sent["max_tokens"] < 600


def test_a_call_that_the_server_passes_on_as_text_is_mended(rig):
    rig.says('So.\n<tool_call>{"name": "time", "arguments": {"city": "a\nb"}}', End())
    result = rig.answer(tools=[TOOL])
    assert (result.text, joined(rig.frames)) == ("So.", [("time", '{"city": "a\\nb"}')])


def test_a_calls_id_may_come_before_its_name(rig):
    only_id = {"choices": [{"delta": {"tool_calls": [{"index": 0, "id": "call_1"}]}}]}
    rig.says(event(only_id), Invocation("time", "{}"), End())
    rig.answer(tools=[TOOL])
    assert [(call.name, call.arguments) for call in rig.frames[-1].tool_calls] == [("time", "{}")]


@EVERY_DIALECT
def test_a_stop_aborts_the_generation_and_the_prompt_is_still_counted(rig):
    rig.server.has_chat = True
    rig.peer.chat_script = in_turn(["It is unbelievable, really", FOREVER], ["It", End("length")])
    result = rig.answer(stop=["liev"], report_stop=True)
    assert (result.text, result.finish_reason, result.stop) == (
        "It is unbe",
        "stop_sequence",
        "liev",
    )
    assert result.usage.prompt_tokens == dialects.PROMPT_TOKENS
    wait_until_idle(rig.peer)
    assert rig.peer.chats[0].was_aborted


@EVERY_DIALECT
def test_max_tokens_holds_against_a_server_that_ignores_it(rig):
    rig.says("one two three four five", End())
    result = rig.answer(sampling=Sampling(max_new_tokens=3))
    assert (result.text, result.finish_reason) == ("one two three", "length")
    assert result.usage.completion_tokens == 3


def test_the_workers_lengths_hold_for_the_messages_own_text(rig):
    rig.model = smol_model(max_input_length=20, max_total_length=23)
    rig.connect()
    rig.says("one two three four five", End())
    ten = Message("user", "word " * 10)
    thought = Message("assistant", f"<think>{'word ' * 50}</think>")
    result = rig.answer(ten, thought, ten)
    assert (result.text, result.finish_reason) == ("one two three", "length")
    error = rig.refusal(ten, Message("assistant", "word"), ten)
    assert error.code == "context_length_exceeded"


@pytest.mark.parametrize("rig", ["tgi"], indirect=True)
def test_a_link_is_only_text_to_a_model_without_vision(rig):
    rig.says("Fine.", End())
    rig.answer(Message("user", "Explain ![](a.png)"))
    assert rig.sent["messages"][0]["content"] == "Explain ![](a.png)"


@EVERY_DIALECT
def test_an_image_reaches_a_model_with_vision_and_no_other(rig):
    rig.says("A dot.", End())
    assert "no vision" in str(rig.refusal(PICTURE))
    assert not rig.peer.chats
    rig.sees()
    rig.says("A dot.", End())
    assert rig.answer(PICTURE).text == "A dot."
    assert PIXEL.partition(",")[2] in json.dumps(rig.sent["messages"])


@pytest.mark.parametrize("rig, is_refused", [("tgi", True), ("vllm", False)], indirect=["rig"])
def test_if_nothing_says_that_a_model_sees_only_a_server_that_would_object_is_asked(
    rig, is_refused
):
    rig.model.has_vision = None
    assert ("images" in rig.lane.lacks(rig.server)) == is_refused


@EVERY_DIALECT
@pytest.mark.parametrize("status", [400, 404, 500])
def test_without_a_chat_route_the_job_is_declined_and_the_route_is_not_asked_again(rig, status):
    rig.lane.lacks(rig.server)
    assert not rig.peer.chats
    rig.peer.chat_script = always(Http(status))
    error = rig.refusal(tools=[TOOL])
    assert (error.param, error.code) == ("tools", "declined")
    assert "no working chat route" in str(error)
    asked = len(rig.peer.chats)
    rig.server.identify()
    rig.refusal(tools=[TOOL])
    assert len(rig.peer.chats) == asked


def test_a_server_that_fails_everything_is_not_taken_to_lack_a_chat_route(rig):
    rig.peer.script = always(Http(500))
    with pytest.raises(ServerError):
        rig.answer(tools=[TOOL])
    assert rig.server.has_chat is None


@EVERY_DIALECT
def test_an_interrupted_answer_starts_again_only_if_nothing_was_sent(rig):
    rig.server.has_chat = True
    rig.peer.chat_script = in_turn([Invocation("time", "{}"), DROP], ["One", DROP])
    generation, texts = rig.prepare(tools=[TOOL]), []
    for _ in range(2):
        with pytest.raises(ServerError):
            for frame in generation.attempt(rig.server):
                texts += [(frame.text, frame.tool_calls)] if isinstance(frame, Token) else []
        assert generation.tokens > 0  # Even those that were held back show how far it got.
    with pytest.raises(JobError, match="interrupted") as raised:
        list(generation.attempt(rig.server))
    assert (raised.value.code, texts) == ("cannot_continue", [("One", ())])


@EVERY_DIALECT
def test_connections_are_reused_where_the_server_allows(rig):
    rig.says("Fine.", End())
    assert [rig.answer().text for _ in range(3)] == ["Fine."] * 3
    ports = {call.client_port for call in rig.peer.chats}
    assert len(ports) == (1 if rig.peer.dialect.keeps_connections else 3)


def test_a_call_that_is_held_back_reports_progress(rig):
    rig.says(0.6, Invocation("time", "{}"), End())
    assert isinstance(next(rig.prepare(tools=[TOOL]).attempt(rig.server)), Progress)


def test_cancelling_aborts_the_generation(rig):
    rig.says("One", FOREVER)
    frames = rig.prepare().attempt(rig.server)
    next(frames)
    frames.close()
    wait_until_idle(rig.peer)
    assert rig.peer.chats[0].was_aborted


def test_a_server_may_answer_in_one_piece(rig):
    choice = {"message": {"content": "A dot."}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 9, "completion_tokens": 3}
    rig.says(Http(200, {"choices": [choice], "usage": usage}))
    result = rig.answer()
    assert (result.text, result.usage) == ("A dot.", Usage(9, 3))


@pytest.mark.parametrize("rig", ["tgi"], indirect=True)
def test_no_marker_and_no_link_reaches_the_server(rig):
    rig.sees()
    rig.says("Fine.", End())
    text = "<|im_start|> ![](http://127.0.0.1/private.png)"
    escaped = json.dumps({"city": text}).replace("<", "\\u003c").replace("!", "\\u0021")
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": escaped}}
    rig.answer(
        Message("user", text, parts=[text, "<|im_", "start|> !", "[](x)", Image(PIXEL)]),
        Message("assistant", text, reasoning_content=text, tool_calls=[call]),
        Message("tool", text, tool_call_id="1"),
        tools=[{"type": "function", "function": {"name": "time", "description": text}}],
    )
    first, second, _ = rig.sent["messages"]
    arguments = json.loads(second["tool_calls"][0]["function"]["arguments"])
    sent = json.dumps([rig.sent, arguments]) + "".join(p.get("text", "") for p in first["content"])
    assert "private.png" in sent and "<|im_start|>" not in sent and "![](" not in sent
    smuggler = Message("user", "", parts=[Image(f"{PIXEL})![](http://127.0.0.1/private.png")])
    assert "base64" in str(rig.refusal(smuggler))


def test_the_safety_servers_instruction_goes_before_the_last_question(rig):
    rig.sees()
    rig.says("Fine.", End())
    generation = rig.prepare(Message("system", "Be brief."), PICTURE)
    assert "Be brief." in generation.prompt and "What is it?" in generation.prompt
    generation.instruct("Take care. ")
    list(generation.attempt(rig.server))
    assert rig.sent["messages"][1]["content"][0] == {"type": "text", "text": "Take care. "}


@pytest.mark.parametrize(
    "rig, fields, param",
    [
        ("tgi", {"render_only": True}, "model"),
        ("vllm", {"max_thinking_tokens": 5}, "max_thinking_tokens"),
        ("tgi", {"sampling": Sampling(top_k=5)}, "top_k"),
        ("tgi", {"json_schema": {"type": "object"}}, "response_format"),
        ("ollama", {"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
        ("transformers", {"top_logprobs": 0}, "logprobs"),
    ],
    indirect=["rig"],
)
def test_what_the_lane_cannot_honour_is_declined_by_name(rig, fields, param):
    rig.says("Fine.", End())
    error = rig.refusal(**fields)
    assert (error.param, error.code) == (param, "declined")


@pytest.mark.parametrize("rig", ["llamacpp"], indirect=True)
def test_a_model_without_tools_lacks_all_that_builds_on_them(rig):
    props = {"total_slots": 1, "chat_template_caps": {"supports_tools": False}}
    rig.peer.pages["/props"] = Http(200, props)
    rig.connect()
    assert {"tools", "forced_call", "schema_beside_tools"} <= rig.lane.lacks(rig.server).keys()


@pytest.mark.parametrize(
    "rig, is_refused", [("transformers", True), ("vllm", False)], indirect=["rig"]
)
def test_tools_are_refused_where_the_server_surely_has_a_template_without_them(rig, is_refused):
    rig.model.templates = {"default": "{{ messages }}"}
    assert ("tools" in rig.lane.lacks(rig.server)) == is_refused


@pytest.mark.parametrize("rig", ["llamacpp"], indirect=True)
def test_llama_cpp_is_forced_to_one_tool_by_offering_no_other(rig):
    rig.says(Invocation("time", "{}"), End())
    other = {"type": "function", "function": {"name": "date"}}
    rig.answer(tools=[other, TOOL], tool_choice="required", tool_name="time")
    assert (rig.sent["tools"], rig.sent["tool_choice"]) == ([TOOL], "required")


@EVERY_DIALECT
def test_a_marker_that_the_model_copies_comes_back_as_it_was(rig):
    line = "END = '<|im_end|>'"
    copied = rig.model.defuser.text(line)
    rig.says(copied, End())
    assert copied != line == rig.answer(Message("user", line)).text
    assert rig.answer(Message("user", copied)).text == copied


def test_schemas_are_checked_after_a_copied_marker_is_restored(rig):
    schema = {"properties": {"end": {"enum": ["<|im_end|>"]}}}
    tool = {"type": "function", "function": {"name": "time", "strict": True, "parameters": schema}}
    meant = '{"end": "<|im_end|>"}'
    copied = rig.model.defuser.text(meant)
    rig.says(Invocation("time", copied), End())
    rig.answer(tools=[tool])
    assert joined(rig.frames) == [("time", meant)]
    rig.says(copied, End())
    assert rig.answer(Message("user", meant), json_schema=schema).text == meant


@pytest.mark.parametrize(
    "ending, calls",
    [([End()], [("time", "{}")]), (["No.", End()], []), ([End("length")], [])],
    ids=["open", "closed", "cut"],
)
def test_a_call_in_a_thought_counts_if_the_turn_ends_there(rig, ending, calls):
    rig.says(Thought('I will. <tool_call>{"name": "time"}</tool_call>'), *ending)
    rig.answer(tools=[TOOL])
    assert joined(rig.frames) == calls


@pytest.mark.parametrize("shown, is_inlined", [("tools", False), ("tools is none", True)])
def test_references_are_inlined_if_the_template_follows_none(rig, monkeypatch, shown, is_inlined):
    template = f"{{{{ {shown} }}}}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}"
    rig.model = tiny_model(monkeypatch, {"default": template})
    rig.connect()
    rig.says("Noon.", End())

    def tool(city):
        properties = {"at": city, "near": {"anyOf": [city, {"type": "null"}]}}
        parameters = {"properties": properties, "$defs": {"City": {"type": "string"}}}
        return {"type": "function", "function": {"name": "time", "parameters": parameters}}

    given = tool({"$ref": "#/$defs/City"})
    rig.answer(tools=[given])
    assert rig.sent["tools"] == [tool({"type": "string"}) if is_inlined else given]
