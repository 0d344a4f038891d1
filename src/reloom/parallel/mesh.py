"""The device mesh: data parallelism, fully sharded weights and tensor parallelism."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from reloom.errors import UserError

AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")


def make_mesh(fsdp: int = 1, tensor: int = 1, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """`fsdp = -1` takes every device that `tensor` leaves. The data axis takes the rest."""
    devices = list(devices or jax.devices())
    count = len(devices)
    if fsdp == -1 and tensor > 0:
        fsdp = max(1, count // tensor)
    if fsdp < 1 or tensor < 1 or count % (fsdp * tensor):
        divisors = [size for size in range(1, count + 1) if count % size == 0]
        raise UserError(
            f"mesh.fsdp = {fsdp} times mesh.tensor = {tensor} does not divide the {count} device(s). "
            f"Their product must be one of {divisors}."
        )
    shape = (count // (fsdp * tensor), fsdp, tensor)
    if devices[0].platform == "tpu" and count == jax.device_count():
        from jax.experimental import mesh_utils

        return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), AXES)
    return Mesh(np.array(devices).reshape(shape), AXES)


def batch_shards(mesh: Mesh) -> int:
    """Into how many parts the mesh cuts a batch."""
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES)
