"""Causal attention in which several answers follow one prompt, and none sees another."""

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.portable_attention import full_attention

_APART = -(2.0**14)  # Times its own size, which float16 could not hold in one number.


def branching_attention(q: Array, k: Array, v: Array, positions: Array, branches: Array) -> Array:
    """`branches` [batch, time, answers] is one-hot in an answer, and zero in a prompt, whose `positions` start at 0.

    A range of keys cannot leave out the answers between, so further channels of q and k take those logits far down.
    """
    places = jnp.broadcast_to(jnp.arange(positions.shape[1]), positions.shape)
    first = jax.lax.cummax(jnp.where(positions == 0, places, 0), axis=1)

    def with_channels(heads: Array, channels: Array) -> Array:
        channels = jnp.broadcast_to(channels[:, None], (*heads.shape[:3], channels.shape[-1]))
        return jnp.concatenate([heads, channels.astype(heads.dtype)], -1)

    q, k = with_channels(q, (1 - branches) * _APART), with_channels(k, branches * -_APART)
    return full_attention(q, k, v, first, places, causal=True)
