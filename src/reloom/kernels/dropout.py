"""Dropout from a hash of each element's index.

A mask costs a few integer operations that fuse into their neighbour, where `jax.random` costs more than
the layer it follows on a CPU. It is the same on any number of devices, and is made again, not stored.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from reloom.parallel.sharding import batch_shard_index


def mix(seed: Array, salt: Array | int) -> Array:
    """A well-scrambled uint32 for each (seed, salt)."""
    bits = jnp.asarray(salt, jnp.uint32) * jnp.uint32(0x9E3779B1) + seed
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13) ^ seed) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def dropout(x: Array, rate: float, seed: Array | None) -> Array:
    """Zeroes a share `rate` of `x` and scales up the rest. Without a seed it does nothing."""
    if seed is None or rate == 0:
        return x
    shard = batch_shard_index()  # The batch is the first axis, so earlier shards hold the earlier elements.
    index = jnp.uint32(0) if shard is None else shard.astype(jnp.uint32) * jnp.uint32(x.size % 2**32)
    for axis in range(x.ndim):
        stride = jnp.uint32(math.prod(x.shape[axis + 1 :]) % 2**32)
        index += stride * jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    return jnp.where(mix(seed, index) >= jnp.uint32(int(rate * 2**32)), x * (1 / (1 - rate)), 0)
