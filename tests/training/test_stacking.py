"""Training with the repeated layers stacked, and run as one loop."""

import jax
import pytest

from reloom.compat import trax
from reloom.layers import Context
from reloom.optimizers import AdamW, Muon, StockOptimizer
from reloom.parallel.sharding import make_mesh
from reloom.training import trainer as trainer_module
from reloom.training.step import Step
from reloom.training.trainer import Trainer
from tests.reference.kernels import assert_trees_close
from tests.tiny import OURS, lively_weights, tiny_model
from tests.training.test_step import BATCH, take_step

ONE_DEVICE = make_mesh(devices=jax.devices()[:1])
OPTIMIZERS = {
    "adamw": lambda: AdamW(eps=1e-3),
    "muon": lambda: Muon(eps=1e-3),
    "adam": lambda: StockOptimizer(trax.optimizers.Adam(0.0, eps=1e-3)),
    "adafactor": lambda: StockOptimizer(trax.optimizers.Adafactor(0.0, epsilon1=1e-6)),
}
# Rounding in a reversed pass can put a unit on the other side of ReLU's kink, which changes the gradient outright.
SMOOTH = "sizes.dropout = 0.1\nblock.activation = 'gelu'\n"
LORA = "lora.rank = 2\nlora.alpha = 2\nlora.dropout = 0.1\n"
FOUR = SMOOTH + "sizes.n_layers = 4\n"
PATTERN = SMOOTH + "sizes.n_layers = 9\n"  # Four turns of two layers, and one layer outside the loop.


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("name", "extra", "optimizer", "layout"),
    [
        ("reformer", SMOOTH + "FastReformer.attention = ['local']", "muon", (4, 1)),
        slow("reformer", PATTERN, "adam", (2, 2)),
        slow("reformer", PATTERN + LORA, "adamw", (4, 1)),
        slow("llama", FOUR + LORA, "muon", (2, 1)),
        slow("gpt2", FOUR + "recompute.mixer = 'all'\nrecompute.mlp = 'keep_products'", "adafactor", (2, 1)),
        slow("hybrid", PATTERN, "adamw", (1, 1)),
        slow("delta", FOUR, "adamw", (4, 1)),
        slow("encoder_decoder", FOUR + "EncoderDecoder.n_encoder_layers = 4", "adamw", (4, 1)),
    ],
    ids=["reversible", "pattern", "reversible adapters", "adapters", "recomputed", "hybrid", "delta", "two stacks"],
)
@pytest.mark.exhaustive
def test_a_loop_resumes_from_layers_written_out_and_takes_their_step(name, extra, optimizer, layout, monkeypatch):
    monkeypatch.setattr("reloom.layers.scanning._FEWEST_REPEATS", 2)  # Each layer written out is slow to compile.
    model = tiny_model(name, extra=extra)

    def trainer_with(groups, mesh):
        monkeypatch.setattr(trainer_module, "groups_to_stack", lambda *_: groups)
        trainer = Trainer(Step(model, OPTIMIZERS[optimizer]()), mesh, 4, 12)
        trainer.initialise(0, lively_weights(model))
        return trainer

    plain, looped = trainer_with({}, ONE_DEVICE), trainer_with(model.stackable(), make_mesh(*layout))
    assert len(looped.state.weights) < len(plain.state.weights)
    take_step(plain)
    saved = jax.device_get(plain.named_arrays())
    looped.restore(jax.device_put(saved, jax.tree.map(lambda x: x.sharding, looped.named_arrays())))
    with looped.lending_arrays() as arrays:
        assert_trees_close(arrays, saved, 0)
    assert take_step(looped, 2)["loss"] == pytest.approx(take_step(plain, 2)["loss"], rel=1e-5)
    assert_trees_close(looped.named_arrays(), plain.named_arrays(), 1e-4)

    score = jax.jit(lambda weights: model.loss(weights, *BATCH[:2], BATCH.mask, Context(BATCH.positions))[0])
    assert float(score(looped.loss_weights)) == pytest.approx(float(score(plain.loss_weights)), rel=1e-4)


@pytest.mark.parametrize("name", [name if name == "gpt2" else slow(name) for name in OURS])
def test_a_deeper_models_step_is_no_longer_a_program(name):
    def lines(layers):
        trainer = Trainer(Step(tiny_model(name, extra=f"sizes.n_layers = {layers}"), Muon()), ONE_DEVICE, 4, 12)
        return trainer.jitted().lower(*trainer.abstract_arguments()).as_text().count("\n")

    assert lines(24) == lines(16)


def test_a_cpu_writes_out_the_layers_of_a_shallow_model():
    model = tiny_model("gpt2", extra="sizes.n_layers = 12")
    assert (
        model.stackable()
        and Trainer(Step(model, AdamW()), ONE_DEVICE, 4, 12).shapes.weights.keys() == model.specs().keys()
    )
