import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.config import session
from reloom.config.options import Recompute
from reloom.config.statements import parse
from reloom.errors import UserError
from reloom.kernels import long_sequences
from reloom.layers import Context
from reloom.layers.base import scope
from reloom.layers.stack import Stack
from reloom.models import DeltaBlock, FullBlock, GPT2Block, LocalBlock, LSHBlock, ReLMBlock
from tests.reference.kernels import assert_trees_close, normal, packed_positions

SIZES = {"d_model": 8, "n_heads": 2, "d_ff": 12, "dropout": 0.2}
MODERN = "block.rotary = True\nblock.qk_norm = True\nblock.norm = 'rms'\nblock.activation = 'swiglu'\n"
BLOCKS = {
    "gpt2": (lambda: GPT2Block(**SIZES), ""),
    "gpt2_options": (lambda: GPT2Block(**SIZES), MODERN),
    "full": (lambda: FullBlock(**SIZES), "block.activation = 'squared_relu'\nblock.chunk_tokens = 16\n"),
    "local": (lambda: LocalBlock(4, **SIZES), ""),
    "lsh": (lambda: LSHBlock(3, 2, 4, **SIZES), ""),
    "next_values": (lambda: LSHBlock(3, 2, 2, **SIZES, next_values=True, key_tokens=[1, 3], exact_buckets=4), ""),
    "late_values": (lambda: LSHBlock(3, **SIZES, late_values=[3, 1], key_tokens=[1, 2], exact_buckets=4), ""),
    "delta": (lambda: DeltaBlock(**SIZES), ""),
    "relm": (lambda: ReLMBlock(0.2), ""),
    "relm_published": (lambda: ReLMBlock(0.2), "LoU.gate = 'raw'\nLoU.wiring = 'published'\n"),
}
POSITIONS = packed_positions([9, 14], [23])
X = normal(2, 23, 8)
TOKENS = np.random.default_rng(0).integers(3, size=(2, 23))
TRAINING = Context(POSITIONS, np.uint32(3), tokens=TOKENS)


def build(names, gin="", reversible=False):
    with session.in_force(parse("".join(BLOCKS[name][1] for name in names) + gin, "test")):
        stack = Stack("blocks", [BLOCKS[name][0]() for name in names], reversible, Recompute())
    specs = enumerate(stack.weight_specs(8).items())
    return stack, {name: spec.mean + 0.2 * normal(*spec.shape, seed=seed) for seed, (name, spec) in specs}


def gradients(run, weights):
    def objective(weights, x):
        return sum(jnp.sum(stream * normal(*X.shape, seed=index)) for index, stream in enumerate(run(weights, x)))

    return jax.jit(jax.value_and_grad(objective, (0, 1)))(weights, X)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.exhaustive_but("gpt2_options", "local", "next_values", "late_values", "delta", "relm")
def test_block_is_causal_keeps_examples_apart_and_recomputes_exactly(name):
    stack, weights = build([name])
    run = jax.jit(lambda x, positions, tokens: stack.apply(weights, x, Context(positions, tokens=tokens))[0])
    before = run(X, POSITIONS, TOKENS)

    def changed(places):
        x, tokens = X.copy(), TOKENS.copy()
        tokens[:, places] = (tokens[:, places] + 1) % 3
        x[:, places] = normal(*x[:, places].shape, seed=5)
        return np.abs(run(x, POSITIONS, tokens) - before).max(-1) > 1e-5

    later, neighbour = changed(slice(15, None)), changed(slice(0, 9))
    assert not later[:, :15].any() and later[:, 15:].all()
    assert not neighbour[0, 9:].any() and neighbour[1, 9:].any()
    moved = run(*(np.roll(whole, -9, axis=1) for whole in (X, POSITIONS, TOKENS)))
    np.testing.assert_allclose(moved[0, :14], before[0, 9:], atol=1e-5)

    kept = gradients(lambda w, x: stack.apply(w, x, TRAINING), weights)
    recomputing, _ = build([name], "recompute.mixer = 'all'\nrecompute.mlp = 'keep_products'")
    assert_trees_close(gradients(lambda w, x: recomputing.apply(w, x, TRAINING), weights), kept)


@pytest.mark.parametrize(("name", "reversible"), [("local", True), ("relm", False), ("delta", True)])
@pytest.mark.exhaustive_but("local-True")
def test_long_rows_go_in_stretches_with_the_same_gradients(name, reversible, monkeypatch):
    stack, weights = build([name], "recompute.mixer = 'keep_products'", reversible)
    whole = gradients(lambda w, x: stack.apply(w, x, TRAINING), weights)
    monkeypatch.setattr(long_sequences, "LONG_ROW", 20)
    assert_trees_close(gradients(lambda w, x: stack.apply(w, x, TRAINING), weights), whole)


@pytest.mark.parametrize(
    ("block", "gin"),
    [
        (lambda **sizes: LocalBlock(3, **sizes), MODERN),
        (lambda **sizes: LSHBlock(2, 1, 2, **sizes, next_values=True, key_tokens=[1, 3], exact_buckets=4), ""),
        pytest.param(lambda **sizes: LSHBlock(2, 1, 4, **sizes), MODERN, marks=pytest.mark.exhaustive),
    ],
    ids=["local", "lsh_next_values", "lsh"],
)
def test_long_reversible_rows_are_updated_in_place_with_the_same_gradients(block, gin, monkeypatch):
    monkeypatch.setitem(BLOCKS, "plain", (lambda: block(**SIZES | {"dropout": 0.0}), ""))
    stack, weights = build(["plain"], gin, reversible=True)
    whole = gradients(lambda w, x: stack.apply(w, x, TRAINING), weights)
    monkeypatch.setattr(long_sequences, "LONG_ROW", 20)
    monkeypatch.setattr(long_sequences, "STRETCH_TOKENS", 7)  # The last stretch overlaps the one before.
    assert all(branch.in_place(TRAINING) for branch in stack.branches.values())
    assert_trees_close(gradients(lambda w, x: stack.apply(w, x, TRAINING), weights), whole)


@pytest.mark.integration
def test_reversible_gradients_equal_plain_autodiff_with_dropout_and_lsh():
    names = ["lsh", "relm", "next_values", "late_values", "local"]
    stack, weights = build(names, "block.chunk_tokens = 16", reversible=True)

    def plainly(weights, x):

        return stack.walk(x, lambda name, branch, x: branch.update(scope(weights, name), x, TRAINING.within(name)))

    assert_trees_close(gradients(lambda w, x: stack.apply(w, x, TRAINING), weights), gradients(plainly, weights))


def test_lsh_rotations_are_fresh_in_training_and_fixed_otherwise():
    attention = LSHBlock(3, 2, 4, **SIZES).branches["mixer"]
    assert not np.allclose(attention.rotations(jnp.uint32(1)), attention.rotations(jnp.uint32(2)))
    np.testing.assert_allclose(attention.rotations(None)[0][0, 0], [1.7640524, 0.4001572])


def test_many_buckets_are_hashed_as_a_product():
    attention = LSHBlock(64, 1, max_len=2**20, **SIZES).branches["mixer"]
    assert [rotation.shape[-1] for rotation in attention.rotations(None)] == [64, 64]


@pytest.mark.parametrize(
    "setting",
    [{"key_tokens": 0}, {"key_tokens": [2, 33]}, {"exact_buckets": 0}, {"scale": -1}, {"late_values": [7, 0]}],
)
def test_impossible_lsh_settings_are_refused_by_name(setting):
    with pytest.raises(UserError, match=f"LSHBlock.{next(iter(setting))}"):
        LSHBlock(**SIZES, **setting)
