"""A causal convolution over a few tokens, one filter for each channel, that restarts with each example."""

import jax.numpy as jnp
from jax import Array


def _after(history: Array | None, x: Array, size: int) -> Array:
    return jnp.pad(x, ((0, 0), (size - 1, 0), (0, 0))) if history is None else jnp.concatenate([history, x], axis=1)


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
