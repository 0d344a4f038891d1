"""Banded and full attention in plain JAX, a chunk at a time, for any platform.

Both are built on `attend`, from one block of queries to one block of keys. Every mask in Reloom is a range: a query
sees the keys from `first` to `last`, both included.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels import chunks
from reloom.kernels.dense import operand
from reloom.kernels.dropout import dropout, mix
from reloom.kernels.target import barrier_on_cpu

MASKED = -1e30
_STAGES = 4  # Each stage of queries reads only the keys up to its end, which skips most of the masked half.
_SHORTEST_STAGE = 128


@functools.partial(jax.jit, static_argnames=("window", "rate", "cap", "tile"))
def banded_attention(
    q: Array,
    k: Array,
    v: Array,
    first: Array,
    last: Array,
    seed: Array | None = None,
    *,
    window: int,
    rate: float = 0.0,
    cap: float | None = None,
    tile: int = 4096,
) -> tuple[Array, Array]:
    """q, k, v [..., time, d]; first, last [..., time], with t - window <= first and last <= t.

    Returns outputs and log-sum-exps. Rows longer than `tile` go a tile at a time, recomputed for the gradient.
    """
    length = q.shape[-2]
    if length <= window:
        return attend(q, k, v, first, last, seed, rate, cap)
    n_chunks = -(-length // window)
    n_tiles = -(-n_chunks // max(1, tile // window))
    padded = -(-n_chunks // n_tiles) * n_tiles * window

    def chunked(x: Array) -> Array:
        return chunks.pad_axis(x, -2, padded).reshape(*x.shape[:-2], -1, window, x.shape[-1])

    # Each chunk reads the chunk before it and itself, so ranges count from the start of that pair.
    origin = (jnp.arange(length) // window - 1) * window
    first, last = (chunked((bound - origin)[..., None]) for bound in (first, last))
    q, k, v = map(chunked, (q, k, v))
    tiles = [chunks.split(x, n_tiles, axis=-3) for x in (q, k, v, first, last)]
    before = [jnp.roll(x[..., -1:, :, :], 1, axis=0) for x in tiles[1:3]]  # The first is never in range.

    def one_tile(piece: tuple[Array, ...]) -> tuple[Array, Array]:
        index, q, k, v, first, last, k_before, v_before = piece
        k, v = _with_previous(k, k_before), _with_previous(v, v_before)
        tile_seed = None if seed is None else mix(seed, index)
        out, total = attend(q, k, v, first[..., 0], last[..., 0], tile_seed, rate, cap)
        return out, total[..., None]

    pieces = jnp.arange(n_tiles), *tiles, *before
    if n_tiles == 1:
        results = list(one_tile(tuple(piece[0] for piece in pieces)))
    else:
        results = [chunks.join(x, padded // window, -3) for x in jax.lax.map(jax.checkpoint(one_tile), pieces)]
    out, total = (x.reshape(*x.shape[:-3], padded, -1)[..., :length, :] for x in results)
    return out, total[..., 0]


def _with_previous(x: Array, before: Array) -> Array:
    return jnp.concatenate([jnp.concatenate([before, x[..., :-1, :, :]], axis=-3), x], axis=-2)


@functools.partial(jax.jit, static_argnames=("causal", "rate", "cap", "block"))
def full_attention(
    q: Array,
    k: Array,
    v: Array,
    first: Array,
    last: Array,
    seed: Array | None = None,
    *,
    causal: bool,
    rate: float = 0.0,
    cap: float | None = None,
    block: int = 256,
) -> Array:
    """q [batch, heads, time, d]; k, v may have fewer heads; first, last [batch, time].

    `causal` promises that `last` never looks ahead.
    """
    length = q.shape[2]
    stage = max(-(-length // _STAGES), min(_SHORTEST_STAGE, block)) if causal else length
    outputs = []
    for start in range(0, length, stage):
        span = slice(start, start + stage)
        seen = slice(start + stage if causal else None)
        stage_seed = None if seed is None else mix(seed, start)
        ranges = first[:, None, span], last[:, None, span]
        outputs.append(_in_blocks(q[:, :, span], k[:, :, seen], v[:, :, seen], *ranges, stage_seed, rate, cap, block))
    return jnp.concatenate(outputs, axis=2)


def _in_blocks(
    q: Array,
    k: Array,
    v: Array,
    first: Array,
    last: Array,
    seed: Array | None,
    rate: float,
    cap: float | None,
    block: int,
) -> Array:
    count = -(-q.shape[2] // block)
    if count == 1:
        return _in_groups(q, k, v, first, last, seed, rate, cap)

    @jax.checkpoint
    def one_block(piece: tuple[Array, ...]) -> Array:
        index, queries, firsts, lasts = piece
        return _in_groups(queries, k, v, firsts, lasts, None if seed is None else mix(seed, index), rate, cap)

    pieces = jnp.arange(count), *(chunks.split(x, count, axis=2) for x in (q, first, last))
    return chunks.join(jax.lax.map(one_block, pieces), q.shape[2], axis=2)


def _in_groups(
    q: Array, k: Array, v: Array, first: Array, last: Array, seed: Array | None, rate: float, cap: float | None
) -> Array:
    """The heads that share a key head are rows of one matmul."""
    first, last = (jnp.tile(bound, q.shape[1] // k.shape[1]) for bound in (first, last))
    out, _ = attend(q.reshape(*k.shape[:2], -1, q.shape[-1]), k, v, first, last, seed, rate, cap)
    return out.reshape(*q.shape[:-1], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(6, 7))
def attend(
    q: Array, k: Array, v: Array, first: Array, last: Array, seed: Array | None, rate: float, cap: float | None = None
) -> tuple[Array, Array]:
    """q [..., Q, d], already scaled; k, v [..., K, d]; first, last [..., Q] -> float32 outputs and log-sum-exps.

    A query with no key gets a meaningless output and a log-sum-exp near `MASKED`.
    """
    return _forward(q, k, v, first, last, seed, rate, cap)[0]


def soft_capped(logits: Array, cap: float | None) -> Array:
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def _forward(
    q: Array, k: Array, v: Array, first: Array, last: Array, seed: Array | None, rate: float, cap: float | None
) -> tuple:
    keys = jnp.arange(k.shape[-2])
    visible = (keys >= first[..., None]) & (keys <= last[..., None])
    logits = jnp.where(visible, soft_capped(_einsum("...qd,...kd->...qk", q, k), cap), MASKED)
    highest = logits.max(-1, keepdims=True)
    weights = jnp.exp(logits - highest)
    total = weights.sum(-1, keepdims=True)
    weights = weights.astype(v.dtype)
    out = _einsum("...qk,...kd->...qd", dropout(weights, rate, seed), v) / total
    return (out, (highest + jnp.log(total))[..., 0]), (q, k, v, weights, total, out, seed)


def _backward(rate: float, cap: float | None, saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    q, k, v, weights, total, out, seed = saved
    # Dividing the narrow arrays by the total spares a pass over the wide ones.
    out_grad = cotangents[0] / total
    shift = cotangents[1][..., None] / total - jnp.sum(out_grad * out, -1, keepdims=True)
    logit_grad = weights * (dropout(_einsum("...qd,...kd->...qk", out_grad, v), rate, seed) + shift)
    if cap is not None:
        logit_grad *= 1 - jnp.tanh(_einsum("...qd,...kd->...qk", q, k) / cap) ** 2
    q_grad = _einsum("...qk,...kd->...qd", logit_grad, k)
    k_grad = _summed_over_queries(logit_grad, q)
    v_grad = _summed_over_queries(dropout(weights, rate, seed), out_grad.astype(v.dtype))
    return q_grad.astype(q.dtype), k_grad.astype(k.dtype), v_grad.astype(v.dtype), None, None, None


attend.defvjp(_forward, _backward)


def _einsum(pattern: str, left: Array, right: Array) -> Array:
    left, right = operand(left, right.dtype), operand(right, right.dtype)
    return jnp.einsum(pattern, left, right, preferred_element_type=jnp.float32)


def _summed_over_queries(wide: Array, narrow: Array) -> Array:
    """[..., Q, K] and [..., Q, d] -> [..., K, d]. A CPU's fast matmul needs one transposed, so let it be the narrow."""
    turned = barrier_on_cpu(narrow.swapaxes(-1, -2))
    return barrier_on_cpu(_einsum("...dq,...qk->...dk", turned, wide.astype(narrow.dtype))).swapaxes(-1, -2)
