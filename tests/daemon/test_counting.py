"""Counting and tokenizing wait for no slot, at the coordinator or at the worker."""

import contextlib

from tests.support.lanes import scripted
from tests.support.scripted_server import FOREVER, always
from tests.support.stack import Stack
from tests.support.vocabularies import smol_tokenizer

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_they_are_answered_while_the_only_slot_is_taken(tmp_path):
    with scripted("vllm") as server, contextlib.ExitStack() as cleanup:
        stack = Stack(cleanup, server, tmp_path, TEMPLATE)
        stack.add_worker(MAX_PARALLEL_REQUESTS=1)
        server.script = always("Hello there", FOREVER)
        cleanup.enter_context(stack.openai.chat.completions.create(**stack.request(stream=True)))

        def post(path, **fields):
            body = {"model": stack.hub.model} | fields
            return stack.openai.post(stack.hub.url + path, body=body, cast_to=object)

        ids, chat = smol_tokenizer().encode(PROMPT).ids, stack.request()
        expected = {"count": len(ids), "max_model_len": 1024, "tokens": ids}
        assert post("/tokenize", prompt=PROMPT) == post("/tokenize", **chat) == expected
        assert post("/detokenize", tokens=ids)["prompt"] == PROMPT
        assert post("/v1/messages/count_tokens", **chat)["input_tokens"] == len(ids)
        assert len(server.running) == 1
