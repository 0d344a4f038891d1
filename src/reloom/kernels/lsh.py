"""Strictly causal LSH attention (Kitaev, Kaiser and Levskaya, 2020).

In each round a query sees the latest `window` earlier keys of its own bucket and example. Later tokens
shift where chunks fall after sorting, but never which keys those are.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.dropout import mix
from reloom.kernels.portable_attention import MASKED, banded_attention


class Route(NamedTuple):
    """How each round sorts a sequence, all [batch, heads, rounds, time]."""

    order: Array  # The position at each sorted place.
    places: Array  # The sorted place of each position.
    first: Array  # The earliest sorted place that each sorted place may see.


def unit_keys(qk: Array) -> Array:
    wide = qk.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.sum(wide * wide, -1, keepdims=True) + 1e-12)).astype(qk.dtype)


def hash_buckets(qk: Array, rotations: Sequence[Array]) -> Array:
    """qk [batch, heads, time, d] -> [batch, heads, rounds, time].

    Each rotation [d, rounds, n / 2] picks one of n buckets, the argmax of [xR, -xR]. Several multiply.
    """
    buckets = jnp.int32(0)
    for rotation in rotations:
        half = rotation.shape[-1]
        turned = jnp.tensordot(jax.lax.stop_gradient(qk).astype(jnp.float32), rotation, 1)
        # Two plain reductions are several times faster than argmax on a CPU.
        largest = jnp.abs(turned) == jnp.abs(turned).max(-1, keepdims=True)
        labels = jnp.arange(half, dtype=jnp.float32) + jnp.where(turned < 0, half, 0)
        chosen = jnp.where(largest, labels, 2 * half - 1).min(-1)
        buckets = buckets * 2 * half + chosen.astype(jnp.int32)
    return buckets.swapaxes(-1, -2)


def exact_buckets(qk: Array, planes: Array, n_buckets: int) -> Array:
    """qk [batch, heads, time, d]; planes [d, 32] -> [batch, heads, 1, time].

    Keys on the same side of every plane share a bucket, and any others only by chance. So a key that is merely
    similar, of which a long text has thousands, cannot crowd out an equal one.
    """
    sides = jnp.tensordot(jax.lax.stop_gradient(qk).astype(jnp.float32), planes, 1) > 0
    code = jnp.sum(sides.astype(jnp.uint32) << jnp.arange(planes.shape[1], dtype=jnp.uint32), -1, dtype=jnp.uint32)
    return (mix(jnp.uint32(0), code) % n_buckets).astype(jnp.int32)[:, :, None]


def sort_by_bucket(buckets: Array, n_buckets: int) -> tuple[Array, Array]:
    """Sorts by (bucket, position): as one key where both fit in 32 bits, which is several times faster."""
    length = buckets.shape[-1]
    index = jax.lax.broadcasted_iota(jnp.int32, buckets.shape, buckets.ndim - 1)
    if n_buckets * length < 2**31:
        return jnp.divmod(jnp.sort(buckets * length + index, stable=False), length)
    in_order, order = jax.lax.sort((buckets, index), num_keys=2, is_stable=False)
    return in_order, order


@functools.partial(jax.jit, static_argnames=("n_buckets", "window"))
def plan_route(buckets: Array, positions: Array, *, n_buckets: int, window: int) -> Route:
    """Examples are contiguous, so within a bucket they stay contiguous and need no key of their own."""
    index = jnp.arange(buckets.shape[-1])
    in_order, order = sort_by_bucket(buckets, n_buckets)
    example = jnp.take_along_axis((index - positions)[:, None, None], order, -1, mode="promise_in_bounds")
    opens = (in_order != jnp.roll(in_order, 1, -1)) | (example != jnp.roll(example, 1, -1))
    first = jnp.maximum(jax.lax.cummax(jnp.where(opens, index, 0), axis=3), index - window)
    places = jnp.put_along_axis(order, order, index, -1, inplace=False, mode="promise_in_bounds")
    return Route(order, places, first)


@jax.custom_vjp
def _permute(x: Array, order: Array, inverse: Array) -> Array:
    """Reorders [..., time, d]. Its gradient is another gather, where autodiff would scatter."""
    return jnp.take_along_axis(x, order[..., None], -2, mode="promise_in_bounds")


_permute.defvjp(
    lambda x, order, inverse: (_permute(x, order, inverse), (order, inverse)),
    lambda saved, grad: (_permute(grad, saved[1], saved[0]), None, None),
)


def merged_shares(logits: Array, axis: int, sink: Array | None) -> Array:
    """A softmax along `axis` that gives masked entries nothing, and loses to the logit `sink` what that wins."""
    shares = jnp.where(logits > MASKED / 2, jax.nn.softmax(logits, axis=axis), 0)
    if sink is None:
        return shares
    return shares * jax.nn.sigmoid(jax.nn.logsumexp(logits, axis, keepdims=True) - jnp.expand_dims(sink, axis))


@functools.partial(jax.jit, static_argnames=("window", "rate", "scale", "next_values"))
def lsh_attention(
    qk: Array,
    v: Array,
    route: Route,
    seed: Array | None = None,
    sink: Array | None = None,
    *,
    window: int,
    rate: float = 0.0,
    scale: float | None = None,
    next_values: bool = False,
) -> Array:
    """qk, v [batch, heads, time, d]; sink [batch, heads, time] -> float32 outputs, shaped like v.

    With `next_values` a key carries the value of the token after it, which is never later than the query.
    """

    def in_order(x: Array) -> Array:
        return _permute(jnp.broadcast_to(x[:, :, None], (*route.order.shape, x.shape[-1])), route.order, route.places)

    q, values = in_order(qk), in_order(jnp.roll(v, -1, 2) if next_values else v)
    results = attend_sorted(q, values, route.first, seed, window=window, rate=rate, scale=scale)
    out, totals = (_permute(x, route.places, route.order) for x in results)
    return merge_rounds(out, totals, v, sink, next_values)


def attend_sorted(
    q: Array,
    v: Array,
    first: Array,
    seed: Array | None = None,
    *,
    window: int,
    rate: float = 0.0,
    scale: float | None = None,
) -> tuple[Array, Array]:
    """q, v [batch, heads, rounds, time, d], by bucket -> each round's outputs, and log-sum-exps with a d of 1."""
    earlier = jnp.arange(q.shape[3]) - 1
    scaled = q * (scale or 1 / math.sqrt(q.shape[-1]))
    out, totals = banded_attention(scaled, unit_keys(q), v, first, earlier, seed, window=window, rate=rate)
    return out, totals[..., None]


def merge_rounds(out: Array, totals: Array, v: Array, sink: Array | None, next_values: bool) -> Array:
    """The results of `attend_sorted`, back in the tokens' order -> [batch, heads, time, d]."""
    shares = merged_shares(totals, 2, None if sink is None else sink[..., None])
    merged = sum(out[:, :, index] * shares[:, :, index] for index in range(out.shape[2]))
    return jnp.where((totals > MASKED / 2).any(2), merged, 0 if next_values else v)
