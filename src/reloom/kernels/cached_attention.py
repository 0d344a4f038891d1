"""Attention of one new token per sequence to a cache of earlier ones. Caches are [batch, heads, slots, d]."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.chunks import pad_axis
from reloom.kernels.portable_attention import MASKED, soft_capped
from reloom.kernels.target import unfused


def fill_ring(x: Array, lengths: Array, slots: int) -> Array:
    """A ring in which position p lies in slot p % slots, holding the end of each sequence of `x`."""
    if x.shape[2] <= slots:
        return pad_axis(x, 2, slots)
    return jnp.take_along_axis(x, jnp.maximum(ring_positions(lengths, slots), 0)[:, None, :, None], axis=2)


def ring_positions(lengths: Array, slots: int) -> Array:
    """[batch, slots]: the position that each slot holds after `lengths` tokens. It is negative for an empty slot."""
    newest = lengths[:, None] - 1
    return newest - (newest - jnp.arange(slots)) % slots


def extend_ring(ring: Array, new: Array, starts: Array, lengths: Array) -> Array:
    """Puts in the first `lengths` tokens of `new` [batch, heads, time, d], which begin at the positions `starts`."""
    places, slots = jnp.arange(new.shape[2]), ring.shape[2]
    stays = (places < lengths[:, None]) & (places >= lengths[:, None] - slots)
    targets = jnp.where(stays, (starts[:, None] + places) % slots, slots)
    return jax.vmap(lambda row, part, at: row.at[:, at].set(part, mode="drop"))(ring, new.astype(ring.dtype), targets)


def write(cache: Array, new: Array, positions: Array) -> Array:
    """Puts `new` [batch, heads, 1, d] into each sequence's slot."""
    # One update a head makes this a scatter, which runs in place. Around a single update XLA copies the whole cache.
    slots = jnp.broadcast_to(positions[:, None] % cache.shape[2], cache.shape[:2])
    write_head = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0)
    return jax.vmap(jax.vmap(write_head))(cache, new.astype(cache.dtype), slots)


def attend_to_cache(q: Array, keys: Array, values: Array, counts: Array, cap: float | None = None) -> Array:
    """q [batch, heads, 1, d], already scaled. `counts` [batch, heads or 1, slots] is how often each key counts."""
    counts = counts[:, :, None]
    logits = jnp.einsum("bhqd,bhkd->bhqk", q, keys, preferred_element_type=jnp.float32)
    logits = jnp.where(counts > 0, soft_capped(logits, cap), MASKED)
    weights = jnp.exp(logits - logits.max(-1, keepdims=True)) * counts
    out = jnp.einsum("bhqk,bhkd->bhqd", weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
    return out / weights.sum(-1, keepdims=True)


def attend_by_position(
    q: Array, keys: Array, values: Array, now: Array, held: Array, window: int, cap: float | None
) -> Array:
    """Queries at the positions `now` [batch, time] read those of `held` [batch, slots] among their latest `window`.

    Where the slots are a ring of `window` and then the queries' own tokens, long pieces go a window at a time.
    """
    time = q.shape[2]
    if keys.shape[2] == window + time and time > window and time % window == 0:
        own = [_windows(x, window, axis) for x, axis in ((q, 2), (now, 1))]
        seen = [_pairs_of_windows(x, window, axis) for x, axis in ((keys, 2), (values, 2), (held, 1))]
        bands = jax.vmap(lambda q, now, k, v, held: attend_by_position(q, k, v, now, held, window, cap))(*own, *seen)
        return jnp.moveaxis(bands, 0, 2).reshape(q.shape)
    groups = q.reshape(*keys.shape[:2], -1, q.shape[3])  # The queries that share a key head read it together.
    held = unfused(held)[:, None]  # Or its division is repeated for each logit.
    ages = jnp.tile(now, (1, q.shape[1] // keys.shape[1]))[:, :, None] - held
    visible = ((held >= 0) & (ages >= 0) & (ages < window))[:, None]
    logits = jnp.where(visible, soft_capped(jnp.einsum("bhqd,bhkd->bhqk", groups, keys), cap), MASKED)
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    return (jnp.einsum("bhqk,bhkd->bhqd", weights, values) / weights.sum(-1, keepdims=True)).reshape(q.shape)


def _pairs_of_windows(x: Array, window: int, axis: int) -> Array:
    """Each window of `axis` joined to the next, along a new first axis."""
    windows = _windows(x, window, axis)
    return jnp.concatenate([windows[:-1], windows[1:]], axis + 1)


def _windows(x: Array, window: int, axis: int) -> Array:
    return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, window, *x.shape[axis + 1 :]), axis, 0)


def up_to(last: Array, slots: int) -> Array:
    """Counts that admit the slots up to `last` [batch]."""
    return jnp.arange(slots) <= last[:, None, None]
