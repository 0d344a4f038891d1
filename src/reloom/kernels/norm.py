"""LayerNorm and RMSNorm. Their gradient is written out, since a CPU takes twice as long over autodiff's."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.target import unfused


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def normalise(x: Array, scale: Array, bias: Array | None, eps: float) -> Array:
    """Along the last axis. With a bias it is LayerNorm, which also takes away the mean."""
    if bias is not None:
        x -= x.mean(-1, keepdims=True)
    return _affine(x * _inverse_rms(x, eps)[..., None], scale, bias)


def _inverse_rms(x: Array, eps: float) -> Array:
    return jax.lax.rsqrt(jnp.mean(x * x, -1) + eps)


def _affine(unit: Array, scale: Array, bias: Array | None) -> Array:
    return unit * scale if bias is None else unit * scale + bias


def _rows(x: Array) -> Array:
    """A CPU reduces slowly beside an axis of one. Heads stay apart from a batch, since devices may split both."""
    return x if x.ndim > 3 and len(x) > 1 else x.reshape(-1, x.shape[-1])


def _forward(x: Array, scale: Array, bias: Array | None, eps: float) -> tuple:
    rows = unfused(_rows(x))
    if bias is not None:
        rows -= unfused(rows.mean(-1))[..., None]
    inverse = unfused(_inverse_rms(rows, eps))[..., None]
    unit = unfused(rows * inverse)
    return _affine(unit, scale, bias).reshape(x.shape), (unit, inverse, scale, bias)


def _backward(eps: float, saved: tuple, cotangent: Array) -> tuple:
    unit, inverse, scale, bias = saved
    grad, lead = _rows(cotangent), tuple(range(unit.ndim - 1))
    scaled = grad * scale
    x_grad = scaled - unit * unfused(jnp.mean(scaled * unit, -1))[..., None]
    if bias is not None:
        x_grad -= unfused(scaled.mean(-1))[..., None]
    scale_grad = jnp.sum(grad * unit, lead).astype(scale.dtype)
    bias_grad = None if bias is None else grad.sum(lead).astype(bias.dtype)
    return (x_grad * inverse).reshape(cotangent.shape), scale_grad, bias_grad


normalise.defvjp(_forward, _backward)
