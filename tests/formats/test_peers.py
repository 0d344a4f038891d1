"""Every family, and LoRA on it, against the real `transformers` and `peft`, in both directions."""

import functools
import json

import jax
import numpy as np
import pytest

import reloom
from reloom.data.examples import as_messages
from reloom.data.templates.plain import RoleTemplate
from reloom.formats import huggingface
from reloom.formats.folder import write_files
from reloom.formats.importing import read_source
from tests.data.chat_styles import model_files
from tests.formats import peers, small_configs
from tests.formats.samples import command, export, family_bundle, tokenizer

pytestmark = pytest.mark.integration

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = np.random.default_rng(0).integers(0, 280, 37).tolist()
TURNS = [("user", "the weaver"), ("assistant", "wove  7"), ("user", "안녕, world!\n")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]

SIZES = {
    "vocab_size": 311,  # More than its tokenizer has.
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 41,
    "max_position_embeddings": 96,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.5, "high_freq_factor": 6.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
GEMMA3 = {"model_type": "gemma3_text", "head_dim": 10, "query_pre_attn_scalar": 7, "sliding_window": 6}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}
CONFIGS = {
    "llama": {
        "model_type": "llama",
        "head_dim": 10,
        "attention_bias": True,
        "mlp_bias": True,
        "rms_norm_eps": 1e-2,
        "rope_parameters": LLAMA3 | {"rope_theta": 50.0, "original_max_position_embeddings": 32},
    },
    "older llama": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "rope_theta": 300.0,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "qwen2": {"model_type": "qwen2", "max_window_layers": 1, **SLIDING},
    "older qwen2": {"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 0, "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 14, "attention_bias": True, "max_window_layers": 0, **SLIDING},
    "gemma3": GEMMA3 | LINEAR | {"layer_types": ["full_attention", "sliding_attention"], "attention_bias": True},
    "older gemma3": GEMMA3 | LINEAR | {"sliding_window_pattern": 2, "rope_local_base_freq": 40.0},
    "gpt2": {"model_type": "gpt2", "vocab_size": 311, "n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 96},
    # test_every_family.py has the rest.
    **{
        name: small_configs.CONFIGS[name]
        for name in ("gemma2", "gemma3 4b", "granite4", "phi3", "olmo3", "lfm2", "qwen3.5")
    },
}
TOKENIZERS = {"older llama": "base", "qwen3": "qwen3", "gemma3": "gemma3", "older gemma3": "gemma3"}
ADAPTERS = {
    "llama": {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"},
    "qwen2": {"r": 4, "use_rslora": True, "target_modules": ["k_proj", "gate_proj"], "layers_to_transform": [1]},
    "gemma3": {
        "r": 2,
        "target_modules": r".*\.(v|o|up)_proj",
        "exclude_modules": ["layers.0.mlp.up_proj"],
        "rank_pattern": {"o_proj": 5},
        "alpha_pattern": {"layers.1.self_attn.v_proj": 3},
    },
    "gpt2": {"r": 3, "target_modules": ["c_attn", "mlp.c_proj"], "fan_in_fan_out": True},
    "phi3": {"r": 3, "target_modules": "all-linear", "use_dora": True, "modules_to_save": ["embed_tokens", "o_proj"]},
    "gemma3 4b": {"r": 2, "target_modules": ["q_proj", "up_proj"]},
}
FROM_SCRATCH = {
    "gemma3": ("gemma3", ""),
    "sliding qwen2": ("qwen2", "Qwen2.sliding_layers = [1]\nQwen2.window = 5"),
    "adapter on qwen2": ("qwen2", "lora.rank = 2\nlora.alpha = 1.5\nlora.layers = ['*.qkv.k', 'blocks.0.mlp.*']"),
    "adapter on fused kernels": ("gpt2 as llama", "lora.rank = 2\nlora.alpha = 1"),
}
IMPORTED = [*CONFIGS, *(f"adapter on {name}" for name in ADAPTERS)]
EXPORTED = [
    *((name, "huggingface") for name in ("older llama", "qwen2", "qwen3", "gemma3", "adapter on llama", "own gemma3")),
    *((name, "huggingface") for name in ("qwen3.5", "own sliding qwen2")),
    *((f"adapter on {name}", "peft") for name in ("llama", "gemma3", "gpt2", "gemma3 4b")),
    *((f"own {name}", "peft") for name in FROM_SCRATCH if "adapter" in name),  # These export their bases too.
]
GENERATING = ("gemma3", "own gemma3")


@functools.cache
def logits_of(bundle, ids=tuple(IDS)):
    model = reloom.load(bundle)
    return np.asarray(jax.jit(model.loaded.model.logits)(model.loaded.weights, np.int32([ids]))[0])


def exported_case(bundle, form, ids=IDS, new_tokens=0):
    folder = export(bundle, form, f"{bundle}-{form}")["out"]
    asked = {"ids": ids, "messages": MESSAGES, "new_tokens": new_tokens}
    return {"folder": folder, "logits": f"{folder}.npy", "is_adapter": form == "peft", **asked}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The folders that the peers saved."""
    root, cases = tmp_path_factory.mktemp("peers"), {}
    for name, config in CONFIGS.items():
        is_older = name.startswith("older")
        cases[name] = {
            "config": config if name in ("gpt2", *small_configs.CONFIGS) else SIZES | config,
            "as_given": is_older,
            "dtype": "bfloat16" if is_older else "float16" if name == "qwen3" else "float32",
            "shard": "8KB" if is_older else "1GB",
        }
        write_files(root / name, model_files(TOKENIZERS.get(name, "qwen2")))
    cases |= {f"adapter on {name}": {"base": root / name, "lora": lora} for name, lora in ADAPTERS.items()}
    peers.make([{"folder": root / n, "logits": root / f"{n}.npy", "ids": IDS, **case} for n, case in cases.items()])
    return {name: root / name for name in cases}


@pytest.fixture(scope="module")
def bundles(made, tmp_path_factory):
    root = tmp_path_factory.mktemp("bundles")
    bundles = {name: command("import", "-from", folder, "-dir", root / name)["dir"] for name, folder in made.items()}
    template = RoleTemplate(tokenizer(), system="Weave 'well'.")
    for name, (family, extra) in FROM_SCRATCH.items():
        bundles[f"own {name}"] = family_bundle(root / f"own {name}", family, extra, template)
    return bundles


@pytest.fixture(scope="module")
def exported(made, bundles):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface, "SHARD_BYTES", 60_000)
        cases = [exported_case(bundles[name], form, new_tokens=6 * (name in GENERATING)) for name, form in EXPORTED]
    cases = [case | {"bases": made["llama"].parent} for case in cases]
    return {key: case | answer for key, case, answer in zip(EXPORTED, cases, peers.read(cases), strict=True)}


@pytest.mark.parametrize("name", IMPORTED)
def test_an_import_gives_the_peers_logits(name, made, bundles):
    np.testing.assert_allclose(logits_of(bundles[name]), np.load(f"{made[name]}.npy"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "form"), EXPORTED)
def test_the_peers_answer_from_an_export_as_reloom_does(name, form, bundles, exported):
    model, theirs = reloom.load(bundles[name]), exported[name, form]
    assert not theirs["problems"]
    np.testing.assert_allclose(np.load(theirs["logits"]), logits_of(bundles[name]), atol=1e-4, rtol=0)
    assert theirs["prompt"] == model.loaded.template.frame(as_messages(MESSAGES)).ids
    if name in GENERATING:
        ours = model.chat(MESSAGES, temperature=0, max_tokens=theirs["new_tokens"])
        assert theirs["new"][: -1 if ours.finish_reason == "stop" else None] == ours.tokens


def test_bfloat16_stays_bfloat16_both_ways(made, bundles, exported):
    folder = exported["older llama", "huggingface"]["folder"]
    for source in (made["older llama"], bundles["older llama"], folder):
        assert {weight.dtype.name for weight in read_source(str(source)).weights.values() if len(weight.shape) > 1} == {
            "bfloat16"
        }
    with open(f"{folder}/config.json") as config:
        assert json.load(config)["dtype"] == "bfloat16"


def test_smollm2_gives_the_logits_of_transformers_and_exports_back(tmp_path):
    bundle = command("import", "-from", SMOLLM2, "-dir", tmp_path / "bundle")["dir"]
    template = read_source(SMOLLM2).template
    ids = template.frame("What is the capital of France?").ids
    ours = exported_case(bundle, "huggingface", ids)
    published = ours | {"folder": SMOLLM2, "logits": tmp_path / "logits.npy", "float64": tmp_path / "float64.npy"}
    answer, _ = peers.read([ours, published])
    # Over 30 layers, float32 rounding alone moves either side's logits by about 1e-4, so float64 is the reference.
    exact = np.load(published["float64"])
    our_error, their_error = np.abs(logits_of(bundle, tuple(ids)) - exact), np.abs(np.load(published["logits"]) - exact)
    assert our_error.max() < 2 * their_error.max()
    assert our_error.mean() < 2 * their_error.mean()
    np.testing.assert_array_equal(np.load(ours["logits"]), np.load(published["logits"]))
    assert answer["prompt"] == template.frame(as_messages(MESSAGES)).ids
