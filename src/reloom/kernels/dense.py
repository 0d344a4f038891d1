"""The matrix product under every dense layer."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def _product(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: Array, kernel: Array, dtype: DTypeLike) -> Array:
    return _product(x.astype(dtype), kernel.astype(dtype))


def _forward(x: Array, kernel: Array, dtype: DTypeLike) -> tuple[Array, tuple[Array, Array]]:
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    return _product(x, kernel), (x, kernel)


def _backward(dtype: DTypeLike, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    grad = grad.astype(dtype)
    # A CPU must transpose one operand in memory first. The barriers stop XLA from choosing the wider one.
    fixed = jax.lax.optimization_barrier
    widens = x.shape[1] <= grad.shape[1]
    kernel_grad = _product(fixed(x.T), grad) if widens else fixed(_product(fixed(grad.T), x)).T
    return _product(grad, kernel.T), kernel_grad


_matmul.defvjp(_forward, _backward)


def matmul(x: Array, kernel: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """[..., in] x [in, out] as one two-dimensional product of `dtype` operands, summed in float32."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return _matmul(rows, kernel, dtype).reshape(*x.shape[:-1], kernel.shape[1])


def few_rows_by_table(x: Array, table: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """`matmul(x, table.T)` for the few rows of decoding. The barriers stop XLA from transposing the table instead."""
    fixed = jax.lax.optimization_barrier
    columns = fixed(x.reshape(-1, x.shape[-1]).T.astype(dtype))
    return fixed(_product(table.astype(dtype), columns)).T.reshape(*x.shape[:-1], table.shape[0])
