"""LSH attention of new tokens to a cache, at a cost that does not grow with the cache.

Each bucket is a linked list through the cache, newest first, so a query reads only the keys that it attends to.
A link is a position plus one, which makes zero the end of a list and a cache of zeros empty.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels import lsh
from reloom.kernels.cached_attention import extend_ring
from reloom.kernels.portable_attention import MASKED


class BucketCache(NamedTuple):
    keys: Array  # [batch, heads, slots, d], of unit length.
    values: Array  # [batch, heads, slots, d], each token's own.
    links: Array  # [batch, heads, slots, rounds]: to the token before it in its bucket.
    newest: Array  # [batch, heads, buckets of all rounds, 1]: the link to each bucket's latest token.

    @classmethod
    def empty(cls, like: Array, slots: int, rounds: int, n_buckets: int) -> "BucketCache":
        batch, heads, _, d = like.shape
        vectors = jnp.zeros((batch, heads, slots, d), like.dtype)
        links, newest = (jnp.zeros((batch, heads, *shape), jnp.int32) for shape in ((slots, rounds), (n_buckets, 1)))
        return cls(vectors, vectors, links, newest)


def _each_head(function: Callable[..., Array]) -> Callable[..., Array]:
    return jax.vmap(jax.vmap(function))


def _rows(table: Array, places: Array) -> Array:
    """table [batch, heads, slots, d]; places [batch, heads, ...] -> [batch, heads, ..., d]."""
    return _each_head(lambda rows, at: rows.at[at].get(mode="clip"))(table, places)


def _before_in_bucket(buckets: Array, n_buckets: int) -> Array:
    """For each of the new tokens, the place among them of the one before it in its bucket, or -1."""
    if buckets.shape[-1] == 1:
        return jnp.full_like(buckets, -1)
    in_order, order = lsh.sort_by_bucket(buckets, n_buckets)
    follows = (in_order == jnp.roll(in_order, 1, -1)) & (jnp.arange(buckets.shape[-1]) > 0)
    before = jnp.where(follows, jnp.roll(order, 1, -1), -1)
    return jnp.put_along_axis(order, order, before, -1, inplace=False, mode="promise_in_bounds")


def append(
    cache: BucketCache, qk: Array, v: Array, buckets: Array, starts: Array, lengths: Array
) -> tuple[BucketCache, Array]:
    """Adds the first `lengths` tokens, from the positions `starts` on. Also gives their links, shaped like `buckets`.

    buckets [batch, heads, rounds, time]. No two rounds may share a bucket's number.
    """
    places, origin = jnp.arange(qk.shape[2]), starts[:, None, None, None] + 1
    before = _before_in_bucket(buckets, cache.newest.shape[2])
    links = jnp.where(before >= 0, origin + before, _rows(cache.newest, buckets)[..., 0])
    # A link is below its own token's, so the maximum changes nothing. It puts the read above before this write,
    # without which XLA copies the table.
    own = jnp.where(places < lengths[:, None, None, None], jnp.maximum(origin + places, links), 0)
    newest = _each_head(lambda table, at, new: table.at[at, 0].max(new))(cache.newest, buckets, own)
    entries = zip(cache[:3], (lsh.unit_keys(qk), v, links.swapaxes(2, 3)), strict=True)
    keys, values, all_links = (extend_ring(old, new, starts, lengths) for old, new in entries)
    return BucketCache(keys, values, all_links, newest), links


def attend(
    cache: BucketCache, q: Array, v: Array, links: Array, sink: Array | None, *, window: int, next_values: bool
) -> Array:
    """What `lsh.lsh_attention` gives the tokens just appended. q [batch, heads, time, d] is already scaled."""
    rounds = jnp.arange(links.shape[2])[:, None]

    def follow(link: Array, _: None) -> tuple[Array, Array]:
        onward = _each_head(lambda table, at: table.at[at, rounds].get(mode="clip"))(cache.links, link - 1)
        return jnp.where(link > 0, onward, 0), link

    found = jax.lax.scan(follow, links, length=window)[1].transpose(1, 2, 4, 3, 0).reshape(*q.shape[:3], -1)
    places = jnp.maximum(found - 1, 0)
    logits = jnp.where(found > 0, jnp.sum(q[:, :, :, None] * _rows(cache.keys, places), -1), MASKED)
    shares = lsh.merged_shares(logits, 3, sink)
    out = jnp.einsum("bhtk,bhtkd->bhtd", shares, _rows(cache.values, places + next_values))
    return out if next_values else jnp.where((found > 0).any(-1, keepdims=True), out, v)
