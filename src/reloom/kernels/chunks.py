"""Runs position-wise functions a stretch of time at once, so that their wide activations stay small.

Arrays are [batch, time, ...]. Cutting along time leaves the batch axis, which is sharded, whole.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.target import platform

Tree = Any
Wanted = Callable[[Tree], Array] | None
# Each chunk reads the weights and adds to their gradient. Beside fast matmuls, only a large chunk hides that cost.
_ACCELERATOR_SCALE = 4


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_axis(x: Array, axis: int, length: int, value: int = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, length - x.shape[axis])
    return x if length == x.shape[axis] else jnp.pad(x, widths, constant_values=value)


def split(x: Array, count: int, axis: int = 1) -> Array:
    """Cuts `axis` into `count` equal pieces, padded with zeros, and stacks them in front."""
    axis %= x.ndim
    size = -(-x.shape[axis] // count)
    pieces = pad_axis(x, axis, size * count).reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    return jnp.moveaxis(pieces, axis, 0)


def join(pieces: Array, length: int, axis: int = 1) -> Array:
    """Undoes `split`."""
    axis %= pieces.ndim - 1
    x = jnp.moveaxis(pieces, 0, axis)
    return jax.lax.slice_in_dim(x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :]), 0, length, axis=axis)


def chunk_count(sequences: int, length: int, chunk_tokens: int) -> int:
    """`chunk_tokens` is the size for a CPU."""
    size = chunk_tokens if platform() == "cpu" else _ACCELERATOR_SCALE * chunk_tokens
    return min(length, -(-sequences * length // size))


def _split_all(tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda x: split(x, count), tree)


def map_chunks(function: Callable[[Array], Array], x: Array, count: int) -> Array:
    """`function(x)`. Differentiating it recomputes each chunk."""
    if count == 1:
        return function(x)
    return join(jax.lax.map(jax.checkpoint(function), split(x, count)), x.shape[1])


def map_wanted(function: Callable[[Tree], Array], count: int, wanted: Wanted, inputs: Tree) -> Array:
    """`function(inputs)`, with zeros for each chunk that is not `wanted`."""
    _, pieces = _scan(lambda _, chunk: ((), function(chunk)), (), _split_all(inputs, count), wanted)
    return join(pieces, jax.tree.leaves(inputs)[0].shape[1])


def add_gradients(total: Tree, grads: Tree) -> Tree:
    """The integers of a quantised weight have none, so their total stays as it is."""
    return jax.tree.map(lambda x, grad: x if grad.dtype == jax.dtypes.float0 else x + grad, total, grads)


def _accumulate(
    step: Callable[[Tree], tuple[Tree, Tree]], weights: Tree, inputs: Tree, count: int, wanted: Wanted = None
) -> Tree:
    """Sums the weight gradients that `step` returns first, and stacks what it returns second."""

    def add(total: Tree, chunk: Tree) -> tuple[Tree, Tree]:
        weight_grads, outputs = step(chunk)
        return add_gradients(total, weight_grads), outputs

    chunks = _split_all(inputs, count)
    if count == 1:
        weight_grads, outputs = step(inputs)
        return weight_grads, jax.tree.map(lambda output: output[None], outputs)
    return _scan(add, jax.tree.map(jnp.zeros_like, weights), chunks, wanted)


def _scan(body: Callable[[Tree, Tree], tuple[Tree, Tree]], carry: Tree, chunks: Tree, wanted: Wanted) -> Tree:
    """`jax.lax.scan`, in which a chunk that is not `wanted` costs nothing and gives zeros."""
    if wanted is None:
        return jax.lax.scan(body, carry, chunks)
    traced_once = jax.jit(body)

    def skip(carry: Tree, chunk: Tree) -> tuple[Tree, Tree]:
        return carry, jax.tree.map(jnp.zeros_like, traced_once.eval_shape(carry, chunk)[1])

    return jax.lax.scan(
        lambda carry, chunk: jax.lax.cond(wanted(chunk), traced_once, skip, carry, chunk), carry, chunks
    )


def value_and_vjp(
    function: Callable[[Tree, Array], Array], weights: Tree, x: Array, cotangent: Array, count: int
) -> tuple[Array, Tree, Array]:
    """`function(weights, x)` and its gradients for `weights` and `x`, running each chunk forward once."""

    def step(chunk: tuple[Array, Array]) -> tuple[Tree, tuple[Array, Array]]:
        value, pull_back = jax.vjp(function, weights, chunk[0])
        weight_grads, x_grad = pull_back(chunk[1])
        return weight_grads, (value, x_grad)

    weight_grads, (values, x_grads) = _accumulate(step, weights, (x, cotangent), count)
    return join(values, x.shape[1]), weight_grads, join(x_grads, x.shape[1])


Summand = Callable[[Tree, Tree, Tree], tuple[Array, Tree]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def sum_chunks(
    function: Summand, count: int, wanted: Wanted, weights: Tree, x: Tree, labels: Tree
) -> tuple[Array, Tree]:
    """Sums `function(weights, x, labels) -> (loss, statistics)` over chunks. Zero labels must add nothing.

    The loss is a scalar, so its gradient is taken in the same pass, and nothing of a chunk outlives it.
    `wanted((x, labels))` may say that a chunk would add nothing.
    """
    _, parts = _scan(lambda _, chunk: ((), function(weights, *chunk)), (), _split_all((x, labels), count), wanted)
    return jax.tree.map(lambda part: part.sum(0), parts)


def _sum_forward(
    function: Summand, count: int, wanted: Wanted, weights: Tree, x: Tree, labels: Tree
) -> tuple[Tree, Tree]:
    def step(chunk: Tree) -> tuple[Tree, Tree]:
        sums, (weight_grads, x_grad) = jax.value_and_grad(function, (0, 1), has_aux=True, allow_int=True)(
            weights, *chunk
        )
        return weight_grads, (sums, x_grad)

    weight_grads, (parts, x_grads) = _accumulate(step, weights, (x, labels), count, wanted)
    x_grads = jax.tree.map(lambda pieces, whole: join(pieces, whole.shape[1]), x_grads, x)
    return jax.tree.map(lambda part: part.sum(0), parts), (weight_grads, x_grads)


def _sum_backward(function: Summand, count: int, wanted: Wanted, grads: Tree, cotangent: Tree) -> Tree:
    return *jax.tree.map(lambda x: x * cotangent[0] if jnp.issubdtype(x.dtype, jnp.floating) else None, grads), None


sum_chunks.defvjp(_sum_forward, _sum_backward)
