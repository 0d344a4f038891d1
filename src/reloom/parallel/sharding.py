"""The device mesh, and where each weight and each sequence of a batch lives on it. Models know nothing of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reloom.errors import UserError

AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")
# A branch's first kernel splits its outputs over `tensor` and its last its inputs, so it needs one all-reduce.
_MESH_AXES = {"embed": "fsdp", "hidden": "tensor", "vocab": "tensor", "position": "tensor"}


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


def fsdp_axis(placed: NamedSharding) -> int | None:
    """Which axis of a weight `fsdp` splits, counted from the end."""
    return placed.spec.index("fsdp") - len(placed.spec) if "fsdp" in placed.spec else None


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batch_shards(mesh: Mesh) -> int:
    """Into how many parts the mesh cuts a batch."""
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES)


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


def summed_over_shards(
    function: Callable[..., tuple[Any, dict[str, Any]]], placed: Mapping[str, NamedSharding]
) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """Runs `function(weights, frozen, batch, *shared) -> (loss, gradients)` on each device's sequences, and sums.

    Left free, the compiler may gather activations in place of weights, and sum a gradient in each turn of a loop.
    Here nothing crosses the batch axes unless it is asked for. `function` sees its part of each weight that `fsdp`
    splits, and returns that part's gradient, already summed over `fsdp`. The `tensor` axis is left to the compiler.
    """
    mesh = next(iter(placed.values())).mesh
    if all(mesh.shape[axis] == 1 for axis in BATCH_AXES):
        return function
    own = {name: PartitionSpec(*(axis if axis == "fsdp" else None for axis in x.spec)) for name, x in placed.items()}

    def on_device(*arguments: Any) -> tuple[Any, dict[str, Any]]:
        loss, grads = function(*arguments)
        summed = {name: jax.lax.psum(x, "data" if "fsdp" in own[name] else BATCH_AXES) for name, x in grads.items()}
        return jax.lax.psum(loss, BATCH_AXES), summed

    def run(weights: dict[str, Any], frozen: dict[str, Any], batch: Any, *shared: Any) -> tuple[Any, dict[str, Any]]:
        of_weights, of_frozen = ({name: own[name] for name in names} for names in (weights, frozen))
        return jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=(of_weights, of_frozen, PartitionSpec(BATCH_AXES), *[PartitionSpec()] * len(shared)),
            out_specs=(PartitionSpec(), of_weights),
            axis_names=set(BATCH_AXES if mesh.shape["tensor"] > 1 else mesh.axis_names),
            check_vma=False,
        )(weights, frozen, batch, *shared)

    return run


def batch_shard_index() -> jax.Array | None:
    """Inside `summed_over_shards`, which part of the batch this device holds."""
    is_inside = set(BATCH_AXES) <= set(jax.sharding.get_abstract_mesh().manual_axes)
    return jax.lax.axis_index(BATCH_AXES) if is_inside else None
