"""The policy 'disk'."""

import errno
import os
import shutil
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.cli.main import main
from reloom.config.settings import RunConfig
from reloom.errors import UserError
from reloom.layers import swap
from reloom.layers.swap import SwapFile
from reloom.parallel.sharding import batch_shards, make_mesh
from reloom.training.plan import swap_for
from tests.reference.kernels import assert_trees_close
from tests.runs import read_metrics, tiny_arguments
from tests.tiny import tiny_model
from tests.training.test_step import BATCH, take_step, trainer_on

pytestmark = pytest.mark.integration

DISK = "recompute.mixer = 'disk'\nrecompute.mlp = 'disk'\n"
ONE_LAYER = "sizes.n_layers = 1\nsizes.dropout = 0.1\n"
LOOP = "sizes.n_layers = 4\nlora.rank = 2\nlora.dropout = 0.1\n"


def swapping_trainer(name, extra, folder, mesh=None, accumulate=1):
    model, mesh = tiny_model(name, extra=extra + DISK), mesh or make_mesh(devices=jax.devices()[:1])
    settings = RunConfig(batch_size=4, accumulate=accumulate, swap_dir=str(folder))
    return trainer_on(model, mesh, accumulate=accumulate, swap=swap_for(model, settings, 12, mesh))


def gradients(trainer):
    arguments = trainer.state.weights, BATCH, jnp.uint32(1), trainer.frozen_arrays()
    return jax.device_get(jax.jit(trainer.step.gradients)(*arguments))


@pytest.mark.parametrize(
    ("name", "extra", "devices", "accumulate"),
    [
        ("relm", ONE_LAYER, 4, 2),
        ("llama", LOOP, 1, 1),
        pytest.param("gpt2", ONE_LAYER, 4, 1, marks=pytest.mark.exhaustive),
        pytest.param("encoder_decoder", ONE_LAYER, 1, 2, marks=pytest.mark.exhaustive),
    ],
    ids=["sharded", "loop", "gpt2", "encoder_decoder"],
)
@pytest.mark.exhaustive_but("loop")
def test_gradients_equal_those_kept_in_memory(name, extra, devices, accumulate, tmp_path, monkeypatch):
    monkeypatch.setattr(swap, "PIECE_BYTES", 170)  # Several pieces, of which the last overlaps.
    mesh = make_mesh(fsdp=2, tensor=2) if devices == 4 else make_mesh(devices=jax.devices()[:1])
    trainer, written = swapping_trainer(name, extra, tmp_path, mesh, accumulate), []
    write = SwapFile.write
    monkeypatch.setattr(SwapFile, "write", lambda file, array: written.append(array.nbytes) or write(file, array))
    with trainer.step.swap.one_step():
        swapped = gradients(trainer)
        assert not os.listdir(tmp_path)  # The files are open and have no name, so a crash can leave none.
    assert sum(written) >= trainer.step.swap.step_bytes * accumulate >= 4 * 12 * 16 * 4 * devices / batch_shards(mesh)
    assert_trees_close(swapped, gradients(trainer_on(tiny_model(name, extra=extra), mesh, accumulate=accumulate)), 1e-5)


def test_a_disk_that_fails_in_a_step_is_explained_and_changes_nothing(tmp_path, monkeypatch):
    trainer = swapping_trainer("relm", ONE_LAYER, tmp_path)
    before = jax.tree.map(np.array, trainer.state)
    for method, code in (("write", errno.ENOSPC), ("read", errno.EIO)):
        with monkeypatch.context() as patch, pytest.raises(UserError, match=f"{os.strerror(code)}.*run.swap_dir"):
            patch.setattr(SwapFile, method, Mock(side_effect=OSError(code, os.strerror(code))))
            take_step(trainer)
        np.testing.assert_equal(jax.device_get(trainer.state), before)
    assert take_step(trainer)["is_finite"]


def test_a_callback_gets_no_operand_that_jax_would_need_a_free_thread_to_copy(tmp_path, monkeypatch):
    sizes, write = [], swap.Swap._write

    def checked(self, device, operands):
        sizes.extend(operand.nbytes for operand in operands)
        return write(self, device, operands) if max(sizes) < 102_400 else np.int32(-1)  # Reading them could hang.

    monkeypatch.setattr(swap.Swap, "_write", checked)
    disk = swap.Swap(tmp_path, make_mesh(), 0)
    x = np.random.default_rng(0).standard_normal((4, 4500, 64), np.float32)
    square = disk.recomputed(lambda x, _: x * x)
    with disk.one_step():
        np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: square(x, None).sum()))(x), 2 * x)
    assert sum(sizes) == x.nbytes


def test_the_arrays_written_before_one_are_read_ahead_and_their_space_is_used_again(tmp_path, monkeypatch):
    offsets, read_span = [], SwapFile._read_span
    monkeypatch.setattr(SwapFile, "_read_span", lambda file, *span: offsets.append(span[0]) or read_span(file, *span))
    file = SwapFile(tmp_path)
    for _ in range(2):
        tickets = [file.write(np.full(4, value, np.uint8)) for value in range(4)]
        assert file.read(tickets[3], ahead=2) == bytes([3] * 4)
        assert file.read(tickets[1], ahead=0) == bytes([1] * 4) and offsets == [12, 8, 4]
        assert [file.read(tickets[value], ahead=0) for value in (2, 0)] == [bytes([2] * 4), bytes(4)]
        offsets.clear()
    file.close()


def test_train_checks_the_folder_first_and_then_swaps_to_it(tmp_path, monkeypatch, capsys):
    def train(folder):
        gin = f"{ONE_LAYER}{DISK}run.swap_dir = {str(folder)!r}"
        return main(tiny_arguments(tmp_path / "run", "relm", "-steps", 2, gin=gin))

    assert train(tmp_path / "run.tsv" / "swap") == 2
    assert "Not a directory" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(tmp_path)._replace(free=100)
        patch.setattr(swap, "shutil", Mock(disk_usage=lambda _: usage))
        assert train(tmp_path / "swap") == 2
    assert "Free some space" in capsys.readouterr().err
    assert train(tmp_path / "swap") == 0
    assert len(read_metrics(tmp_path / "run")) == 2 and not os.listdir(tmp_path / "swap")


@pytest.mark.parametrize("folder", [3, "gs://bucket/swap"])
def test_the_folder_must_be_a_local_path(folder):
    with pytest.raises(UserError, match=r"run\.swap_dir"):
        RunConfig(swap_dir=folder)
