"""PEFT's format in both directions, without PyTorch. test_peers.py holds it to `peft` itself."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from reloom.formats.importing import read_source
from reloom.store.stored import Origin
from tests.formats.samples import command, export, family_bundle, refusal, tiny_bundle

LORA = "lora.rank = 2\nlora.alpha = 3\nlora.layers = ['*.qkv.v', 'blocks.1.mlp.down']\n"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("peft")
    export(family_bundle(root / "bundle", "llama", LORA), "peft", root / "adapter")
    return root


@pytest.fixture
def adapter(exported, tmp_path):
    return shutil.copytree(exported / "adapter", tmp_path / "adapter")


def config_of(adapter, **changes):
    config = json.loads((adapter / "adapter_config.json").read_text()) | changes
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return config


def test_an_adapter_whose_base_is_unpublished_brings_it_and_imports_back(exported, adapter):
    assert config_of(adapter)["base_model_name_or_path"] == "base"
    first, second = read_source(str(exported / "bundle")), read_source(str(adapter))
    assert second.model_config.lora.layers == ("blocks.*.mixer.qkv.v", "blocks.1.mlp.down")
    assert first.weights.keys() == second.weights.keys() and first.template.to_json() == second.template.to_json()
    for name in (name for name in first.weights if name.startswith("blocks.")):
        np.testing.assert_allclose(np.asarray(second.weights[name]), first.weights[name], atol=1e-6)


def test_an_adapter_comes_with_the_tokens_that_end_its_answers(exported, adapter):
    (end,) = read_source(str(exported / "bundle")).template.end_ids
    assert json.loads((adapter / "generation_config.json").read_text())["eos_token_id"] == end


def test_a_base_that_has_moved_is_named_by_a_flag_and_remembered(adapter, tmp_path, capsys):
    base = (adapter / "base").rename(tmp_path / "moved")
    config_of(adapter, base_model_name_or_path="/nowhere/base")
    assert "-base" in refusal(capsys, "import", "-from", adapter, "-dir", tmp_path / "back")
    command("import", "-from", adapter, "-base", base, "-dir", tmp_path / "back")
    assert read_source(str(tmp_path / "back")).origin == Origin("moved")
    export(tmp_path / "back", "peft", tmp_path / "again")
    assert config_of(tmp_path / "again")["base_model_name_or_path"] == "moved"
    assert not (tmp_path / "again" / "base").exists()
    assert "-base" in refusal(capsys, "import", "-from", base, "-base", base, "-dir", tmp_path / "other")


def test_a_base_is_found_by_its_folders_name_but_no_other_model_of_that_name(adapter, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("It asked the Hub."))
    beside, named = (adapter / "base").rename(tmp_path / "gpt2"), tmp_path / "named"
    command("import", "-from", adapter, "-base", beside, "-dir", tmp_path / "bundle")
    export(tmp_path / "bundle", "peft", named)
    assert read_source(str(named)).origin == Origin(str(beside))
    here = shutil.copytree(beside, tmp_path / "work" / "gpt2")
    tensors = safetensors.numpy.load_file(beside / "model.safetensors")
    tensors["model.norm.weight"] += 0.01
    safetensors.numpy.save_file(tensors, beside / "model.safetensors")
    assert "-base" in refusal(capsys, "import", "-from", named, "-dir", tmp_path / "back")
    monkeypatch.chdir(here.parent)
    assert read_source(str(named)).origin == Origin(str(here))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"use_dora": True}, "lora_magnitude_vector: stored absent"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_something_new": True}, "sets use_something_new"),
        ({"target_modules": "("}, "no regular expression"),
        ({"target_modules": ["lm_head"]}, "target_modules"),
        ({"target_modules": ["v_proj"]}, "1.mlp.down_proj.lora_A.weight: stored float32[2, 20], expected absent"),
        ({"r": 3}, "expected float32[3, 24]"),
        ({"r": 0}, "r is 0"),
    ],
)
def test_other_variants_are_refused_by_name(changes, cause, adapter, tmp_path, capsys):
    config_of(adapter, **changes)
    assert cause in refusal(capsys, "import", "-from", adapter, "-dir", tmp_path / "back")
    assert not (tmp_path / "back").exists()


def add_tensors(adapter, tensors):
    path, named = adapter / "adapter_model.safetensors", {f"base_model.model.{k}": v for k, v in tensors.items()}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | named, path)


@pytest.mark.parametrize("ties", [False, True])
def test_a_saved_embedding_changes_a_tied_head_only_if_the_adapter_ties_them(ties, adapter):
    base = adapter / "base"
    tensors = safetensors.numpy.load_file(base / "model.safetensors")
    del tensors["lm_head.weight"]
    safetensors.numpy.save_file(tensors, base / "model.safetensors")
    tied = json.loads((base / "config.json").read_text()) | {"tie_word_embeddings": True}
    (base / "config.json").write_text(json.dumps(tied))
    old = tensors["model.embed_tokens.weight"]
    config_of(adapter, modules_to_save=["embed_tokens"], ensure_weight_tying=ties)
    add_tensors(adapter, {"model.embed_tokens.weight": old + 1})
    stored = read_source(str(adapter))
    assert stored.origin is None and stored.model_config.tied_head == ties
    np.testing.assert_array_equal(stored.weights["tokens.embedding"][: len(old)], old + 1)
    if not ties:
        np.testing.assert_array_equal(stored.weights["head.kernel"][:, : len(old)], old.T)


def test_an_unused_tensor_is_refused_by_name(adapter, tmp_path, capsys):
    name = "lm_head.lora_A.weight"
    add_tensors(adapter, {name: np.zeros((2, 24), np.float32)})
    assert name in refusal(capsys, "import", "-from", adapter, "-dir", tmp_path / "back")


@pytest.mark.parametrize(
    ("name", "extra", "cause"), [("gpt2", "", "no LoRA adapter"), ("relm", "lora.rank = 2", "ReLMBlock")]
)
def test_a_model_with_no_adapter_or_no_such_base_is_refused(name, extra, cause, tmp_path, capsys):
    source = tiny_bundle(tmp_path / name, name, extra=extra)
    assert cause in refusal(capsys, "export", "-dir", source, "-format", "peft", "-out", tmp_path / "out")
