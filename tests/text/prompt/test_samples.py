import itertools
import random

from worker.text.prompt import samples

QUESTION, CALL, RESULT = samples.tool_loop()
STEPS = [[QUESTION], [samples.PLAIN[1]], [CALL, RESULT], [{**CALL, "content": "Wait."}, RESULT]]


def neighbours(chat):
    return set(itertools.pairwise((m["role"], bool(m["content"]), "tool_calls" in m) for m in chat))


def test_a_long_chat_is_tried_as_a_short_one_with_the_same_neighbours_and_end():
    steps = [*random.Random(1).choices(STEPS, k=3000), [samples.WITH_SYSTEM[0]], [QUESTION]]
    chat = [message for step in steps for message in step]
    tried, _ = samples.chat_of(samples.shape_of(chat))
    assert len(tried) < 100
    assert neighbours(tried) == neighbours(chat)
    assert [m["role"] for m in tried[-2:]] == ["system", "user"]


def test_a_tool_loop_that_grows_keeps_its_shape():
    loop = STEPS[2] * 2 + STEPS[3]
    assert samples.shape_of([QUESTION, *loop * 10]) == samples.shape_of([QUESTION, *loop * 500])
