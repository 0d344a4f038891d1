"""The matmul under every dense layer."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from reloom.kernels.target import barrier_on_cpu, platform

_PARTS = 4


def _dot(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _goes_in_parts(rows: Array, matrix: Array) -> bool:
    """XLA gives a small matmul with one vector to one CPU core, but spreads a batch of them over several."""
    return rows.shape[0] == 1 and matrix.shape[0] % _PARTS == 0 and platform() == "cpu"


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: Array, kernel: Array, dtype: DTypeLike) -> Array:
    return _dot(x.astype(dtype), kernel.astype(dtype))


def _forward(x: Array, kernel: Array, dtype: DTypeLike) -> tuple[Array, tuple[Array, Array]]:
    x = x.astype(dtype)
    return _dot(x, kernel.astype(dtype)), (x, kernel)


def _backward(dtype: DTypeLike, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    grad = grad.astype(dtype)
    # A CPU must transpose one operand in memory first. The barriers stop XLA from choosing the wider one.
    fixed = barrier_on_cpu
    widens = x.shape[1] <= grad.shape[1]
    kernel_grad = _dot(fixed(x.T), grad) if widens else fixed(_dot(fixed(grad.T), x)).T
    return _dot(grad, fixed(kernel).astype(dtype).T), kernel_grad.astype(kernel.dtype)


_matmul.defvjp(_forward, _backward)


def matmul(x: Array, kernel: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """[..., in] x [in, out] with the leading axes flattened, of `dtype` operands, summed in float32."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    if _goes_in_parts(rows, kernel):
        parts = kernel.astype(dtype).reshape(_PARTS, -1, kernel.shape[1])
        y = _dot(rows.astype(dtype).reshape(_PARTS, 1, -1), parts).sum(0)
    else:
        y = _matmul(rows, kernel, dtype)
    return y.reshape(*x.shape[:-1], kernel.shape[1])


def matmul_with_table(x: Array, table: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """`matmul(x, table.T)` for the few rows of decoding. The barriers stop XLA from transposing the table instead."""
    fixed = barrier_on_cpu
    rows, table = x.reshape(-1, x.shape[-1]).astype(dtype), table.astype(dtype)
    if _goes_in_parts(rows, table):
        y = _dot(table.reshape(_PARTS, -1, table.shape[1]), fixed(jnp.tile(rows.T, (_PARTS, 1, 1))))
    else:
        y = fixed(_dot(table, fixed(rows.T))).T
    return y.reshape(*x.shape[:-1], table.shape[0])
