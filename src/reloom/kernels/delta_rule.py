"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), and the short causal convolution that feeds it.

The rule runs as matmuls within a chunk, and a scan between chunks.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from reloom.kernels.chunks import join, split
from reloom.kernels.dense import operand

_CHUNK = 32
# A log-decay whose exp is exactly 0. It is finite so that a mask can multiply it by 0.
_FORGET = -1e4
_exact = functools.partial(jnp.matmul, precision="highest")


@functools.partial(jax.jit, static_argnames="dtype")
def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    strength: Array,
    state: Array,
    positions: Array,
    lengths: Array,
    dtype: DTypeLike = jnp.float32,
) -> tuple[Array, Array]:
    """S = exp(log_decay[t]) S; S += strength[t] k[t] (v[t] - S^T k[t])^T; out[t] = S^T q[t]. S is 0 before position 0.

    q, k, v [batch, heads, time, d], with keys no longer than 1; log_decay, strength [batch, heads, time]; `state`
    [batch, heads, d, d] is the first S. Returns out, and S after `lengths` tokens. Only reading S uses `dtype`.
    """
    length = q.shape[2]
    counts = jnp.arange(length) < lengths[:, None, None]
    log_decay = jnp.where(positions[:, None] == 0, _FORGET, jnp.maximum(log_decay, _FORGET))
    # A token with no decay and no strength leaves the state as it is, and so does the padding of the last chunk.
    inputs = q, k, v, jnp.where(counts, log_decay, 0), jnp.where(counts, strength, 0)
    if length == 1:
        state, out = _one_token(state, inputs)
        return out, state
    # The backward pass keeps one state for each chunk. Recomputing the rest in the CPU's cache costs no time.
    step = jax.checkpoint(functools.partial(_chunk, dtype), prevent_cse=False)
    state, out = jax.lax.scan(step, state, tuple(split(x, -(-length // _CHUNK), axis=2) for x in inputs))
    return join(out, length, axis=2), state


def _one_token(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
    q, k, v, log_decay, strength = inputs
    state *= jnp.exp(log_decay)[..., None]
    state += k.mT * strength[..., None] * (v - jnp.sum(k.mT * state, -2, keepdims=True))
    return state, jnp.sum(q.mT * state, -2, keepdims=True)


def _chunk(dtype: DTypeLike, state: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
    def dot(left: Array, right: Array) -> Array:
        return jnp.matmul(operand(left, dtype), operand(right, dtype), preferred_element_type=jnp.float32)

    q, k, v, log_decay, strength = inputs
    of_state, of_writes = _decays(log_decay)
    # A token writes what the state lacks for its key, which depends on the earlier writes: a triangular system.
    # Writes to one key cancel each other, so all that feeds the state is exact.
    overlaps = jnp.tril(_exact(k, k.mT) * of_writes * strength[..., None], -1)
    writes = _exact(_inverse(overlaps) * strength[..., None, :], v - of_state * _exact(k, state))
    out = of_state * dot(q, state) + dot(dot(q, k.mT) * of_writes, writes)
    return of_state[..., -1:, :] * state + _exact(k.mT, of_writes[..., -1, :, None] * writes), out


def _decays(log_decay: Array) -> tuple[Array, Array]:
    """What is left at token i of the chunk's first state, [..., i, 1], and of what token j wrote, [..., i, j].

    Each span is summed by itself: a difference of running sums would lose small decays that follow a large one.
    """
    size = log_decay.shape[-1]
    m, i, j = jnp.ogrid[:size, :size, :size]
    spans = ((j < m) & (m <= i)).astype(jnp.float32).reshape(size, -1)
    of_writes = jnp.exp(_exact(log_decay, spans)).reshape(*log_decay.shape, size)
    return jnp.exp(log_decay[..., :1, None]) * of_writes[..., :1], jnp.tril(of_writes)


@jax.custom_vjp
def _inverse(lower: Array) -> Array:
    """(I + lower)^-1 of a strictly lower triangular matrix, by merging the inverses of ever larger diagonal blocks.

    `solve_triangular` is a LAPACK call on a CPU, which an export cannot carry. A power series needs as many matmuls
    as this, and its terms grow until they cancel badly when keys repeat.
    """
    size = lower.shape[-1]
    i, j = jnp.arange(size)[:, None], jnp.arange(size)
    inverse = jnp.eye(size) - jnp.where(i >> 1 == j >> 1, lower, 0)
    for level in range(1, (size - 1).bit_length()):
        between_blocks = jnp.where((i ^ j) >> level == 1, lower, 0)
        inverse -= _exact(_exact(inverse, between_blocks), inverse)
    return inverse


def _inverse_forward(lower: Array) -> tuple[Array, Array]:
    inverse = _inverse(lower)
    return inverse, inverse


def _inverse_backward(inverse: Array, grad: Array) -> tuple[Array]:
    return (-_exact(_exact(inverse.mT, grad), inverse.mT),)


_inverse.defvjp(_inverse_forward, _inverse_backward)


def short_convolution(x: Array, filters: Array, positions: Array, history: Array | None = None) -> Array:
    """x [batch, time, channels]. `filters` [size, channels] ends with the weight of the token itself.

    `history` [batch, size - 1, channels] holds the inputs that came before `x`.
    """
    size, length = filters.shape[0], x.shape[1]
    inputs = _after(history, x, size)
    y = x * filters[-1]
    for tap in range(size - 1):
        y += jnp.where(positions[..., None] >= size - 1 - tap, inputs[:, tap : tap + length], 0) * filters[tap]
    return y


def next_history(x: Array, lengths: Array, size: int, history: Array | None = None) -> Array:
    """The history that follows the first `lengths` tokens of `x`."""
    places = lengths[:, None] + jnp.arange(size - 1)
    return jnp.take_along_axis(_after(history, x, size), places[..., None], axis=1)


def _after(history: Array | None, x: Array, size: int) -> Array:
    return jnp.pad(x, ((0, 0), (size - 1, 0), (0, 0))) if history is None else jnp.concatenate([history, x], axis=1)
