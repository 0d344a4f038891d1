"""A CPU rounds to float16 as a GPU does, so its underflows and overflows are real here."""

import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reloom
from reloom.cli.main import main
from reloom.errors import RunError
from reloom.kernels.dense import matmul
from reloom.kernels.precision import native_precision
from reloom.parallel.sharding import make_mesh
from reloom.store.loading import read_weights
from reloom.training.loss_scale import with_loss_scale
from reloom.training.meter import Meter
from reloom.training.plan import compute_dtype
from tests.reference.kernels import normal
from tests.runs import read_metrics, train_tiny
from tests.tiny import FAMILIES, MODELS, lively_weights, tiny_model
from tests.training.test_step import ONE_LAYER, take_step, trainer_on


@pytest.mark.parametrize(
    ("capability", "new", "stored_as_auto"),
    [
        ("6.0", "float32", "float32"),
        ("7.5", "float16", "float32"),
        ("12.0", "bfloat16", "bfloat16"),
        ("gfx90a", "float32", "float32"),
    ],
)
def test_a_gpu_without_bfloat16_takes_float16(capability, new, stored_as_auto):
    devices = [SimpleNamespace(platform="gpu", compute_capability=capability)]
    mesh = SimpleNamespace(devices=np.array(devices), local_devices=devices)
    assert (native_precision(mesh), compute_dtype("auto", mesh)) == (new, stored_as_auto)


def test_the_scale_saves_small_gradients_and_is_lowered_for_large_ones():
    x, kernel, scored = normal(5, 4), normal(4, 3), 1e6

    def gradients(slope, divisor):
        loss, grad = jax.value_and_grad(lambda w: jnp.sum(matmul(x, w, jnp.float16)) * slope / divisor)(kernel)
        return {"loss": loss * divisor}, {"kernel": grad}

    scaled = jax.jit(lambda slope: with_loss_scale(lambda divisor: gradients(slope, divisor), scored)[1]["kernel"])
    assert not gradients(1e-4, scored)[1]["kernel"].any()
    for slope in (1e-4, 1e5, 1e7):  # One for each scale.
        np.testing.assert_allclose(scaled(slope) * scored / slope, np.tile(x.sum(0)[:, None], 3), atol=0.01)
    assert not np.isfinite(scaled(1e9)).any()


@pytest.mark.parametrize(
    ("name", "layout"),
    [("gpt2", ()), *(pytest.param(name, (2, 2), marks=pytest.mark.exhaustive) for name in MODELS | FAMILIES)],
)
def test_a_step_is_close_to_float32s_and_an_overflow_changes_nothing(name, layout):
    model = tiny_model(name, extra="" if layout else ONE_LAYER)
    mesh = make_mesh(*layout, devices=None if layout else jax.devices()[:1])
    exact, narrow = (trainer_on(model, mesh, dtype=dtype) for dtype in (jnp.float32, jnp.float16))
    expected, found = take_step(exact), take_step(narrow)
    assert found["loss"] != expected["loss"] and found["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    # Adam's first moments are the gradients.
    wanted, got = (
        np.concatenate([np.ravel(x) for key, x in each.state.optimizer.items() if key.startswith("mu.")])
        for each in (exact, narrow)
    )
    assert np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted)
    if name == "gpt2":
        narrow.initialise(0, {key: x * 1e6 if "up.kernel" in key else x for key, x in lively_weights(model).items()})
        before = jax.tree.map(np.array, narrow.state)
        assert not take_step(narrow)["is_finite"]
        jax.tree.map(np.testing.assert_array_equal, before, narrow.state)


def test_divergence_in_float16_names_float32():
    meter = Meter(jnp.dtype("float16"))
    meter.add(1, {"signal": 0, "tokens": 1, "is_finite": False})
    list(meter.read(0))
    with pytest.raises(RunError, match="Add -precision float32"):
        meter.require_a_finite_step(1)


@pytest.mark.integration
def test_a_run_learns_resumes_bit_for_bit_and_can_go_on_in_float32(tmp_path):
    whole = train_tiny(tmp_path / "whole", "gpt2", "-precision", "float16", "-checkpoint_every", 2, gin=ONE_LAYER)
    assert read_metrics(whole)[-1]["train_loss"] < read_metrics(whole)[0]["train_loss"]
    shutil.rmtree((cut := shutil.copytree(whole, tmp_path / "cut")) / "checkpoints" / "4")
    assert main(["train", "-dir", str(cut)]) == 0
    expected, found = (read_weights(run, "latest").weights for run in (whole, cut))
    assert all(np.array_equal(expected[name], found[name]) for name in expected)
    assert main(["train", "-dir", str(cut), "-steps", "5", "-precision", "float32"]) == 0
    losses = [reloom.load(whole, precision=precision).score("a", "b").loss for precision in ("auto", "float16")]
    assert losses[0] == pytest.approx(losses[1], abs=0.01)
