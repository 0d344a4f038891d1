import re

import jax
import numpy as np
import optax
import pytest

from reloom.compat import trax
from reloom.kernels.target import traced_for
from reloom.layers import Spec
from reloom.optimizers import AdamW, Muon, StockOptimizer, warmup_cosine, warmup_linear, warmup_rsqrt
from reloom.parallel.collectives import collectives
from reloom.parallel.sharding import make_mesh, weight_shardings
from tests.reference.kernels import assert_trees_close, normal

WEIGHTS = {"blocks.0.up.bias": normal(6), "blocks.0.up.kernel": normal(4, 6), "tokens.embedding": normal(9, 4)}
GRADS = [{name: normal(*weight.shape, seed=seed) for name, weight in WEIGHTS.items()} for seed in (1, 2, 3)]


def descend(optimizer, steps=GRADS):
    weights, slots, update = WEIGHTS, optimizer.init_all(WEIGHTS), jax.jit(optimizer.update_all)
    for count, grads in enumerate(steps):
        weights, slots = update(weights, grads, slots, count, 0.1)
    return weights, slots


def test_adamw_decays_matrices_alone():
    reference = optax.adamw(0.1, 0.9, 0.95, weight_decay=0.3, mask={name: "bias" not in name for name in WEIGHTS})
    weights, state = WEIGHTS, reference.init(WEIGHTS)
    for grads in GRADS:
        updates, state = reference.update(grads, state, weights)
        weights = optax.apply_updates(weights, updates)
    assert_trees_close(descend(AdamW(weight_decay=0.3))[0], weights)


def test_muon_orthogonalises_block_matrices_and_leaves_the_rest_to_adam():
    weights, slots = descend(Muon(matrix_rate=2.0, weight_decay=0.0), GRADS[:1])
    change = (WEIGHTS["blocks.0.up.kernel"] - weights["blocks.0.up.kernel"]) / (0.1 * 2.0 * 1.5**0.5)
    assert np.linalg.svd(change, compute_uv=False) == pytest.approx([0.95] * 4, abs=0.3)
    assert_trees_close(weights["tokens.embedding"], descend(AdamW(weight_decay=0.0), GRADS[:1])[0]["tokens.embedding"])
    assert [name for name in slots if name.startswith("momentum")] == ["momentum.blocks.0.up.kernel"]


def test_muon_takes_the_steps_of_optaxs():
    name, reference = "blocks.0.up.kernel", optax.contrib.scale_by_muon(beta=0.9)
    weight, state, update = WEIGHTS[name], reference.init(WEIGHTS[name]), jax.jit(reference.update)
    for grads in GRADS:
        direction, state = update(grads[name], state)
        weight = weight - 0.1 * 4.0 * 1.5**0.5 * direction
    assert_trees_close(descend(Muon(momentum=0.9, weight_decay=0.0))[0][name], weight)


@pytest.mark.parametrize("layout", [(2, 2), pytest.param((4, 1), marks=pytest.mark.exhaustive)])
def test_muon_deals_out_split_matrices_whole_and_takes_the_same_step(layout):
    mesh, matrix = make_mesh(*layout), Spec((8, 12), role="matrix", axes=("embed", "hidden"))
    specs = {"three": matrix, "a": matrix, "b": matrix, "lora_b": Spec((2, 8), role="adapter", axes=(None, "embed"))}
    grads = {name: normal(*[3] * (name == "three"), *x.shape, seed=n) for n, (name, x) in enumerate(specs.items())}
    optimizer = Muon(balance_adapters=True).for_weights(specs, stacked={"three"})

    def step(grads):
        return optimizer.update_all(grads, grads, optimizer.init_all(grads), np.int32(2), 0.1)

    placed = weight_shardings(specs, mesh)
    placed["three"] = jax.NamedSharding(mesh, jax.P(None, *placed["three"].spec))
    split = jax.device_put(grads, placed)
    compiled = jax.jit(traced_for(mesh, step)).lower(split).compile()
    assert_trees_close(compiled(split), jax.jit(step)(grads))
    sent = collectives(compiled.as_text())
    assert {one.kind for one in sent if re.search(r"\[\d", one.shape)} == {"all-to-all"}  # The rest are scalars.


@pytest.mark.parametrize("shape", [(64, 4), (4, 256)])
def test_muon_moves_an_adapters_entries_alike_at_any_shape(shape):
    optimizer = Muon(adapter_rate=1.5, weight_decay=0.0).for_weights({"a": Spec(shape, role="adapter")})
    zeros = {"a": np.zeros(shape, np.float32)}
    moved, _ = optimizer.update_all(zeros, {"a": normal(*shape)}, optimizer.init_all(zeros), 0, 0.1)
    assert np.std(moved["a"]) == pytest.approx(0.15, rel=0.3)


@pytest.mark.parametrize(
    "make", [lambda: trax.optimizers.Adam(0.1, clip_grad_norm=1.0), lambda: trax.optimizers.Adafactor(0.1)]
)
def test_trax_optimizers_do_what_they_do_in_trax(make):
    reference, weights = make(), WEIGHTS
    slots, settings = reference.tree_init(weights)
    for count, grads in enumerate(GRADS):
        weights, slots, _ = reference.tree_update(count, grads, weights, slots, settings)
    assert_trees_close(descend(StockOptimizer(make()))[0], weights)


def test_schedules():
    assert [warmup_linear(1.0, 6, 2)(step) for step in range(1, 7)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert [warmup_linear(1.0, 8, 0, decay_share=0.25)(step) for step in (1, 7, 8)] == [1, 1, 0.5]
    assert [warmup_cosine(2.0, 12, 2)(step) for step in (2, 8, 13)] == pytest.approx([2, 1.1, 0.2])
    assert [warmup_rsqrt(1.0, 32, 2, timescale=4)(step) for step in (1, 4, 16, 25)] == [0.5, 1, 0.5, 0.2]


@pytest.mark.parametrize("factor", "ab")
def test_a_balanced_adapter_steps_least_where_its_gradient_is_usually_largest(factor):
    name, turned = f"up.lora_{factor}", np.transpose if factor == "b" else np.asarray
    grad = np.random.default_rng(0).standard_normal((64, 4), np.float32)
    grad[0] *= 30
    weights = {name: np.zeros_like(turned(grad))}

    def step(balances, grad):
        optimizer = Muon(adapter_rate=1.0, weight_decay=0.0, balance_adapters=balances)
        optimizer = optimizer.for_weights({name: Spec(weights[name].shape, role="adapter")})
        return optimizer.update_all(weights, {name: turned(grad)}, optimizer.init_all(weights), np.int32(0), 1.0)

    (plain, old), (balanced, new) = step(False, grad), step(True, grad)
    shares = [np.sum(turned(moved[name])[0] ** 2) / np.sum(moved[name] ** 2) for moved in (plain, balanced)]
    assert shares[1] < shares[0] / 5 and np.sum(turned(balanced[name]) * grad) < 0
    assert np.sqrt(np.mean(balanced[name] ** 2)) == pytest.approx(1.35, rel=1e-3)
    np.testing.assert_allclose(new[f"momentum.{name}"], old[f"momentum.{name}"], rtol=1e-5)
    assert not np.any(step(True, 0 * grad)[0][name])  # The first factor's gradient starts at zero.
