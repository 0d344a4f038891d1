"""Fully sharded weights inside the training step: each is gathered where it is used, and its gradient scattered."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's part of a weight that is split over the mesh's `fsdp` axis."""

    values: Array
    axis: int = dataclasses.field(metadata={"static": True})  # From the end, so that it holds for stacked layers too.
    dtype: DTypeLike = dataclasses.field(metadata={"static": True})  # The type in which it travels.


def _is_shard(node: Any) -> bool:
    return isinstance(node, Shard)


def has_shards(tree: Any) -> bool:
    return any(map(_is_shard, jax.tree.leaves(tree, is_leaf=_is_shard)))


def whole(tree: Any) -> Any:
    """The tree with an array in place of each `Shard`."""
    return jax.tree.map(lambda x: _gather(x.values, x.axis, x.dtype) if _is_shard(x) else x, tree, is_leaf=_is_shard)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _gather(x: Array, axis: int, dtype: DTypeLike) -> Array:
    sent = x.astype(dtype) if jnp.dtype(dtype).itemsize < x.dtype.itemsize else x
    return jax.lax.all_gather(sent, "fsdp", axis=axis % x.ndim, tiled=True).astype(x.dtype)


def _scatter(axis: int, dtype: DTypeLike, _: None, grad: Array) -> tuple[Array]:
    """Autodiff would sum the gradients in the narrow type."""
    return (jax.lax.psum_scatter(grad, "fsdp", scatter_dimension=axis % grad.ndim, tiled=True),)


_gather.defvjp(lambda x, axis, dtype: (_gather(x, axis, dtype), None), _scatter)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Dropped:
    index: int


def refetching(fetch: Callable[[Any], Any], function: Callable[..., Array]) -> Callable[..., Array]:
    """`function(fetch(source), *rest)`. The backward pass keeps its activations, but fetches the weights again.

    Otherwise every layer's whole weights would be held from one pass to the other.
    """

    @jax.custom_vjp
    def run(source: Any, *rest: Any) -> Array:
        return function(fetch(source), *rest)

    def forward(source: Any, *rest: Any) -> tuple[Array, Any]:
        weights = fetch(source)
        y, pull_back = jax.vjp(function, weights, *rest)
        places = {id(leaf): _Dropped(index) for index, leaf in enumerate(jax.tree.leaves(weights))}
        return y, (source, jax.tree.map(lambda kept: places.get(id(kept), kept), pull_back))

    def backward(saved: Any, cotangent: Array) -> tuple[Any, ...]:
        source, cotangent = jax.lax.optimization_barrier((saved[0], cotangent))  # Or XLA would reuse the first fetch.
        weights, to_source = jax.vjp(fetch, source)
        leaves = jax.tree.leaves(weights)
        pull_back = jax.tree.map(
            lambda kept: leaves[kept.index] if isinstance(kept, _Dropped) else kept,
            saved[1],
            is_leaf=lambda kept: isinstance(kept, _Dropped),
        )
        weight_grads, *others = pull_back(cotangent)
        grads = *to_source(weight_grads), *others
        return jax.tree.map(lambda grad: None if grad.dtype == jax.dtypes.float0 else grad, grads)

    run.defvjp(forward, backward)
    return run


def map_whole_matrices(
    function: Callable[[Array], Array], arrays: Mapping[str, Array], splits: Mapping[str, PartitionSpec]
) -> dict[str, Array]:
    """`function` of each matrix in `arrays` [..., rows, columns], whose last two axes are split as `splits` says.

    Matrices of one shape are dealt out whole among the devices, which then swap the parts of the results back. Left
    to the compiler, each matmul in `function` would gather or sum a whole matrix on every device.
    """
    groups = collections.defaultdict(list)
    for name, x in arrays.items():
        groups[x.shape[-2:], splits[name]].append(name)
    results: dict[str, Array] = {}
    for (_, split), names in groups.items():
        specs = tuple(PartitionSpec(*[None] * (arrays[name].ndim - 2), *split) for name in names)
        dealt = functools.partial(_dealt_out, function, split)
        mapped = jax.shard_map(dealt, in_specs=specs, out_specs=specs, check_vma=False)
        results |= dict(zip(names, mapped(*(arrays[name] for name in names)), strict=True))
    return results


def _dealt_out(function: Callable[[Array], Array], split: PartitionSpec, *parts: Array) -> tuple[Array, ...]:
    axes = [(name, dimension) for dimension, name in enumerate(split, 1) if name]
    piles = [part.reshape(-1, *part.shape[-2:]) for part in parts]
    x, ends = jnp.concatenate(piles), list(itertools.accumulate(map(len, piles)))
    x = jnp.pad(x, [(0, -len(x) % math.prod(jax.lax.axis_size(name) for name, _ in axes)), (0, 0), (0, 0)])
    for name, dimension in axes:
        x = jax.lax.all_to_all(x, name, 0, dimension, tiled=True)
    x = jax.vmap(function)(x)
    for name, dimension in reversed(axes):
        x = jax.lax.all_to_all(x, name, dimension, 0, tiled=True)
    return tuple(pile.reshape(part.shape) for pile, part in zip(jnp.split(x, ends), parts, strict=False))
