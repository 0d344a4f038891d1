"""Rows so long that memory comes before speed."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from reloom.kernels.chunks import Tree, join, pad_axis
from reloom.kernels.target import platform

LONG_ROW = 16_384
Tokenwise = Callable[[Tree, Array], Array]


def is_long(length: int) -> bool:
    return length > LONG_ROW


def compiler_options(length: int, mesh: Mesh | None = None) -> dict[str, str] | None:
    """A CPU's default schedule is a few percent faster, but about doubles a long sequence's memory."""
    is_lean = is_long(length) and platform(mesh) == "cpu"
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if is_lean else None


def map_if_long(function: Tokenwise, weights: Tree, x: Array) -> Array:
    """`function(weights, x)`, which may close over no traced value. A long sequence goes a stretch at a time."""
    if not is_long(x.shape[1]):
        return function(weights, x)
    return _by_stretches(function, -(-4 * x.shape[1] // LONG_ROW), weights, x)


def _stretch_reader(x: Array, count: int) -> Callable[[Array], Array]:
    """Slices in place. Scanning over `chunks.split(x)` makes XLA copy the whole sequence."""
    size = -(-x.shape[1] // count)
    padded = pad_axis(x, 1, size * count)
    return lambda index: jax.lax.dynamic_slice_in_dim(padded, index * size, size, axis=1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _by_stretches(function: Tokenwise, count: int, weights: Tree, x: Array) -> Array:
    read = _stretch_reader(x, count)
    return join(jax.lax.map(lambda index: function(weights, read(index)), jnp.arange(count)), x.shape[1])


def _forward(function: Tokenwise, count: int, weights: Tree, x: Array) -> tuple[Array, Tree]:
    return _by_stretches(function, count, weights, x), (weights, x)


def _backward(function: Tokenwise, count: int, saved: Tree, cotangent: Array) -> tuple[Tree, Array]:
    weights, x = saved
    read, read_cotangent = _stretch_reader(x, count), _stretch_reader(cotangent, count)

    def add(total: Tree, index: Array) -> tuple[Tree, Array]:
        weight_grads, x_grad = jax.vjp(function, weights, read(index))[1](read_cotangent(index))
        return jax.tree.map(jnp.add, total, weight_grads), x_grad

    weight_grads, x_grads = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, weights), jnp.arange(count))
    return weight_grads, join(x_grads, x.shape[1])


_by_stretches.defvjp(_forward, _backward)
