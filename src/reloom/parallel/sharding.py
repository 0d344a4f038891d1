"""Where each weight and each row of a batch lives on the mesh. Model code knows nothing of this."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reloom.parallel.mesh import BATCH_AXES

# Projections back into the residual stream split their input, so a branch needs one all-reduce.
_SPLITS_INPUT = re.compile(r"\.(out|down)\.kernel$|embedding$")


def weight_spec(name: str, shape: tuple[int, ...], axis_sizes: Mapping[str, int]) -> PartitionSpec:
    """Splits a matrix over `tensor` one way and `fsdp` the other, where its sizes divide. Vectors are copied."""
    if len(shape) < 2:
        return PartitionSpec()
    wanted = ("tensor", "fsdp") if _SPLITS_INPUT.search(name) else ("fsdp", "tensor")
    fitting = [
        axis if axis_sizes[axis] > 1 and size % axis_sizes[axis] == 0 else None
        for axis, size in zip(wanted, shape[-2:], strict=True)
    ]
    return PartitionSpec(*[None] * (len(shape) - 2), *fitting)


def weight_shardings(shapes: Mapping[str, Any], mesh: Mesh) -> dict[str, NamedSharding]:
    """Also serves optimizer slots, whose names end in their weight's name."""
    return {name: NamedSharding(mesh, weight_spec(name, x.shape, mesh.shape)) for name, x in shapes.items()}


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def shard_rows(read: Callable[[int, int], Any], rows: int, mesh: Mesh) -> Any:
    """A global batch of `rows`, of which this host calls `read(first, count)` for its own rows alone."""
    sharding = batch_sharding(mesh)
    spans = {
        device: index[0].indices(rows)[:2]
        for device, index in sharding.addressable_devices_indices_map((rows,)).items()
        if index
    }
    parts = {span: read(span[0], span[1] - span[0]) for span in set(spans.values())}

    def assemble(*pieces: np.ndarray) -> jax.Array:
        shards = [jax.device_put(piece, device) for piece, device in zip(pieces, spans, strict=True)]
        return jax.make_array_from_single_device_arrays((rows, *pieces[0].shape[1:]), sharding, shards)

    return jax.tree.map(assemble, *(parts[span] for span in spans.values()))
