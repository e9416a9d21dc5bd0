import pytest

from tests.support.lanes import identified, scripted
from tests.support.scripted_server import Http
from tests.support.vocabularies import llama_like
from worker.engine.dialects.dialect import SAMPLE_TEXT, ServerInfo
from worker.engine.model.files import ModelFiles
from worker.engine.model.identity import ExpectedModel
from worker.protocol.fingerprint import Fingerprint

QWEN_32B = {
    "model_type": "qwen2",
    "hidden_size": 5120,
    "num_hidden_layers": 64,
    "intermediate_size": 27648,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
}


def expected(model_id="weights", tokenizer_id=None, config=None):
    files = ModelFiles(llama_like(), config=config or {})
    return ExpectedModel(model_id, tokenizer_id or model_id, files)


def server(**facts):
    return ServerInfo("file.gguf", fingerprint=Fingerprint(**facts))


def test_a_config_tells_the_size_even_among_models_of_one_width():
    model = expected(config=QWEN_32B)
    assert model.fingerprint.parameters == pytest.approx(32.76e9, rel=0.01)
    assert model.objection(server(parameters=32_763_876_352, width=5120)) is None
    objection = model.objection(server(parameters=14_770_033_664, width=5120))
    for words in ("file.gguf", "14.8B", "weights has 32.8B", "MODEL_ID"):
        assert words in objection


def test_no_size_is_guessed_for_a_mixture_of_experts():
    model = expected(config=QWEN_32B | {"model_type": "qwen3_moe"})
    assert model.objection(server(parameters=235 * 10**9, width=5120)) is None
    assert "hidden size" in model.objection(server(width=896))


@pytest.mark.parametrize("has_vision, is_out", [(False, True), (True, False)])
def test_only_a_text_models_config_tells_its_architecture(has_vision, is_out):
    files = ModelFiles(llama_like(), has_vision=has_vision, config={"model_type": "mistral"})
    model = ExpectedModel("weights", "weights", files)
    assert model.objection(server(architecture="llama")) is None
    assert bool(model.objection(server(architecture="mistral3"))) == is_out


def test_a_borrowed_tokenizer_says_nothing_of_the_size():
    model = expected("chat", "org/large", QWEN_32B)
    assert model.objection(server(parameters=494_000_000, width=896)) is None
    assert "TOKENIZER_ID" in model.objection(ServerInfo(sample_ids=[7]))
    assert model.objection(ServerInfo(sample_ids=llama_like().encode(SAMPLE_TEXT))) is None


@pytest.mark.parametrize(
    "model_id, parameters, is_out",
    [
        ("Qwen/Qwen2.5-72B-Instruct", 494e6, True),
        ("Qwen/Qwen2.5-0.5B-Instruct", 630e6, False),
        ("Qwen/Qwen3-30B-A3B", 30.5e9, False),
        ("Qwen/Qwen-1_8B", 1.8e9, False),
        ("mistralai/Mixtral-8x7B-v0.1", 46.7e9, False),
        ("meta-llama/Llama-4-Scout-17B-16E", 109e9, False),
        ("TinyLlama/TinyLlama-1.1B-step-50K-105b", 1.1e9, False),
        ("qwen2.5:72b", 494e6, False),  # A label.
    ],
)
def test_without_files_a_hub_name_still_tells_a_rough_size(model_id, parameters, is_out):
    objection = ExpectedModel(model_id, model_id, None).objection(
        server(parameters=int(parameters))
    )
    assert bool(objection) == is_out


@pytest.mark.parametrize(
    "source, is_out",
    [
        ("org/other", True),
        ("else/tiny-AWQ", False),
        ("/data/other", False),
        ("./other", False),
        ("models/other", False),
        ("files/other.gguf", False),
        ("other", False),
    ],
)
def test_only_a_hub_name_is_evidence(source, is_out, tmp_path):
    assert bool(expected("org/tiny").objection(server(hub_name=source))) == is_out
    assert expected(str(tmp_path)).objection(server(hub_name=source)) is None
    assert expected("org/tiny").objection(ServerInfo(source, [source], source)) is None


def test_a_models_files_count_for_more_than_a_number_in_its_name():
    model = expected("org/distilled-from-405b", config=QWEN_32B)
    assert model.objection(server(parameters=32_763_876_352)) is None


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_model_id_may_name_an_adapter_or_its_base(dialect):
    cards = [{"id": "base", "root": "org/base"}, {"id": "poet", "root": "else/poet-lora"}]
    with scripted(dialect) as peer:
        peer.pages["/v1/models"] = Http(200, {"data": [c | {"owned_by": dialect} for c in cards]})
        peer.pages["/model_info"] = Http(200, {"model_path": "org/base"})
        info = identified(peer, served_model_name="poet").info
    assert info.fingerprint.hub_name == "else/poet-lora"  # So it is never mixed with its base.
    for model_id, is_out in [("org/base", False), ("else/poet-lora", False), ("org/other", True)]:
        assert bool(ExpectedModel(model_id, model_id, None).objection(info)) == is_out
