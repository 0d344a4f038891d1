"""An objective with nothing of the next-token loss in it trains through the same step and loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.layers import Context
from reloom.optimizers import AdamW
from reloom.parallel.sharding import make_mesh, shard_batch
from reloom.training import job
from reloom.training.loop import Loop
from reloom.training.objectives import Counts, Objective
from reloom.training.step import Step
from reloom.training.trainer import Trainer
from tests.reference.kernels import assert_trees_close
from tests.runs import read_metrics, train_tiny
from tests.tiny import lively_weights, tiny_model

LENGTH = 6


class Ranking(Objective):
    """After each prompt, one token should be likelier than another."""

    def batch_shapes(self, size, length):
        ids = jax.ShapeDtypeStruct((size,), jnp.int32)
        prompts = jax.ShapeDtypeStruct((size, LENGTH), jnp.int32)
        return {"prompts": prompts, "choices": (ids, ids), "is_rated": jax.ShapeDtypeStruct((size,), bool)}

    def counts(self, batch):
        return Counts(scored=batch["is_rated"].sum(), tokens=jnp.int32(batch["prompts"].size))

    def loss(self, model, weights, part, context_at, scored):
        prompts = part["prompts"]
        logits = model.apply(weights, prompts, context_at(jnp.broadcast_to(jnp.arange(LENGTH), prompts.shape)))[:, -1]
        better, worse = (logits[jnp.arange(len(prompts)), ids] for ids in part["choices"])
        loss = jnp.sum(jax.nn.softplus(worse - better) * part["is_rated"])
        return loss / scored, {"loss": loss, "wins": jnp.sum((better > worse) & part["is_rated"])}


def rankings(first, count):
    """Eight rows, over and over. Devices and micro-batches get unequal numbers of rated ones."""
    rows, random = np.arange(first, first + count) % 8, np.random.default_rng(0)
    prompts, better = random.integers(0, 50, (8, LENGTH), np.int32)[rows], np.int32(rows + 10)
    return {"prompts": prompts, "choices": (better, better + 20), "is_rated": np.isin(rows, [0, 1, 2, 4, 7])}


def test_devices_and_micro_batches_give_the_mean_gradient_and_the_sums_of_the_whole_batch():
    model, mesh = tiny_model("gpt2", extra="sizes.n_layers = 1\nsizes.dropout = 0.0"), make_mesh(fsdp=2)
    weights = lively_weights(model)
    trainer = Trainer(Step(model, AdamW(), accumulate=2, objective=Ranking()), mesh, 8, LENGTH)
    trainer.initialise(0, weights)

    def take_step():
        return jax.device_get(trainer.one_step(shard_batch(rankings, 8, mesh), np.zeros(2, np.uint32), 0.01))

    plain = jax.grad(lambda weights: Ranking().loss(model, weights, rankings(0, 8), Context, 5), has_aux=True)
    grads, sums = jax.jit(plain)(weights)
    first = take_step()
    assert (first["scored"], first["tokens"]) == (5, 8 * LENGTH) and first["wins"] == sums["wins"] < 5
    assert first["loss"] == pytest.approx(float(sums["loss"]), rel=1e-5)
    assert_trees_close({name: 10 * trainer.state.optimizer[f"mu.{name}"] for name in grads}, grads, 1e-5)
    *_, last = (take_step() for _ in range(10))
    assert last["wins"] == 5 and last["loss"] < first["loss"] / 2


def test_the_loop_reports_an_objectives_own_means(tmp_path, monkeypatch):
    class Stream:
        def shuffled(self, seed, first, count, *rates):
            return rankings(first, count)

        def __len__(self):
            return 8

    monkeypatch.setattr("reloom.training.plan.NextToken", lambda *_, **__: Ranking())
    monkeypatch.setattr(job, "Loop", lambda plan, folder, _, *rest: Loop(plan, folder, Stream(), *rest))
    flags = "-steps", 12, "-batch_size", 8
    reports = read_metrics(train_tiny(tmp_path / "run", "gpt2", *flags, gin="sizes.n_layers = 1\nrun.report_every = 4"))
    assert [report["step"] for report in reports] == [1, 4, 8, 12]
    assert reports[0]["train_loss"] == pytest.approx(np.log(2), abs=0.1)  # A new model has no preference.
    assert reports[0]["train_wins"] in (0, 0.2, 0.4, 0.6, 0.8) and reports[-1]["train_wins"] == 1
    assert reports[-1]["train_loss"] < reports[0]["train_loss"] / 2
