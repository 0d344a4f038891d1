"""What a kernel needs to know of the platform that it is traced for: its kind, its barriers and its precision."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

Result = TypeVar("Result")


def traced_for(mesh: Mesh | AbstractMesh, function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, for `jax.jit`. Inside it `jax.sharding.get_abstract_mesh()` and `platform()` describe `mesh`."""

    def on_mesh(*arguments: Any) -> Result:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*arguments)

    return on_mesh


def platform(mesh: Mesh | AbstractMesh | None = None) -> str:
    """'cpu', 'gpu' or 'tpu': that of `mesh`, else of the mesh being traced for, else of this machine."""
    device = (mesh or jax.sharding.get_abstract_mesh()).abstract_mesh.abstract_device
    return device.platform if device else jax.default_backend()


def barrier_on_cpu(x: Array) -> Array:
    """For a choice that XLA's CPU compiler makes badly. The others are left to make their own."""
    return jax.lax.optimization_barrier(x) if platform() == "cpu" else x


def unfused(x: Array) -> Array:
    """`x`, which a CPU computes once and writes to memory. Its compiler fuses across a barrier, but not across a call.

    It would otherwise repeat the cheap work that leads to `x` in each operation that reads it.
    """
    if platform() != "cpu":
        return x
    with set_xla_metadata(inlineable="false"):
        return jax.jit(jax.lax.optimization_barrier)(x)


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


@contextlib.contextmanager
def unrounded_matmuls(dtype: DTypeLike = jnp.float32) -> Iterator[None]:
    """Around the tracing of a program that computes in `dtype`. A precision that the user has given JAX stands."""
    would_round = jnp.dtype(dtype) == jnp.float32 and jax.default_backend() != "cpu"
    chosen = jax.config.values["jax_default_matmul_precision"]
    with jax.default_matmul_precision(chosen or ("highest" if would_round else None)):
        yield
