"""The Hugging Face format in both directions, without PyTorch. test_transformers.py has the checks that need it."""

import functools
import json
import shutil

import hypothesis
import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from reloom.data.templates import plain_template
from reloom.data.tokenizer import SentencePieceTokenizer
from reloom.formats.vocabulary import hub_tokenizer
from reloom.store.bundle import read_bundle
from tests.formats.samples import byte_level_tokenizer, command, export, foreign_model, refusal, tiny_bundle, tokenizer

TOKENIZERS = {
    "bpe": tokenizer,
    "unigram": lambda: tokenizer("unigram"),
    "symbols": lambda: tokenizer(symbols=(("/n", "\n"), ("/b", "/b"))),
    "foreign": lambda: SentencePieceTokenizer(foreign_model()),
    "foreign unigram": lambda: SentencePieceTokenizer(foreign_model(model_type="unigram")),
    "byte level": byte_level_tokenizer,
}
FRAGMENTS = ["the", " weaver", " ", "  ", "▁", "\n", "\t", "/n", "/b", "<", "<0x41>", "<sep>", "<unk>", "7", "é", "안"]


@functools.cache
def translation(name):
    ours = TOKENIZERS[name]()
    description = hub_tokenizer(plain_template("pairs", ours), 48)["tokenizer.json"]
    return ours, tokenizers.Tokenizer.from_buffer(description)


@pytest.mark.parametrize("name", TOKENIZERS)
@hypothesis.given(parts=st.lists(st.sampled_from(FRAGMENTS) | st.characters(max_codepoint=0x24F), max_size=12))
def test_the_translated_tokenizer_gives_the_same_ids_and_text(name, parts):
    (ours, theirs), text = translation(name), "".join(parts)
    ids = theirs.encode(text).ids
    assert ids == plain_template("pairs", ours).frame(text).ids
    assert theirs.decode(ids) == ours.decode(ids)


@pytest.mark.parametrize(
    ("name", "extra", "reason"),
    [
        ("reformer", "", "is reversible"),
        ("relm", "", "has a ReLMBlock"),
        ("hybrid", "Decoder.blocks = [@GPT2Block, @LocalBlock]", "has a LocalBlock"),
        ("encoder_decoder", "", "has an encoder"),
        ("trax_transformer", "", "Trax's own layers"),
        ("gpt2", "block.rotary = True", "block.rotary = True"),
        ("gpt2", "block.norm = 'rms'", "block.norm = 'rms'"),
        ("gpt2", "block.qk_norm = True", "block.qk_norm = True"),
        ("gpt2", "block.bias = False", "block.bias = False"),
        ("gpt2", "block.activation = 'swiglu'", "block.activation = 'swiglu'"),
        ("gpt2", "sizes.d_head = 4", "do not add up"),
        ("hybrid", "Decoder.blocks = [@GPT2Block]\nDecoder.positions = 'axial'", "learned positions"),
    ],
)
def test_other_models_get_the_reason_and_the_formats_that_work(name, extra, reason, tmp_path, capsys):
    source = tiny_bundle(tmp_path / name, name, extra=extra)
    message = refusal(capsys, "export", "-dir", source, "-format", "huggingface", "-out", tmp_path / "out")
    assert reason in message and "bundle, stablehlo or savedmodel" in message
    assert not (tmp_path / "out").exists()


def assert_same_model(first, second, rounded_to=np.float32):
    first, second = read_bundle(first), read_bundle(second)
    assert first.weights.keys() == second.weights.keys() and first.kind == second.kind
    assert first.tokenizer.encode("the weaver ▁ 안") == second.tokenizer.encode("the weaver ▁ 안")
    for name, weight in first.weights.items():
        real = {
            "tokens.embedding": np.s_[: first.tokenizer.vocab_size],
            "head.kernel": np.s_[:, : first.tokenizer.vocab_size],
        }
        part = real.get(name, ...)
        np.testing.assert_array_equal(weight[part].astype(rounded_to).astype(np.float32), second.weights[name][part])


@pytest.mark.parametrize("extra", ["run.model = @Decoder\nDecoder.blocks = [@GPT2Block]", "GPT2.tied_head = False"])
def test_an_export_imports_back(extra, tmp_path):
    source = tiny_bundle(tmp_path / "source", extra=extra)
    export(source, "huggingface", tmp_path / "hub")
    command("import", "-from", tmp_path / "hub", "-dir", tmp_path / "back")
    assert_same_model(source, tmp_path / "back")


def test_an_export_from_before_templates_is_refused(hub, tmp_path, capsys):
    (hub / "export.json").write_text(json.dumps({"format": "reloom-huggingface", "kind": "pairs"}))
    assert "Export its run again" in refusal(capsys, "import", "-from", hub, "-dir", tmp_path / "back")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    source = tiny_bundle(tmp_path_factory.mktemp("gpt2") / "source", kind="text", vocabulary=byte_level_tokenizer())
    export(source, "huggingface", source.with_name("hub"))
    return source


@pytest.fixture
def hub(exported, tmp_path):
    """A folder as anyone else would have written it."""
    return shutil.copytree(exported.with_name("hub"), tmp_path / "hub", ignore=shutil.ignore_patterns("export.json"))


def test_shards_bfloat16_bare_names_and_the_older_hub_tokenizer(exported, hub, tmp_path):
    tensors = safetensors.numpy.load_file(hub / "model.safetensors")
    tensors = {name.removeprefix("transformer."): t.astype(ml_dtypes.bfloat16) for name, t in tensors.items()}
    tensors["wte.weight"] = np.pad(tensors["wte.weight"], ((0, 5), (0, 0)))
    tensors |= {"h.0.attn.bias": np.ones((1, 1, 4, 4), np.float32), "lm_head.weight": tensors["wte.weight"]}
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        safetensors.numpy.save_file({name: t for name, t in tensors.items() if shards[name] == shard}, hub / shard)
    (hub / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    change_config(hub, vocab_size=len(tensors["wte.weight"]))
    tokenizers.Tokenizer.from_file(str(hub / "tokenizer.json")).model.save(str(hub))
    (hub / "model.safetensors").unlink()
    (hub / "tokenizer.json").unlink()
    command("import", "-from", hub, "-dir", tmp_path / "back")
    assert_same_model(exported, tmp_path / "back", rounded_to=ml_dtypes.bfloat16)


def change_config(hub, **changes):
    (hub / "config.json").write_text(json.dumps(json.loads((hub / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba'"),
        ({"activation_function": "relu"}, "activation_function"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"n_layer": 1}, "h.1.attn.c_attn.bias: stored float32[48], expected absent"),
        ({"n_inner": None}, "expected float32[64]"),
        ({"n_head": "2\nimport anything"}, "n_head is"),
        ({"n_embd": None, "n_inner": None}, "n_embd is"),
        ({"vocab_size": 100}, "its model only 100"),
        ({"tie_word_embeddings": False}, "lm_head.weight: stored absent"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(changes, cause, hub, tmp_path, capsys):
    change_config(hub, **changes)
    assert cause in refusal(capsys, "import", "-from", hub, "-dir", tmp_path / "back")
    assert not (tmp_path / "back").exists()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_named(name, hub, tmp_path, capsys):
    (hub / name).write_bytes((hub / name).read_bytes()[:-20])
    assert name in refusal(capsys, "import", "-from", hub, "-dir", tmp_path / "back")
    (hub / name).unlink()
    assert f"has no {name}" in refusal(capsys, "import", "-from", hub, "-dir", tmp_path / "back")


def test_what_is_no_hub_model_is_explained(exported, hub, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    causes = {"nobody/nothing": "Check the name", exported: "-dir", hub / "config.json": "whole folder", "": "Hub id"}
    for source, cause in causes.items():
        assert cause in refusal(capsys, "import", "-from", source, "-dir", tmp_path / "back")
    assert "-end_id describes" in refusal(capsys, "import", "-from", hub, "-dir", tmp_path / "back", "-end_id", 0)
