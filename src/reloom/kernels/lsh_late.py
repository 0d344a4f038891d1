"""LSH with late values: a token looks up the earlier places of its own phrase, and reads what stood around them.

The hash is of token ids, so equal phrases meet at any distance and in any layer. A place enters its bucket `delay`
tokens late, with the value and the gate of that later token, and not at all if the gate is shut. The weights are
stick-breaking (Tan and others, 2024): from the latest entry back, each takes its gate's share of what is left. So
the older entries of a longer text take nothing from a later one.

Each bucket is a linked list, newest first. A link is a place plus one, which makes zero the end of a list.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from reloom.kernels.cached_attention import extend_ring
from reloom.kernels.dropout import mix
from reloom.kernels.long_sequences import rows_at
from reloom.kernels.lsh import sort_by_bucket

_SHUT_BELOW = 0.1  # A sigmoid alone would never quite shut.
_MEAN_MARGIN = 1.5


class Entries(NamedTuple):
    """One for each token: all [batch, heads, time, ...]."""

    values: Array  # Float32, with the gate after the value.
    # The code of the phrase that ended `delay` tokens earlier, and the link to the entry before it in its bucket.
    nodes: Array

    @classmethod
    def of(cls, values: Array, codes: Array, links: Array) -> "Entries":
        return cls(values, jnp.stack([codes, links.astype(jnp.uint32)], -1))


class LateCache(NamedTuple):
    entries: Entries
    newest: Array  # [batch, heads, buckets, 1]: the link to each bucket's latest entry.

    @classmethod
    def empty(cls, shape: tuple[int, int, int, int], n_buckets: int) -> "LateCache":
        batch, heads, slots, d = shape
        entries = Entries(jnp.zeros((batch, heads, slots, d + 1)), jnp.zeros((batch, heads, slots, 2), jnp.uint32))
        return cls(entries, jnp.zeros((batch, heads, n_buckets, 1), jnp.int32))


def gates(logits: Array) -> Array:
    return jax.nn.relu(jax.nn.sigmoid(logits) - _SHUT_BELOW) / (1 - _SHUT_BELOW)


def margins(seed: Array, starts: Array, n_heads: int) -> Array:
    """[batch, heads, time]: what training adds to the gates' logits, drawn for each head and example's start.

    In a short example a gate that is ajar does no harm, but a long text has thousands of them. Adding log(n) to a small
    gate's logit makes it count as n entries would, so training shuts it with room to spare.
    """
    bits = mix(mix(seed, jnp.arange(n_heads))[:, None], starts[:, None])
    return -_MEAN_MARGIN * jnp.log(((bits >> 8) + 1) / 2**24)


def phrase_codes(tokens: Array, positions: Array, lengths: tuple[int, ...], lags: tuple[int, ...]) -> Array:
    """For each head, a hash of the `length` tokens that end `lag` before each position: uint32 [batch, heads, time].

    `tokens` ends with those at `positions`, and begins early enough. No two phrases of one token collide.
    """
    ids, time = tokens.astype(jnp.uint32)[:, None], positions.shape[1]
    last, beyond = np.array(lags)[:, None], np.add(lags, lengths)[:, None]
    codes = jnp.zeros((len(tokens), len(lengths), time), jnp.uint32)
    for back in reversed(range(beyond.max())):
        token = jnp.where(positions[:, None] >= back, ids[..., -back - time :][..., :time] + 1, 0)
        codes = jnp.where((last < back) & (back < beyond), mix(codes, token), codes + token * (back == last))
    return codes


def _by_turns(own: Array, asked: Array) -> Array:
    """[batch, heads, 2 * time]: each token's entry, then its query."""
    return jnp.stack([own, asked], -1).reshape(*own.shape[:2], -1)


def _links_among(buckets: Array, is_kept: Array, n_buckets: int) -> Array:
    """From each entry and query to the kept entry before it in its bucket."""
    in_order, order = sort_by_bucket(buckets, n_buckets)
    is_listed = jnp.take_along_axis(_by_turns(is_kept, jnp.zeros_like(is_kept)), order, 2)
    entry_places = jnp.where(is_listed, jnp.arange(order.shape[2]), -1)
    before = jax.lax.cummax(jnp.pad(entry_places[..., :-1], ((0, 0), (0, 0), (1, 0)), constant_values=-1), axis=2)
    bucket, entry = (jnp.take_along_axis(x, jnp.maximum(before, 0), 2) for x in (in_order, order))
    links = jnp.where((before >= 0) & (bucket == in_order), entry // 2 + 1, 0)
    return jnp.put_along_axis(order, order, links, -1, inplace=False, mode="promise_in_bounds")


@functools.partial(jax.jit, static_argnames="n_buckets")
def plan_links(values: Array, codes: Array, asked: Array, *, n_buckets: int) -> tuple[Array, Array]:
    """For a whole sequence: the link from each entry, and from each query, whose codes are `asked`."""
    buckets = (_by_turns(codes, asked) % n_buckets).astype(jnp.int32)
    links = _links_among(buckets, values[..., -1] > 0, n_buckets)
    return links[..., ::2], links[..., 1::2]


def append(
    cache: LateCache, values: Array, codes: Array, asked: Array, starts: Array, lengths: Array
) -> tuple[LateCache, Array]:
    """Adds the first `lengths` tokens, from the positions `starts` on. Also gives the link from each query."""
    n_buckets, places, origin = cache.newest.shape[2], jnp.arange(codes.shape[2]), starts[:, None, None]
    is_kept = (values[..., -1] > 0) & (places < lengths[:, None, None])
    buckets = (_by_turns(codes, asked) % n_buckets).astype(jnp.int32)
    near = _links_among(buckets, is_kept, n_buckets)
    links = jnp.where(near > 0, origin + near, rows_at(cache.newest, buckets)[..., 0])
    # A link leads no further than its own token, so the maximum changes nothing. It puts the read above before this
    # write, without which XLA copies the table.
    own = jnp.maximum(origin + places + 1, jnp.maximum(links[..., ::2], links[..., 1::2]))
    write = jax.vmap(jax.vmap(lambda table, at, new: table.at[at, 0].max(new, mode="drop")))
    newest = write(cache.newest, jnp.where(is_kept, buckets[..., ::2], n_buckets), own)
    new = Entries.of(values, codes, links[..., ::2])
    entries = (extend_ring(old, part, starts, lengths) for old, part in zip(cache.entries, new, strict=True))
    return LateCache(Entries(*entries), newest), links[..., 1::2]


@functools.partial(jax.jit, static_argnames=("lengths", "delays", "window"))
def to_longest_match(
    nodes: Array,
    asked: Array,
    links: Array,
    starts: Array,
    *,
    lengths: tuple[int, ...],
    delays: tuple[int, ...],
    window: int,
) -> Array:
    """`links`, but a head with a delay of 1 starts where the longest phrase of such a head was last found.

    In a short text the latest use of a phrase's last token is mostly that very place, so training never teaches a
    model to prefer the longer match. In a long text it seldom is.
    """

    def search(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        link, match = state
        code, onward = jnp.unstack(rows_at(nodes, jnp.maximum(link - 1, 0)), axis=-1)
        link = jnp.where(link > starts[:, None], link, 0)
        match = jnp.maximum(match, jnp.where(code == asked, link, 0))
        return (jnp.minimum(link, onward.astype(jnp.int32)), match), None

    _, matches = jax.lax.scan(search, (links, jnp.zeros_like(links)), length=window)[0]
    for length, head in sorted((lengths[head], head) for head, delay in enumerate(delays) if delay == 1):
        follows = np.equal(delays, 1) & np.less(lengths, length)
        links = jnp.where(follows[:, None] & (matches[:, head, None] > 0), matches[:, head, None], links)
    return links


@functools.partial(jax.jit, static_argnames="window")
def attend(entries: Entries, asked: Array, links: Array, starts: Array, *, window: int) -> Array:
    """[batch, heads, time, d], from the first `window` entries of each query's list. What none takes adds nothing.

    `starts` [batch, time] is the place where each query's example starts.
    """

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or it keeps `window` copies of the values.
    def take(state: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, Array, Array], None]:
        link, left, out = state
        is_entry = link > starts[:, None]
        values, nodes = (rows_at(x, jnp.clip(link - 1, 0, x.shape[2] - 1)) for x in entries)
        share = jnp.where(is_entry & (nodes[..., 0] == asked), left * values[..., -1], 0)
        onward = jnp.where(is_entry, nodes[..., 1].astype(jnp.int32), 0)
        return (onward, left - share, out + share[..., None] * values[..., :-1]), None

    nothing = jnp.zeros((*links.shape, entries.values.shape[3] - 1))
    return jax.lax.scan(take, (links, jnp.ones(links.shape), nothing), length=window)[0][2]
