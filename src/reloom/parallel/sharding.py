"""Where each weight and each sequence of a batch lives on the mesh. Model code knows nothing of this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reloom.parallel.mesh import BATCH_AXES

# A branch's first kernel splits its outputs over `tensor` and its last its inputs, so it needs one all-reduce.
_MESH_AXES = {"embed": "fsdp", "hidden": "tensor", "vocab": "tensor", "position": "tensor"}


def partition(shape: Sequence[int], axes: Sequence[str | None], axis_sizes: Mapping[str, int]) -> PartitionSpec:
    """Splits each logical axis over its axis of the mesh, where the size divides. Vectors are copied."""
    if len(shape) < 2:
        return PartitionSpec()
    chosen: list[str | None] = []
    for size, logical in zip(shape, axes, strict=True):
        axis = _MESH_AXES.get(logical or "")
        fits = axis and axis not in chosen and axis_sizes[axis] > 1 and size % axis_sizes[axis] == 0
        chosen.append(axis if fits else None)
    return PartitionSpec(*chosen)


def weight_shardings(specs: Mapping[str, Any], mesh: Mesh) -> dict[str, NamedSharding]:
    return {name: NamedSharding(mesh, partition(spec.shape, spec.axes, mesh.shape)) for name, spec in specs.items()}


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def shard_batch(read: Callable[[int, int], Any], sequences: int, mesh: Mesh) -> Any:
    """A global batch of `sequences`, of which this host calls `read(first, count)` for its own sequences alone."""
    sharding = batch_sharding(mesh)
    spans = {
        device: index[0].indices(sequences)[:2]
        for device, index in sharding.addressable_devices_indices_map((sequences,)).items()
        if index
    }
    parts = {span: read(span[0], span[1] - span[0]) for span in set(spans.values())}

    def assemble(*pieces: np.ndarray) -> jax.Array:
        shards = [jax.device_put(piece, device) for piece, device in zip(pieces, spans, strict=True)]
        return jax.make_array_from_single_device_arrays((sequences, *pieces[0].shape[1:]), sharding, shards)

    return jax.tree.map(assemble, *(parts[span] for span in spans.values()))
