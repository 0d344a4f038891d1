"""Attention that looks back at most `window` places: local attention, and LSH once it is sorted."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels import chunks
from reloom.kernels.dropout import mix
from reloom.kernels.softmax_attention import attend


@functools.partial(jax.jit, static_argnames=("window", "rate", "tile"))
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
    tile: int = 4096,
) -> tuple[Array, Array]:
    """q, k, v [..., time, d]; first, last [..., time], with t - window <= first and last <= t.

    Returns outputs and log-sum-exps. Rows longer than `tile` go a tile at a time, recomputed for the gradient.
    """
    length = q.shape[-2]
    if length <= window:
        return attend(q, k, v, first, last, seed, rate)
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
        out, total = attend(q, k, v, first[..., 0], last[..., 0], None if seed is None else mix(seed, index), rate)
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
