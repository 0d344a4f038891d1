"""Fully sharded weights inside the training step: each is gathered where it is used, and its gradient scattered."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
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
