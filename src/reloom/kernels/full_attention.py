"""Attention over whole sequences, without a length-by-length matrix."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels import chunks
from reloom.kernels.dropout import mix
from reloom.kernels.softmax_attention import attend

_STAGES = 4  # Each stage of queries reads only the keys up to its end, which skips most of the masked half.
_SHORTEST_STAGE = 128


@functools.partial(jax.jit, static_argnames=("causal", "rate", "block"))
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
    block: int = 256,
) -> Array:
    """q, k, v [batch, heads, time, d]; first, last [batch, time]. `causal` promises that `last` never looks ahead."""
    length = q.shape[2]
    stage = max(-(-length // _STAGES), min(_SHORTEST_STAGE, block)) if causal else length
    outputs = []
    for start in range(0, length, stage):
        span = slice(start, start + stage)
        seen = slice(start + stage if causal else None)
        stage_seed = None if seed is None else mix(seed, start)
        ranges = first[:, None, span], last[:, None, span]
        outputs.append(_in_blocks(q[:, :, span], k[:, :, seen], v[:, :, seen], *ranges, stage_seed, rate, block))
    return jnp.concatenate(outputs, axis=2)


def _in_blocks(
    q: Array, k: Array, v: Array, first: Array, last: Array, seed: Array | None, rate: float, block: int
) -> Array:
    count = -(-q.shape[2] // block)
    if count == 1:
        return attend(q, k, v, first, last, seed, rate)[0]

    @jax.checkpoint
    def one_block(piece: tuple[Array, ...]) -> Array:
        index, queries, firsts, lasts = piece
        return attend(queries, k, v, firsts, lasts, None if seed is None else mix(seed, index), rate)[0]

    pieces = jnp.arange(count), *(chunks.split(x, count, axis=2) for x in (q, first, last))
    return chunks.join(jax.lax.map(one_block, pieces), q.shape[2], axis=2)
