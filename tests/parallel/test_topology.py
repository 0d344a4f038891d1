"""Slices by name, and meshes on imitations of their devices."""

import dataclasses
import itertools

import jax.numpy as jnp
import pytest

from reloom.errors import UserError
from reloom.parallel.sharding import make_mesh
from reloom.parallel.topology import parse_topology
from reloom.training.plan import compute_dtype

NONE, ALL = (False, False, False), (True, True, True)


@dataclasses.dataclass(frozen=True)
class Chip:
    coords: tuple[int, ...]
    slice_index: int
    device_kind: str = "TPU v5 lite"
    platform: str = "tpu"
    core_on_chip: int = 0


def chips(x, y, slices=1):
    return [Chip((i, j, 0), index) for j, i, index in itertools.product(range(y), range(x), range(slices))]


@pytest.mark.parametrize(
    ("name", "shape", "wrap", "slices"),
    [
        ("v5e-1", (1, 1), NONE, 1),
        ("v5litepod-8", (2, 4), NONE, 1),
        ("v6e-128", (8, 16), (False, True, False), 1),
        ("4xv5e-256", (16, 16), (True, True, False), 4),
        ("v4-8", (2, 2, 1), NONE, 1),
        ("v4-64", (2, 4, 4), NONE, 1),
        ("v4-1536", (8, 8, 12), ALL, 1),
        ("v5p-128", (4, 4, 4), ALL, 1),
        ("2xv5p-640", (4, 4, 20), ALL, 2),
        ("v5p-17920", (16, 20, 28), ALL, 1),
    ],
)
def test_a_name_gives_its_slice(name, shape, wrap, slices):
    topology = parse_topology(name)
    assert (topology.shape, topology.wrap, topology.slices) == (shape, wrap, slices)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("v5e-12", "v5e-8 or v5e-16"),
        ("v5p-4", "v5p-8 or v5p-16"),
        ("v6e-512", "v6e-128 or v6e-256"),
        ("999xv5e-8", "at most 256"),
        *((name, "as in v5e-8") for name in ("", "v3-8", "v5e", "0xv5e-8", "v5e-" + "9" * 5000)),
    ],
    ids=lambda text: text[:16],
)
def test_an_unknown_slice_is_refused(name, remedy):
    with pytest.raises(UserError, match=remedy):
        parse_topology(name)


@pytest.mark.parametrize(("fsdp", "tensor", "shape"), [(1, 1, (48, 1, 1)), (-1, 2, (3, 8, 2)), (4, 1, (12, 4, 1))])
def test_only_the_data_axis_spans_slices(fsdp, tensor, shape):
    devices = chips(4, 4, slices=3)
    grid = make_mesh(fsdp, tensor, devices).devices
    assert grid.shape == shape and set(grid.flat) == set(devices)
    assert all(len({device.slice_index for device in replica.flat}) == 1 for replica in grid)


def test_weights_are_not_split_across_slices():
    with pytest.raises(UserError, match=r"8 device\(s\) of a slice"):
        make_mesh(16, 1, chips(2, 4, slices=2))


def test_a_slice_elsewhere_is_laid_out_as_a_ring_and_computes_in_bfloat16():
    mesh = make_mesh(-1, 1, chips(4, 4))
    ring = [device.coords for device in mesh.devices.flat]
    assert all(abs(a[0] - b[0]) + abs(a[1] - b[1]) == 1 for a, b in itertools.pairwise([*ring, ring[0]]))
    assert (compute_dtype("auto", mesh), compute_dtype("auto", make_mesh())) == (jnp.bfloat16, jnp.float32)
