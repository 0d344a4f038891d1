"""Attention of one block of queries to one block of keys. The other attention kernels are built on it.

Every mask in Reloom is a range: a query sees the keys from `first` to `last`, both included.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.dropout import dropout
from reloom.kernels.ordering import barrier_on_cpu

MASKED = -1e30


def _einsum(pattern: str, left: Array, right: Array) -> Array:
    return jnp.einsum(pattern, left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _summed_over_queries(wide: Array, narrow: Array) -> Array:
    """[..., Q, K] and [..., Q, d] -> [..., K, d]. A CPU's fast matmul needs one transposed, so let it be the narrow."""
    turned = barrier_on_cpu(narrow.swapaxes(-1, -2))
    return barrier_on_cpu(_einsum("...dq,...qk->...dk", turned, wide.astype(narrow.dtype))).swapaxes(-1, -2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(6,))
def attend(
    q: Array, k: Array, v: Array, first: Array, last: Array, seed: Array | None, rate: float
) -> tuple[Array, Array]:
    """q [..., Q, d], already scaled; k, v [..., K, d]; first, last [..., Q] -> float32 outputs and log-sum-exps.

    A query with no key gets a meaningless output and a log-sum-exp near `MASKED`.
    """
    return _forward(q, k, v, first, last, seed, rate)[0]


def _forward(q: Array, k: Array, v: Array, first: Array, last: Array, seed: Array | None, rate: float) -> tuple:
    keys = jnp.arange(k.shape[-2])
    visible = (keys >= first[..., None]) & (keys <= last[..., None])
    logits = jnp.where(visible, _einsum("...qd,...kd->...qk", q, k), MASKED)
    highest = logits.max(-1, keepdims=True)
    weights = jnp.exp(logits - highest)
    total = weights.sum(-1, keepdims=True)
    weights = weights.astype(v.dtype)
    out = _einsum("...qk,...kd->...qd", dropout(weights, rate, seed), v) / total
    return (out, (highest + jnp.log(total))[..., 0]), (q, k, v, weights, total, out, seed)


def _backward(rate: float, saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    q, k, v, weights, total, out, seed = saved
    # Dividing the narrow arrays by the total spares a pass over the wide ones.
    out_grad = cotangents[0] / total
    shift = cotangents[1][..., None] / total - jnp.sum(out_grad * out, -1, keepdims=True)
    logit_grad = weights * (dropout(_einsum("...qd,...kd->...qk", out_grad, v), rate, seed) + shift)
    q_grad = _einsum("...qk,...kd->...qd", logit_grad, k)
    k_grad = _summed_over_queries(logit_grad, q)
    v_grad = _summed_over_queries(dropout(weights, rate, seed), out_grad.astype(v.dtype))
    return q_grad.astype(q.dtype), k_grad.astype(k.dtype), v_grad.astype(v.dtype), None, None, None


attend.defvjp(_forward, _backward)
