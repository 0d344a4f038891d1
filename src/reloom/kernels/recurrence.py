"""The linear recurrence under LoU, parallel over time."""

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.chunks import pad_axis

_CHUNK = 32


def _solve(decay: Array, drive: Array) -> Array:
    """Within a chunk the recurrence is one small matmul; across chunks it is itself again, shorter."""
    sequences, length, width = drive.shape
    size = min(_CHUNK, length)
    padded = -(-length // size) * size
    decay = pad_axis(decay, 1, padded).reshape(sequences, -1, size)
    drive = pad_axis(drive, 1, padded).reshape(sequences, -1, size, width)
    # kept[t, j] is the product of decays after j - 1 up to t. Products, not logs: a raw gate can be negative.
    t, j = jnp.arange(size)[:, None], jnp.arange(size + 1)
    kept = jax.lax.associative_scan(jnp.multiply, jnp.where(t >= j, decay[..., None], 1), axis=2)
    state = jnp.matmul(jnp.where(t >= j[:-1], kept[..., 1:], 0), drive, precision="highest")
    if padded > size:
        ends = _solve(kept[:, :, -1, 0], state[:, :, -1])
        state += kept[..., :1] * _delayed(ends)[:, :, None]
    return state.reshape(sequences, padded, width)[:, :length]


def _delayed(x: Array) -> Array:
    return jnp.concatenate([jnp.zeros_like(x[:, :1]), x[:, :-1]], axis=1)


@jax.custom_vjp
def _recurrence(decay: Array, drive: Array) -> Array:
    return _solve(decay, drive)


def _forward(decay: Array, drive: Array) -> tuple[Array, tuple[Array, Array]]:
    state = _solve(decay, drive)
    return state, (decay, state)


def _backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    decay, state = saved
    drive_grad = _solve(_delayed(decay[:, ::-1]), grad[:, ::-1])[:, ::-1]
    return jnp.sum(drive_grad * _delayed(state), -1), drive_grad


_recurrence.defvjp(_forward, _backward)


@jax.jit
def gated_average(gate: Array, signal: Array, positions: Array) -> Array:
    """h[t] = gate[t] * signal[t] + (1 - gate[t]) * h[t - 1], and h = signal where an example starts.

    gate, positions [batch, time]; signal [batch, time, width]; all in float32.
    """
    gate = jnp.where(positions == 0, 1, gate)
    return _recurrence(1 - gate, gate[..., None] * signal)
