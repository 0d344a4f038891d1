"""The families' tables, without PyTorch. test_peers.py holds them to `transformers` itself."""

import json
import shutil

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import safetensors.numpy

from reloom.formats.importing import read_source
from reloom.formats.tensors import LazyWeight, list_tensors
from tests.formats.samples import export, family_bundle, refusal


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for name in ("llama", "qwen3", "gemma3"):
        export(family_bundle(root / f"{name}-bundle", name), "huggingface", root / name)
    return root


def changed(exports, name, tmp_path, config=(), tensors=()):
    """A copy of an export. A tensor of None is removed."""
    folder = shutil.copytree(exports / name, tmp_path / name)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | dict(config)))
    stored = safetensors.numpy.load_file(folder / "model.safetensors") | dict(tensors)
    safetensors.numpy.save_file({k: v for k, v in stored.items() if v is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_an_export_imports_back_as_the_same_model(name, exports):
    first, second = (read_source(str(exports / folder)) for folder in (f"{name}-bundle", name))
    assert not first.model_config.differences(second.model_config)
    real = {"tokens.embedding": np.s_[:330], "head.kernel": np.s_[:, :330]}
    for key, weight in first.weights.items():
        np.testing.assert_allclose(np.asarray(second.weights[key])[real.get(key)], weight[real.get(key)], atol=2e-7)


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("llama", {"model_type": "gemma3"}, "architectures"),
        ("llama", {"architectures": ["LlamaBidirectionalModel"]}, "LlamaBidirectionalModel"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, "sets sliding_window"),
        ("llama", {"residual_multiplier": 0.2}, "sets residual_multiplier"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "sets auto_map"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2, "truncate": False}}, "truncate = False"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "type = 'dynamic'"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "beta_fast": 1}}, "sets beta_fast"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor"),
        ("llama", {"rope_theta": "1e4\nimport anything"}, "rope_theta is"),
        ("llama", {"rms_norm_eps": float("inf")}, "rms_norm_eps is inf"),
        ("llama", {"num_hidden_layers": 10**9}, "the limit is 1,024"),
        ("llama", {"num_key_value_heads": 3}, "does not divide"),
        ("llama", {"num_key_value_heads": None}, "k_proj.weight: stored float32[6, 24], expected float32[24, 24]"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"use_sliding_window": False}, "no sliding_window is in use"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"type": "linear", "factor": 2}}}, "sliding layers"),
    ],
)
def test_a_setting_that_would_compute_something_else_is_refused_by_name(name, config, cause, exports, tmp_path, capsys):
    assert cause in refusal(capsys, "import", "-from", changed(exports, name, tmp_path, config), "-dir", tmp_path / "b")


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("model.layers.0.self_attn.sinks", np.zeros(4, np.float32), "expected absent"),
        ("model.layers.1.mlp.gate_proj.weight", None, "stored absent"),
        ("model.layers.1.mlp.gate_proj.weight", np.zeros((20, 24), np.int8), "of type I8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(name, tensor, cause, exports, tmp_path, capsys):
    folder = changed(exports, "llama", tmp_path, tensors={name: tensor})
    message = refusal(capsys, "import", "-from", folder, "-dir", tmp_path / "back")
    assert name in message and cause in message


def test_a_head_that_differs_from_the_embedding_wins_over_the_config(exports, tmp_path):
    folder = changed(exports, "llama", tmp_path, {"tie_word_embeddings": True})
    head = safetensors.numpy.load_file(folder / "model.safetensors")["lm_head.weight"]
    np.testing.assert_array_equal(read_source(str(folder)).weights["head.kernel"][:, : len(head)], head.T)


@pytest.mark.parametrize(
    ("name", "extra", "reason"),
    [
        ("llama", "Llama.sliding_layers = [0]\nLlama.sliding_rope_base = 5", "has a sliding_rope_base"),
        ("qwen3", "Qwen3.sliding_rope_base = 5", "has a sliding_rope_base"),
        ("qwen3", "Qwen3.mlp_bias = True", "mlp_bias = True"),
        ("gemma3", "Gemma3.sliding_rope_base = None", "scales the positions of its sliding layers"),
    ],
)
def test_a_variant_that_transformers_lacks_is_not_exported(name, extra, reason, tmp_path, capsys):
    source = family_bundle(tmp_path / name, name, extra)
    assert reason in refusal(capsys, "export", "-dir", source, "-format", "huggingface", "-out", tmp_path / "out")


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    path, random = tmp_path_factory.mktemp("lazy") / "parts", np.random.default_rng(0)
    parts = {str(rows): random.standard_normal((rows, 5), np.float32) for rows in (2, 3, 4)}
    safetensors.numpy.save_file(parts, path)
    lazy = LazyWeight([list_tensors(path)[name] for name in parts], (4, 11), transposed=True)
    return lazy, np.pad(np.concatenate(list(parts.values())).T[:4], ((0, 0), (0, 2)))


@hypothesis.given(rows=st.slices(4), columns=st.builds(slice, st.integers(-12, 12), st.none() | st.integers(-12, 12)))
def test_any_part_of_a_lazy_weight_is_that_part_of_the_whole(fused, rows, columns):
    lazy, whole = fused
    np.testing.assert_array_equal(lazy[rows, columns], whole[rows, columns], strict=True)
