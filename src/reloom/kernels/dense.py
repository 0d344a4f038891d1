"""The matmul under every dense layer."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from reloom.kernels.target import barrier_on_cpu, platform

_PARTS = 4


def operand(x: Array, dtype: DTypeLike) -> Array:
    """`x` in `dtype`, for a matmul with a 32-bit result.

    On a CPU, XLA widens a narrow operand that any transpose has led to, and so misses the fast instructions. It
    forgets the transpose in a flat array.
    """
    x = x.astype(dtype)
    return x if x.dtype == jnp.float32 or platform() != "cpu" else barrier_on_cpu(x.reshape(-1)).reshape(x.shape)


def dot(rows: Array, matrix: Array, axis: int, dtype: DTypeLike) -> Array:
    """Contracts [count, width] with one axis of `matrix`, as `dtype`, summing in 32 bits."""
    if len(rows) == 1 and dtype != jnp.float32 and platform() == "cpu":  # The fast kernels take no single vector.
        return barrier_on_cpu(dot(jnp.tile(rows, (2, 1)), matrix, axis, dtype))[:1]
    total = jnp.int32 if dtype == jnp.int8 else jnp.float32
    axes = ((1,), (axis,)), ((), ())
    return jax.lax.dot_general(operand(rows, dtype), operand(matrix, dtype), axes, preferred_element_type=total)


def _goes_in_parts(rows: Array, matrix: Array, dtype: DTypeLike) -> bool:
    """XLA gives a small matmul with one vector to one CPU core, but spreads a batch of them over several."""
    return len(rows) == 1 and len(matrix) % _PARTS == 0 and dtype == jnp.float32 and platform() == "cpu"


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: Array, kernel: Array, dtype: DTypeLike) -> Array:
    return dot(x, kernel, 0, dtype)


def _forward(x: Array, kernel: Array, dtype: DTypeLike) -> tuple[Array, tuple[Array, Array]]:
    x = x.astype(dtype)
    return dot(x, kernel, 0, dtype), (x, kernel)


def _backward(dtype: DTypeLike, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    grad = grad.astype(dtype)
    # A CPU must transpose one operand in memory first. The barriers stop XLA from choosing the wider one.
    fixed = barrier_on_cpu
    widens = x.shape[1] <= grad.shape[1]
    kernel_grad = fixed(dot(fixed(x.T), grad, 0, dtype)) if widens else fixed(dot(fixed(grad.T), x, 0, dtype)).T
    return dot(grad, fixed(kernel), 1, dtype), kernel_grad.astype(kernel.dtype)


_matmul.defvjp(_forward, _backward)


def matmul(x: Array, kernel: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """[..., in] x [in, out] with the leading axes flattened, of `dtype` operands, summed in float32."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    if _goes_in_parts(rows, kernel, dtype):
        y = (rows.reshape(_PARTS, 1, -1) @ kernel.astype(dtype).reshape(_PARTS, -1, kernel.shape[1])).sum(0)
    else:
        y = _matmul(rows, kernel, dtype)
    return y.reshape(*x.shape[:-1], kernel.shape[1])


def matmul_with_table(x: Array, table: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """`matmul(x, table.T)` for the few rows of decoding. The barriers stop XLA from transposing the table instead."""
    fixed = barrier_on_cpu
    rows, table = x.reshape(-1, x.shape[-1]).astype(dtype), table.astype(dtype)
    if _goes_in_parts(rows, table, dtype):
        y = table.reshape(_PARTS, -1, table.shape[1]) @ fixed(jnp.tile(rows.T, (_PARTS, 1, 1)))
    else:
        y = fixed(dot(table, fixed(rows.T), 0, dtype)).T
    return y.reshape(*x.shape[:-1], table.shape[0])
