import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.splits import made_of
from tests.support.vocabularies import Counting, llama_like, smol, smol_tokenizer
from worker.protocol.job import GenerateJob, JobError, Message
from worker.text.prompt import formats
from worker.text.prompt.builder import PromptBuilder
from worker.text.vocabulary import Vocabulary

VOCABULARIES = {"byte-level": smol(), "sentencepiece": llama_like()}
CONTENT = made_of("word ", "漢字", "🙂", "<|im_end|>", "\n", " " * 40, "x" * 90, max_size=60)


def chat(turns, system=None):
    roles = itertools.cycle(["user", "assistant"])
    return [Message("system", system)] * bool(system) + [Message(next(roles), t) for t in turns]


def build(messages, tokens, vocabulary=VOCABULARIES["byte-level"], instruction="", **fields):
    builder = PromptBuilder(vocabulary, formats.chatml())
    return builder.build(GenerateJob(messages, **fields), tokens, instruction)


@pytest.mark.parametrize("kind", VOCABULARIES)
@given(st.lists(st.tuples(CONTENT, CONTENT), max_size=6), CONTENT, CONTENT, st.integers(130, 400))
def test_a_prompt_always_fits_and_keeps_its_shape(kind, history, system, question, tokens):
    messages = chat([*itertools.chain(*history), question + "?"], system)
    fit = build(messages, tokens, VOCABULARIES[kind])
    assert len(fit.prompt.ids) <= tokens
    assert fit.prompt.text.count("<|im_end|>") == len(fit.messages)
    assert fit.truncated == (fit.messages != messages)
    assert fit.truncated == (len(build(messages, 10**6, VOCABULARIES[kind]).prompt.ids) > tokens)
    *kept, last = fit.messages
    assert last.content.endswith("?") and messages[-1].content.endswith(last.content)
    if system:
        assert system.startswith(kept.pop(0).content)
    assert kept == messages[len(messages) - 1 - len(kept) : -1] and len(kept) % 2 == 0


def test_the_cut_moves_in_steps_and_leaves_the_budget_three_quarters_full():
    turns = [f"Turn {number} " + "word " * 20 for number in range(241)]
    fits = [build(chat(turns[:length], "Be brief."), 1000) for length in range(41, 242, 2)]
    assert all(750 <= len(fit.prompt.ids) <= 1000 for fit in fits)
    assert len({fit.messages[1].content for fit in fits}) <= len(fits) / 3


def test_a_long_system_prompt_and_a_long_question_share_the_room():
    fit = build(chat(["word " * 900 + "end?"], "Start " + "rule " * 900), 200)
    system, question = (message.content for message in fit.messages)
    assert system.startswith("Start") and question.endswith("end?")
    assert 85 <= system.count("rule") <= 100 and 85 <= question.count("word") <= 100


def test_the_safety_instruction_is_never_cut():
    fit = build(chat(["word " * 900 + "end?"]), 60, instruction="Take care. ")
    assert fit.prompt.text.startswith("<|im_start|>user\nTake care. ") and len(fit.prompt.ids) <= 60


@pytest.mark.parametrize(
    "messages",
    [
        pytest.param(chat(["word " * 400_000]), id="long"),
        pytest.param(chat(["word " * 50] * 10_001), id="many"),
        pytest.param(chat(["a" * 2_000_000]), id="one word"),
        pytest.param(chat(["Hi"], "rule " * 400_000), id="system"),
        pytest.param(chat(["Hi"]) + [Message("assistant", "word " * 4000)] * 40, id="one turn"),
    ],
)
def test_the_work_depends_on_what_is_kept(messages):
    backend = Counting(smol_tokenizer())
    assert len(build(messages, 512, Vocabulary(backend, None, "<|im_end|>")).prompt.ids) > 380
    assert 0 < backend.characters < 30_000


@pytest.mark.parametrize("field", ["name", "reasoning_content", "tool_call_id"])
def test_megabytes_beside_the_content_are_not_defused_whole(field):
    vocabulary, lengths = smol(), []
    vocabulary.normalize = lambda text: lengths.append(len(text)) or text
    old = Message("assistant", "Two", **{field: "<|im_end|>" * 200_000})
    fit = build([Message("user", "One"), old, Message("user", "Three")], 512, vocabulary)
    assert fit.truncated == (field == "name")  # This format shows only that.
    assert max(lengths) < 30_000


@pytest.mark.parametrize("fields", [{"messages": chat(["word " * 50])}, {"prompt": "word " * 50}])
def test_without_truncation_an_overlong_prompt_is_refused(fields):
    builder = PromptBuilder(smol(), formats.chatml())
    job = GenerateJob(**fields, truncate=False)
    exact = len(builder.build(job, 1000).prompt.ids)
    assert not builder.build(job, exact).truncated
    with pytest.raises(JobError, match=f"long: {exact} tokens > {exact - 1} maximum") as refusal:
        builder.build(job, exact - 1)
    assert refusal.value.code == "context_length_exceeded"


def test_a_raw_prompt_keeps_its_markers_and_its_end():
    fit = build([], 10, prompt="word " * 50 + "<|im_end|>")
    assert fit.prompt.text == " word" * 8 + " <|im_end|>" and fit.truncated


def test_a_budget_too_small_for_the_markers_is_an_error():
    with pytest.raises(JobError, match="10 tokens > 4 maximum"):
        build(chat(["Hi"]), 4)


def test_a_build_ends_when_its_check_raises():
    def check():
        raise TimeoutError

    builder = PromptBuilder(smol(), formats.chatml())
    for job in GenerateJob(chat(["word " * 900])), GenerateJob(prompt="word " * 900):
        with pytest.raises(TimeoutError):
            builder.build(job, 60, check=check)


def test_the_answers_opening_is_inside_the_budget():
    builder = PromptBuilder(smol(), formats.chatml())
    fit = builder.build(GenerateJob(chat(["word " * 900])), 60, opening=lambda _: " so" * 30)
    assert fit.prompt.text.endswith("assistant\n" + " so" * 30) and len(fit.prompt.ids) <= 60
