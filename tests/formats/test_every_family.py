"""Each family through the whole product, against `transformers`, `peft` and llama.cpp, with random weights."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from reloom.errors import UserError
from reloom.formats import checking, gguf
from reloom.formats.folder import write_files
from reloom.formats.huggingface import text_name
from reloom.formats.tensors import layout
from reloom.layers import Context
from reloom.layers.rounding import hold, with_rounding
from reloom.models.families import FAMILIES, matching
from reloom.store.loading import open_model
from tests.data.chat_styles import model_files
from tests.formats import peers, small_configs
from tests.formats.llama_server import FLOAT32, serving
from tests.formats.samples import command, export
from tests.reference.kernels import packed_positions

CONFIGS = small_configs.CONFIGS | small_configs.BEYOND_GGUF
pytestmark = [pytest.mark.exhaustive, pytest.mark.parametrize("name", CONFIGS)]

IDS = np.random.default_rng(0).integers(0, 280, 37).tolist()
MESSAGES = [{"role": "user", "content": "the weaver"}]
DORA = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head"]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds each model and an adapter for it, as the peers saved them, and what the peers computed."""
    root, cases = tmp_path_factory.mktemp("families"), {}
    for name, config in CONFIGS.items():
        write_files(root / name, model_files("gemma3" if "gemma" in name else "qwen3"))
        saving = {"as_given": False, "dtype": "float32", "shard": "1GB", "more": root / f"{name}.npz"}
        cases |= {name: {"config": config, **saving}, f"{name} dora": {"base": root / name, "lora": DORA}}
    peers.make([{"folder": root / n, "logits": root / f"{n}.npy", "ids": IDS, **case} for n, case in cases.items()])
    return root


@functools.cache
def imported(folder):
    return open_model(command("import", "-from", folder, "-dir", f"{folder}-bundle")["dir"])


def assert_logits(loaded, expected, ids=IDS):
    logits = checking.full_pass(loaded, ids)
    assert logits.std() > 0.1
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


def test_logits_equal_those_of_transformers(name, root):
    loaded = imported(root / name)
    assert_logits(loaded, np.load(root / f"{name}.npy"))
    if name == "phi3":  # Beyond its original length, it has other frequencies.
        longer = dataclasses.replace(loaded, model=loaded.model.with_max_len(128))
        assert_logits(longer, np.load(root / f"{name}.npz")["long"], IDS * 3)


def test_an_adapter_with_dora_and_a_saved_head_gives_the_logits_of_peft(name, root):
    assert_logits(imported(root / f"{name} dora"), np.load(root / f"{name} dora.npy"))


def test_gradients_of_a_packed_example_equal_those_of_transformers_alone(name, root):
    loaded, theirs = imported(root / name), np.load(root / f"{name}.npz")
    model, row = loaded.model, np.array([[*IDS[20:27], *IDS, *IDS[:4]]])
    mask, context = np.float32([[0] * 7 + [1] * 36 + [0] * 5]), Context(packed_positions([7, 37, 4]), np.uint32(1))
    gradient = jax.jit(jax.grad(lambda weights: model.loss(weights, row, np.roll(row, -1), mask, context)[0]))
    ours = gradient({key: np.asarray(weight) for key, weight in loaded.weights.items()})
    expected = {text_name(key): theirs[key] for key in theirs if key not in ("greedy", "long")}
    for tensor in layout(FAMILIES[model.name].names, model.specs(), model.vocab_size):
        wanted = expected.pop(tensor.name)
        found = dataclasses.replace(tensor, offset=0).read(ours)
        np.testing.assert_allclose(found, wanted, atol=1e-4 * max(np.abs(wanted).max(), 1), rtol=0, err_msg=tensor.name)
    assert not expected


def test_cached_greedy_ids_equal_those_of_transformers(name, root):
    """The prompt is read in two pieces, as after a hit in the prefix cache."""
    loaded, theirs = imported(root / name), np.load(root / f"{name}.npz")["greedy"]
    model = loaded.model

    @jax.jit
    def greedy(weights, prompt):
        def step(carry, position):
            token = carry[0].argmax(-1)
            return model.decode(weights, carry[1], token, position[None]), token[0]

        _, cache = model.prefill(weights, prompt[:, :8], np.array([4]), 48)
        logits, cache = model.extend(weights, cache, prompt[:, 4:12], np.array([4]), np.array([7]), every=False)
        return jax.lax.scan(step, (logits[:, 0], cache), np.arange(11, 41))[1]

    ours = greedy({key: np.asarray(weight) for key, weight in loaded.weights.items()}, np.array([IDS]))
    assert ours.tolist() == theirs[11:].tolist()
    assert (model.extendable_span() == 1) == name.startswith(("lfm2", "qwen3.5"))  # A recurrence is never rewound.


def test_int8_weights_give_nearly_the_same_logits(name, root):
    loaded, exact = imported(root / name), np.load(root / f"{name}.npy")
    specs = with_rounding(loaded.model.specs(), "int8")
    assert all(spec.rounding for key, spec in specs.items() if key.endswith("kernel"))
    weights = {key: hold(loaded.weights[key], spec, "float32") for key, spec in specs.items()}
    logits = jax.jit(loaded.model.logits)(weights, np.array([IDS]))[0]
    # For a typical token. The delta rule normalises a head's output, which magnifies any error where that is near zero.
    assert 0 < np.median(np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)) < 0.1


@pytest.fixture(scope="module")
def tuned(root):
    """For each family, what the peers make of its fine-tune's two exports."""
    data, cases = root / "pairs.tsv", {}
    data.write_text("".join(f"the weaver {n}\tquick brown threads\n" for n in range(12)))
    for name in CONFIGS:
        run, flags = root / f"{name}-run", ["-steps", 6, "-max_length", 64, "-gin", "run.samples = 0"]
        command("train", "-init_from", root / name, "-train", data, "-dir", run, *flags, "-gin", "data.holdout = 0")
        for form in ("huggingface", "peft"):
            folder = export(run, form, f"{run}-{form}")["out"]
            asked = {"ids": IDS, "messages": MESSAGES, "new_tokens": 0, "logits": f"{folder}.npy"}
            cases[name, form] = {"folder": folder, **asked} | ({"base": root / name} if form == "peft" else {})
    answers = peers.read(list(cases.values()))
    return {key: case | answer for (key, case), answer in zip(cases.items(), answers, strict=True)}


def test_lora_trains_and_both_exports_load_in_the_peers(name, root, tuned):
    before, after = imported(root / name), open_model(root / f"{name}-run")
    assert all(np.abs(factor).max() > 0 for factor in after.adapter.weights.values())
    changed = {key for key, weight in after.weights.items() if not np.array_equal(weight, before.weights[key])}
    assert changed == {key for key, spec in after.model.specs().items() if spec.role == "matrix"}
    prompt, answer = after.template.frame("the weaver 3").ids, after.tokenizer.encode("quick brown threads")

    def score(loaded):
        chances = log_softmax(checking.full_pass(loaded, [*prompt, *answer, *IDS][:37]), axis=-1)
        return chances[len(prompt) - 1 + np.arange(len(answer[:4])), answer[:4]].sum()

    assert score(after) > score(before)
    for theirs in (tuned[name, "huggingface"], tuned[name, "peft"]):
        assert not theirs["problems"] and theirs["prompt"] == after.template.frame("the weaver").ids
        assert_logits(after, np.load(theirs["logits"]))
    assert not (root / f"{name}-run-peft" / "base").exists()
    config = json.loads((root / f"{name}-run-huggingface" / "config.json").read_text())
    assert config["model_type"] == CONFIGS[name].get("text_config", CONFIGS[name])["model_type"]


def test_llama_cpp_writes_the_same_text(name, root, monkeypatch):
    monkeypatch.setattr(matching, "_SHORTEST_CONTEXT", small_configs.WINDOW)
    loaded, out = imported(root / name), root / f"{name}-gguf"
    if name in small_configs.BEYOND_GGUF:
        with pytest.raises(UserError, match=r"llama\.cpp cannot compute"):
            gguf.export(loaded, out, "f32")
        return
    gguf.export(loaded, out, "f32")
    # It reports whole characters only.
    banned = [token for token in range(311) if not loaded.tokenizer.decode([token]).strip("\ufffd")]
    asked = {"n_predict": 10, "n_probs": 311, "temperature": 0, "logit_bias": [[token, False] for token in banned]}
    with serving(out, *FLOAT32) as server:
        steps = server.ask("/completion", prompt=IDS[:21], **asked)["completion_probabilities"]
    ours = log_softmax(checking.full_pass(loaded, [*IDS[:21], *(step["id"] for step in steps), *IDS[:6]])[20:30], -1)
    theirs = [[top["logprob"] for top in sorted(step["top_logprobs"], key=lambda top: top["id"])] for step in steps]
    np.testing.assert_allclose(theirs, ours, atol=5e-3 if "gemma" in name else 1e-4, rtol=0)  # Its GELU is float16.
    ours[:, banned] = -np.inf
    assert [step["id"] for step in steps] == ours.argmax(-1).tolist()
