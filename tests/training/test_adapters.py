"""LoRA and frozen weights, in the step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.errors import UserError
from reloom.layers import Context
from reloom.layers.specs import frozen
from reloom.optimizers import AdamW
from reloom.parallel.sharding import make_mesh
from reloom.training.step import Step
from reloom.training.trainer import Trainer
from tests.reference import kernels as naive
from tests.tiny import lively_weights, tiny_model
from tests.training.test_step import BATCH, take_step

LORA = "lora.rank = 2\nlora.alpha = 3\n"
DEEP = LORA + "sizes.n_layers = 4\n"
ONE_DEVICE = make_mesh(devices=jax.devices()[:1])


def trainer_of(model, mesh=ONE_DEVICE, freeze=(), dtype="float32", **options):
    specs = frozen(model.specs(), freeze, dtype)
    trainer = Trainer(Step(model, AdamW(eps=1e-3), **options), mesh, 4, 12, specs)
    trainer.initialise(0, lively_weights(model))
    return trainer


@pytest.mark.parametrize("name", ["gemma3", "gpt2", "reformer", "trax_transformer"])
@pytest.mark.exhaustive_but("gemma3", "reformer")
def test_adapters_compute_what_the_merged_weights_do(name):
    model = tiny_model(name, extra=LORA)
    weights, tokens = lively_weights(model), BATCH.inputs[:1]
    merged = jax.jit(model.base.logits)(jax.tree.map(np.asarray, model.merged(weights)), tokens)
    np.testing.assert_allclose(jax.jit(model.logits)(weights, tokens), merged, atol=1e-4)
    assert np.abs(jax.jit(model.base.logits)(weights, tokens) - merged).max() > 0.1


def test_new_adapters_change_nothing_and_go_where_they_are_asked():
    model = tiny_model("llama", extra=LORA + "lora.layers = ['*.q', 'blocks.1.*.v']")
    adapters = model.initial_weights(0, dict.fromkeys(model.adapter_specs()))
    layers = ["blocks.0.mixer.qkv.q", "blocks.1.mixer.qkv.q", "blocks.1.mixer.qkv.v"]
    assert list(adapters) == [f"{layer}.lora_{factor}" for layer in layers for factor in "ab"]
    base = lively_weights(model.base)
    naive.assert_trees_close(model.merged(base | adapters), base, 0)


@pytest.mark.parametrize(("depth", "first"), [(12, 0), (16, 4), (31, 15)])
def test_the_upper_blocks_are_half_of_them_and_at_least_twelve(depth, first):
    model = tiny_model("llama", extra=LORA + f"sizes.n_layers = {depth}\nlora.layers = ['upper']")
    stacked = model.stackable()[f"blocks.{first}.mlp.down.lora_a"]
    assert stacked == [f"blocks.{index}.mlp.down.lora_a" for index in range(first, depth)]
    assert len(model.adapter_specs()) == 14 * (depth - first)


LOOPS = [
    pytest.param("llama", DEEP + "lora.layers = ['blocks.[23].*.v', 'blocks.[23].*.down']", 4, id="the upper layers"),
    pytest.param(
        "gemma3",
        LORA + "sizes.n_layers = 9\nGemma3.sliding_layers = [0, 2, 4, 6, 8]",
        3 * 14,
        id="a pattern of two, and one layer outside the loop",
        marks=pytest.mark.exhaustive,
    ),
]


@pytest.mark.parametrize(("name", "extra", "arrays"), LOOPS)
def test_the_loop_over_layers_takes_the_step_of_the_layers_written_out(name, extra, arrays):
    model = tiny_model(name, extra=f"{extra}\nlora.dropout = 0.2")
    trainer, weights, seed = trainer_of(model), lively_weights(model), jnp.uint32(1)
    assert len(trainer.state.weights) == arrays
    sums, grads = jax.jit(trainer.step.gradients)(trainer.state.weights, BATCH, seed, trainer.frozen_arrays())
    loss = sums["loss"]

    def plain(adapters):
        logits = model.apply(weights | adapters, BATCH.inputs, Context(BATCH.positions, seed))
        return naive.cross_entropy(logits, BATCH.targets, BATCH.mask, 50, 0.0) / BATCH.mask.sum()

    mean, expected = jax.jit(jax.value_and_grad(plain))({name: weights[name] for name in model.adapter_specs()})
    assert float(loss / BATCH.mask.sum()) == pytest.approx(float(mean), rel=1e-5)
    for first, names in model.stackable().items():
        expected[first] = np.stack([expected.pop(name) for name in names])
    naive.assert_trees_close(grads, expected, 1e-4)
    without_dropout = jax.jit(model.loss)(
        trainer.loss_weights, BATCH.inputs, BATCH.targets, BATCH.mask, Context(BATCH.positions, scored_only=True)
    )
    assert float(without_dropout[0]) != pytest.approx(float(loss), rel=1e-3)


def test_a_deep_model_decodes_in_loops_as_it_does_written_out(monkeypatch):
    monkeypatch.setattr("reloom.models.stacked.MOST_UNROLLED_ON_CPU", 3)
    model = tiny_model("llama", extra=DEEP + "lora.layers = ['blocks.[23].*']")
    weights, tokens, lengths = lively_weights(model), BATCH.inputs[:2], np.array([3, 7])

    def write(model, weights):
        first, cache = model.prefill(weights, tokens, lengths, 12)
        return first, model.decode(weights, cache, tokens[:, 0], lengths)

    plain, looped = (jax.jit(write, static_argnums=0).trace(one, weights) for one in (model, model.looped()))
    assert [str(traced.jaxpr).count("scan[") for traced in (plain, looped)] == [0, 4]
    naive.assert_trees_close(*(traced.lower().compile()(weights) for traced in (looped, plain)), 1e-4)


@pytest.mark.exhaustive
def test_sharding_accumulating_and_recomputing_change_no_adapter():
    plain = trainer_of(tiny_model("llama", extra=DEEP), dtype="bfloat16")
    recomputing = tiny_model("llama", extra=DEEP + "recompute.mixer = 'keep_products'\nrecompute.mlp = 'all'")
    other = trainer_of(recomputing, make_mesh(fsdp=2, tensor=2), dtype="bfloat16", accumulate=2)
    take_step(plain)
    saved = jax.device_get(plain.named_arrays())
    other.restore(jax.device_put(saved, jax.tree.map(lambda x: x.sharding, other.named_arrays())))
    assert take_step(other, 2)["loss"] == pytest.approx(take_step(plain, 2)["loss"], rel=1e-5)
    naive.assert_trees_close(other.named_arrays(), plain.named_arrays(), 1e-4)
    adapters = plain.step.model.adapter_specs()
    kinds = ("weights", "optimizer.mu", "optimizer.nu")
    assert other.named_arrays().keys() == {"optimizer.count", *(f"{k}.{name}" for k in kinds for name in adapters)}
    kernel = other.frozen_arrays()["blocks.3.mlp.up.kernel"]
    assert kernel.dtype == jnp.bfloat16 and kernel.addressable_shards[0].data.size == kernel.size // 4


def test_frozen_weights_get_no_gradient_no_state_and_no_change():
    model = tiny_model("gpt2", extra="sizes.d_model = 64\nsizes.d_ff = 256")
    whole, trainer = trainer_of(model), trainer_of(model, freeze=["*.kernel", "tokens.*"])
    assert take_step(trainer)["loss"] == pytest.approx(take_step(whole)["loss"])
    still = {name for name, x in lively_weights(model).items() if np.array_equal(x, trainer.weights[name])}
    assert still == {name for name in model.specs() if name.endswith(".kernel")} | {"tokens.embedding"}
    assert not any(name.endswith(tuple(still)) for name in trainer.named_arrays())
    naive.assert_trees_close(trainer.state.weights, {name: whole.weights[name] for name in trainer.state.weights})
    flops = [one.compiled.cost_analysis()["flops"] for one in (trainer, whole)]
    assert flops[0] < 0.75 * flops[1]  # A kernel's gradient is one of its three matmuls.


@pytest.mark.parametrize(("patterns", "message"), [(["*"], "nothing would train"), (["block.0.*"], "matches nothing")])
def test_mistaken_patterns_are_refused(patterns, message):
    with pytest.raises(UserError, match=message):
        frozen(tiny_model("gpt2").specs(), patterns, "float32")


def test_skipping_unscored_chunks_changes_no_sum_or_gradient():
    model, random = tiny_model("llama", extra="sizes.n_layers = 1"), np.random.default_rng(0)
    tokens, targets = random.integers(0, 50, (2, 26, 47))
    mask, positions = np.float32(random.random((26, 47)) < 0.3), np.tile(np.arange(47), (26, 1))

    def sums(weights, fast):
        context = Context(positions, scored_only=fast, looped=fast)
        return jax.grad(lambda w: model.loss(w, tokens, targets, mask / mask.sum(), context), has_aux=True)(weights)

    naive.assert_trees_close(*(jax.jit(sums, static_argnums=1)(lively_weights(model), flag) for flag in (True, False)))
