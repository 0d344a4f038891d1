"""Keeps XLA from spreading a piece of work over the whole step, which would keep its temporaries alive."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from reloom.kernels.target import platform

Result = TypeVar("Result")


def barrier_on_cpu(x: Array) -> Array:
    """For a choice that XLA's CPU compiler makes badly. The others are left to make their own."""
    return jax.lax.optimization_barrier(x) if platform() == "cpu" else x


def as_one_unit(work: Callable[[], Result], on_accelerators: bool = False) -> Result:
    """`work()`, all of whose results a CPU computes before any is used. Its gradient is a unit too.

    XLA's CPU compiler drops optimization barriers before it fuses and schedules, and then holds every layer's
    activations at once. It cannot move work out of a conditional, or see through the barrier that this one is true.
    """
    if platform() != "cpu":
        return jax.lax.optimization_barrier(work()) if on_accelerators else work()
    traced_once = jax.jit(work)
    shapes = traced_once.eval_shape()
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, traced_once, lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))


def zeros_after(earlier: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
    """Zeros that cannot exist before `earlier`, if that is finite. XLA makes plain ones once, and keeps them."""
    first_of_each = jax.lax.stop_gradient(earlier[(slice(None), *[slice(1)] * (earlier.ndim - 1))])
    return jnp.broadcast_to(0 * first_of_each.reshape(-1, *[1] * (len(shape) - 1)), shape).astype(dtype)
