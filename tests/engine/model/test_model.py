import json

import pytest

from tests.support.vocabularies import llama_like_tokenizer, save_model
from worker.engine.model import renderer
from worker.engine.model.model import Model
from worker.engine.model.options import ModelOptions
from worker.protocol.job import GenerateJob, JobError, Message, Sampling
from worker.runtime.exits import ConfigError

TEMPLATE = (
    "{% for m in messages %}\n{{ m.role }}: {{ m.content }} é</s>\n{% endfor %}\nassistant:\n"
)
PROMPT = "user: Hi é</s>\nassistant:"
HI = [Message("user", "Hi")]


def load(folder, template=None, tokens=(), files=(), **options):
    tokenizer = llama_like_tokenizer()
    tokenizer.add_special_tokens(list(tokens))
    save_model(folder, tokenizer, template, bos_token="<s>", eos_token="</s>")
    for name, content in dict(files).items():
        (folder / name).write_text(json.dumps(content))
    return Model(ModelOptions(**options), str(folder))


def prompt(model, **fields):
    return model.renderer.build(GenerateJob(HI, **fields), 100).prompt.text


def test_a_template_may_be_in_the_processors_file(tmp_path):
    model = load(tmp_path, files={"chat_template.json": {"chat_template": TEMPLATE}})
    assert prompt(model) == PROMPT and not model.format_is_guessed


@pytest.mark.parametrize(
    "saved",
    [
        TEMPLATE.encode(),
        TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps({"chat_template": TEMPLATE}, indent=2).encode("utf-8-sig"),
        json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]}).encode(),
        TEMPLATE.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["clean", "windows", "json", "named", "utf-16"],
)
def test_a_template_file_replaces_the_models_however_it_was_saved(tmp_path, saved):
    (file := tmp_path / "mine").write_bytes(saved)
    assert prompt(load(tmp_path, "{{ messages }}", chat_template_file=file)) == PROMPT


@pytest.mark.parametrize(
    "saved, cause",
    [
        (None, "Cannot read"),
        (b" \n", "holds no chat template"),
        (b'{"chat_template": 1}', "holds no chat template"),
        (b'{"chat_template": ', "JSON"),
        ("Café".encode("cp1252"), "UTF-8"),
        (b"{% if %}", "Expected an expression"),
        (b"Nothing of the chat", "would not all be shown"),
    ],
)
def test_a_template_file_that_is_of_no_use_is_refused_with_the_cause(tmp_path, saved, cause):
    if saved is not None:
        (tmp_path / "mine").write_bytes(saved)
    with pytest.raises(ConfigError, match=f"CHAT_TEMPLATE_FILE.*{cause}"):
        load(tmp_path, chat_template_file=tmp_path / "mine")


def test_a_model_without_a_tokenizer_has_all_that_the_native_lane_needs(tmp_path):
    model = Model(ModelOptions(stop_words_str=["END"]), str(tmp_path))
    assert (model.renderer, model.has_vision, model.stop_words) == (None, None, ["END"])
    assert "Cannot load a tokenizer" in str(model.render_error)
    assert model.defuser.text("<|im_end|> <name>") == "<\u200b|im_end|> <name>"


@pytest.mark.parametrize("options", [{"model_prompt_format": "chatml"}, {"stop_words_list": [[1]]}])
def test_a_setting_that_needs_the_tokenizer_insists_on_it(tmp_path, options):
    with pytest.raises(ConfigError, match="Cannot load a tokenizer"):
        Model(ModelOptions(**options), str(tmp_path))


def test_the_server_format_has_no_renderer_but_defuses_the_models_own_tokens(tmp_path):
    model = load(tmp_path, TEMPLATE, ["<turn>"], model_prompt_format="server")
    assert (model.renderer, model.render_error) == (None, None)
    assert model.defuser.text("<turn>") == "<\u200bturn>"


def test_a_template_that_drops_the_question_leaves_the_chat_to_the_server(tmp_path):
    model = load(tmp_path, "assistant:")
    assert model.renderer is None and "would not all be shown" in str(model.render_error)


@pytest.mark.parametrize(
    "given, is_guessed",
    [
        ({}, True),
        ({"tokens": ["<|prompter|>", "<|assistant|>"]}, False),
        ({"model_prompt_format": "oasst"}, False),
    ],
)
def test_the_format_is_a_guess_only_if_nothing_tells_it(tmp_path, given, is_guessed):
    model = load(tmp_path, **given)
    assert (model.format_is_guessed, model.renderer.format.name) == (is_guessed, "oasst")


@pytest.mark.parametrize(
    "config, expected", [({"vision_config": {"a": 1}}, True), ({"a": 1}, False)]
)
def test_the_config_tells_whether_the_model_sees(tmp_path, config, expected):
    assert load(tmp_path, files={"config.json": config}).has_vision is expected


def test_an_unknown_output_format_is_a_bad_setting(tmp_path):
    with pytest.raises(ConfigError, match="MODEL_OUTPUT_FORMAT"):
        load(tmp_path, TEMPLATE, model_output_format="morse")


@pytest.mark.parametrize("prompt_format", ["chatml", "template"])
@pytest.mark.parametrize("effort", ["none", "high"])
def test_without_a_control_the_effort_has_no_effect(tmp_path, prompt_format, effort):
    model = load(tmp_path, TEMPLATE, model_prompt_format=prompt_format)
    assert prompt(model, reasoning_effort=effort) == prompt(model)


def test_the_choices_of_one_request_share_a_slow_build(tmp_path, monkeypatch):
    monkeypatch.setattr(renderer, "_SLOW_SECONDS", -1)
    monkeypatch.setattr(renderer.time, "time", lambda: 0)
    build = load(tmp_path, TEMPLATE).renderer.build
    first, second = (build(GenerateJob(HI, sampling=Sampling(seed=seed)), 100) for seed in (1, 2))
    assert first is second
    assert build(GenerateJob(HI), 100, opening=lambda _: " Well").prompt.text == PROMPT + " Well"
    assert "Careful. Hi" in build(GenerateJob(HI), 100, "Careful. ").prompt.text
    for _ in range(2):
        with pytest.raises(JobError, match="tokens > 3 maximum"):
            build(GenerateJob(HI), 3)
