import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.data.sequences import Batch
from reloom.optimizers import AdamW
from reloom.parallel.sharding import make_mesh, shard_batch
from reloom.training.objectives import NextToken
from reloom.training.step import Step
from reloom.training.trainer import Trainer
from tests.reference.kernels import assert_trees_close, packed_positions
from tests.tiny import lively_weights, tiny_model

random = np.random.default_rng(0)
# Rows differ widely in how much of them is scored, and one is not scored at all.
MASK = np.float32(random.random((4, 12)) < np.array([[0.9], [0.0], [0.2], [0.6]]))
BATCH = Batch(
    *random.integers(0, 50, (2, 4, 12), np.int32),
    packed_positions([12], [5, 7], [2, 10], [12]),
    MASK,
    np.full(4, 12, np.int32),
)
ONE_LAYER = "sizes.n_layers = 1\n"
LAYOUTS = {"data": (1, 1), "fsdp": (4, 1), "tensor": (1, 4), "fsdp_and_tensor": (2, 2)}


def trainer_on(model, mesh, **options):
    trainer = Trainer(Step(model, AdamW(), **options), mesh, 4, 12)
    trainer.initialise(0, lively_weights(model))
    return trainer


def take_step(trainer, step=1, batch=BATCH):
    rows = shard_batch(lambda first, count: jax.tree.map(lambda x: x[first : first + count], batch), 4, trainer.mesh)
    return jax.device_get(trainer.one_step(rows, np.array([0, step], np.uint32), 0.01))


@functools.cache
def losses(name, layout=None):
    mesh = make_mesh(*LAYOUTS[layout]) if layout else make_mesh(devices=jax.devices()[:1])
    depth = "" if name in ("reformer", "recall") else ONE_LAYER  # Their two layers differ.
    trainer = trainer_on(tiny_model(name, extra=depth + "sizes.dropout = 0.1"), mesh, clip_norm=1.0)
    return [float(figures["loss"] / figures["scored"]) for figures in (take_step(trainer, step) for step in (1, 2, 3))]


QUICK = {("reformer", "data"), ("relm", "fsdp"), ("gpt2", "fsdp_and_tensor")}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=() if (name, layout) in QUICK else pytest.mark.exhaustive)
        for name in ("reformer", "recall", "relm", "gpt2")
        for layout in LAYOUTS
    ],
)
@pytest.mark.integration
def test_four_devices_give_the_losses_of_one(name, layout):
    assert losses(name, layout) == pytest.approx(losses(name), abs=1e-4)
    assert losses(name)[2] < losses(name)[0]


def test_a_reversible_stack_keeps_activations_that_fit_and_gives_the_same_gradients():
    model = tiny_model("recall", extra=ONE_LAYER + "FastReformer.attention = ['lsh']\nsizes.dropout = 0.1")
    arguments = lively_weights(model), BATCH, jnp.uint32(3)
    reversed_, tight, kept = (
        jax.jit(Step(model, AdamW(), activation_budget=budget).gradients).lower(*arguments) for budget in (0, 2e4, 1e9)
    )
    assert tight.as_text() == reversed_.as_text()
    assert kept.as_text().count("dot_general") < reversed_.as_text().count("dot_general")
    assert_trees_close(kept.compile()(*arguments), reversed_.compile()(*arguments))


def test_accumulation_equals_one_large_batch():
    model = tiny_model(
        "reformer", extra=ONE_LAYER + "FastReformer.attention = ['lsh']"
    )  # It hashes alike in each part.
    whole, parts = (
        jax.jit(Step(model, AdamW(), accumulate=count).gradients)(lively_weights(model), BATCH, jnp.uint32(1))
        for count in (1, 4)
    )
    assert_trees_close(parts, whole, 1e-5)


@pytest.fixture(scope="module")
def small():
    return tiny_model("gpt2", extra=ONE_LAYER)


def test_smoothing_changes_the_gradient_but_not_the_reported_loss(small):
    plain, smoothed = (
        jax.jit(Step(small, AdamW(), objective=NextToken(share)).gradients)(lively_weights(small), BATCH, jnp.uint32(1))
        for share in (0.0, 0.3)
    )
    assert float(smoothed[0]["loss"]) == pytest.approx(float(plain[0]["loss"]))
    assert not np.allclose(smoothed[1]["final_norm.bias"], plain[1]["final_norm.bias"], atol=1e-3)


def test_clipping_and_steps_that_are_not_finite(small):
    trainer = trainer_on(small, make_mesh(), clip_norm=0.01)
    assert take_step(trainer)["is_finite"]
    before = jax.device_get(trainer.state)
    first_moment = np.sqrt(sum(np.sum(x**2) for name, x in before.optimizer.items() if name.startswith("mu.")))
    assert first_moment == pytest.approx(0.1 * 0.01, rel=1e-4)
    assert not take_step(trainer, batch=BATCH._replace(mask=MASK * np.nan))["is_finite"]
    assert_trees_close(trainer.state, before, 0)
    assert take_step(trainer, batch=BATCH._replace(mask=MASK * 0))["is_finite"]


@pytest.mark.parametrize("name", ["reformer", "relm", "gpt2"])
def test_fully_sharded_state_is_created_in_quarters(name):
    trainer = Trainer(Step(tiny_model(name, extra="sizes.d_model = 64"), AdamW()), make_mesh(fsdp=-1), 4, 12)
    trainer.initialise(0)
    arrays = jax.tree.leaves(trainer.state)
    held = sum(x.addressable_shards[0].data.nbytes for x in arrays)
    assert held == trainer.state_bytes() <= 0.3 * sum(x.nbytes for x in arrays)
