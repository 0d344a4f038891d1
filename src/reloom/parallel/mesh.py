"""The device mesh: data parallelism, fully sharded weights and tensor parallelism."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from reloom.errors import UserError

AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")


def make_mesh(fsdp: int = 1, tensor: int = 1, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """`fsdp = -1` takes every device of a slice that `tensor` leaves. The data axis takes the rest.

    Only the data axis spans TPU slices, since the network between them is slow.
    """
    devices = list(devices or jax.devices())
    slices = count_slices(devices)
    count = len(devices) // slices
    if fsdp == -1 and tensor > 0:
        fsdp = max(1, count // tensor)
    if fsdp < 1 or tensor < 1 or count % (fsdp * tensor):
        divisors = [size for size in range(1, count + 1) if count % size == 0]
        raise UserError(
            f"mesh.fsdp = {fsdp} times mesh.tensor = {tensor} does not divide the {count} device(s)"
            f"{' of a slice' * (slices > 1)}. Their product must be one of {divisors}."
        )
    shape = (count // (fsdp * tensor), fsdp, tensor)
    if slices > 1:
        grid = mesh_utils.create_hybrid_device_mesh(shape, (slices, 1, 1), devices, allow_split_physical_axes=True)
    elif devices[0].platform == "tpu" and not set(devices) < set(jax.devices()):  # A part may not be a whole box.
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        grid = np.array(devices).reshape(shape)
    return Mesh(grid, AXES)


def count_slices(devices: Sequence[jax.Device]) -> int:
    """A TPU's devices have a `slice_index` only where there may be several."""
    return len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1


def batch_shards(mesh: Mesh) -> int:
    """Into how many parts the mesh cuts a batch."""
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES)
