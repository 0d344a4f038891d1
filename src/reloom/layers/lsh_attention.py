"""The LSH attention branch."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from reloom.checks import require_positive
from reloom.config.model import AttentionConfig
from reloom.errors import UserError
from reloom.kernels import chunks, lsh, lsh_cache
from reloom.kernels.delta_rule import next_history, short_convolution
from reloom.kernels.long_sequences import InPlace
from reloom.kernels.lsh_cache import BucketCache
from reloom.kernels.lsh_in_place import Found, Heads, InPlaceLSH
from reloom.layers.attention import HeadedBranch
from reloom.layers.base import Context, Specs, Weights
from reloom.layers.block import Cache, Route
from reloom.layers.specs import Spec

_MOST_BUCKETS_PER_ROTATION = 128
_HASHED_AT_ONCE = 8192
_MOST_KEY_TOKENS = 32


def bucket_factors(n_buckets: int | Sequence[int]) -> tuple[int, ...]:
    """Hashing costs time in proportion to a rotation's buckets, so many buckets become a product of two."""
    factors = tuple(n_buckets) if isinstance(n_buckets, Sequence) else (n_buckets,)
    if not factors or any(not isinstance(factor, int) or factor < 2 or factor % 2 for factor in factors):
        raise UserError(f"LSHBlock.n_buckets = {n_buckets!r} is impossible. Use even numbers of 2 or more.")
    if len(factors) == 1 and factors[0] > _MOST_BUCKETS_PER_ROTATION:
        first = 2 * math.ceil(math.sqrt(factors[0]) / 2)
        return first, 2 * math.ceil(factors[0] / first / 2)
    return factors


def tokens_by_head(setting: str, given: int | Sequence[int], n_heads: int) -> tuple[int, ...]:
    counts = tuple(given) if isinstance(given, Sequence) else (given,)
    if not counts or any(type(count) is not int or not 0 < count <= _MOST_KEY_TOKENS for count in counts):
        raise UserError(
            f"LSHBlock.{setting} = {given!r} is impossible. "
            f"Use a whole number from 1 to {_MOST_KEY_TOKENS}, or a list of them to repeat over the heads."
        )
    return tuple(counts[head % len(counts)] for head in range(n_heads))


class LSHAttention(HeadedBranch):
    """Its options are explained in docs/models.md."""

    _type = "lsh"

    def __init__(
        self,
        window: int,
        n_hashes: int,
        n_buckets: int | Sequence[int],
        *args: Any,
        next_values: bool = False,
        key_tokens: int | Sequence[int] = 1,
        exact_buckets: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        require_positive("LSHBlock", window=window, n_hashes=n_hashes, exact_buckets=exact_buckets)
        self._window, self._n_hashes, self._next_values = window, n_hashes, bool(next_values)
        self._factors, self._exact_buckets = bucket_factors(n_buckets), exact_buckets
        self._key_tokens = tokens_by_head("key_tokens", key_tokens, self._n_heads)
        self._reach = max(self._key_tokens)
        self._bucket_counts = [math.prod(self._factors)] * n_hashes + ([exact_buckets] if exact_buckets else [])

    def config(self) -> AttentionConfig:
        return dataclasses.replace(
            super().config(),
            window=self._window,
            n_hashes=self._n_hashes,
            n_buckets=self._factors,
            next_values=self._next_values or None,
            key_tokens=self._key_tokens if self._reach > 1 else None,
            exact_buckets=self._exact_buckets,
        )

    def weight_specs(self, width: int) -> Specs:
        specs = self._specs(width, "qv")
        if self._reach > 1:
            shape = self._reach, self._n_heads * self._d_head
            specs["key_filters"] = Spec(shape, 0.5, role="vector", axes=(None, "hidden"))
        if self._next_values:
            specs["sink"] = Spec((self._n_heads,), mean=0.7, role="vector")
        return specs

    def rotations(self, seed: Array | None) -> list[Array]:
        """Fresh each training step, and fixed otherwise: NumPy guarantees `RandomState`'s stream for good."""
        halves = [factor // 2 for factor in self._factors]
        shape = (self._d_head, self._n_hashes, sum(halves))
        if seed is None:
            joined = jnp.asarray(np.random.RandomState(0).standard_normal(shape), jnp.float32)
        else:
            joined = jax.random.normal(jax.random.key(seed), shape)
        return jnp.split(joined, np.cumsum(halves)[:-1], axis=-1)

    def planes(self) -> Array:
        """Those of the exact round, where equal keys meet whatever they are."""
        return jnp.asarray(np.random.RandomState(1).standard_normal((self._d_head, 32)), jnp.float32)

    def _qv(
        self, weights: Weights, x: Array, context: Context, history: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Also gives what each token alone adds to the keys, [batch, time, heads * d]."""
        qk, v = self._project(weights, "qv", x, context)
        alone = qk.swapaxes(1, 2).reshape(*x.shape[:2], -1)
        if self._reach > 1:
            in_reach = np.arange(self._reach, 0, -1)[:, None] <= np.repeat(self._key_tokens, self._d_head)
            joined = short_convolution(alone, weights["key_filters"] * in_reach, context.positions, history)
            (qk,) = self._heads("q", joined)
        qk = self._prepare(weights, "q_norm", qk, context.positions)
        return qk.astype(context.dtype), v.astype(context.dtype), alone

    def _hash(self, qk: Array, context: Context) -> Array:
        rotations, length = self.rotations(context.seed), qk.shape[2]

        def of(piece: Array) -> Array:
            buckets = lsh.hash_buckets(piece, rotations)
            if not self._exact_buckets:
                return buckets
            return jnp.concatenate([buckets, lsh.exact_buckets(piece, self.planes(), self._exact_buckets)], axis=2)

        if length <= _HASHED_AT_ONCE:
            return of(qk)
        pieces = chunks.split(jax.lax.stop_gradient(qk), -(-length // _HASHED_AT_ONCE), axis=2)
        return chunks.join(jax.lax.map(of, pieces), length, axis=3)

    @property
    def _logit_scale(self) -> float:
        return self._scale or 1 / math.sqrt(self._d_head)

    def _sink(self, weights: Weights, qk: Array) -> Array | None:
        """The logit of a key whose cosine with the query is the head's `sink`."""
        if "sink" not in weights:
            return None
        return (
            weights["sink"][:, None]
            * self._logit_scale
            * jnp.sqrt(jnp.sum(jnp.square(qk.astype(jnp.float32)), -1) + 1e-12)
        )

    def _route(self, qk: Array, context: Context) -> lsh.Route:
        n_buckets = max(self._bucket_counts)
        return lsh.plan_route(self._hash(qk, context), context.positions, n_buckets=n_buckets, window=self._window)

    def routed_update(self, weights: Weights, x: Array, context: Context, route: Route = None) -> tuple[Array, Route]:
        qk, v, _ = self._qv(weights, x, context)
        if route is None:
            route = self._route(qk, context)
        heads = lsh.lsh_attention(
            qk,
            v,
            lsh.Route(*route),
            context.dropout_seed,
            self._sink(weights, qk),
            window=self._window,
            rate=self._dropout,
            scale=self._logit_scale,
            next_values=self._next_values,
        )
        return self._finish(weights, heads, context), tuple(route)

    def update(self, weights: Weights, x: Array, context: Context) -> Array:
        return self.routed_update(weights, x, context)[0]

    def in_place(self, context: Context) -> InPlace | None:
        if self._dropout or type(self) is not LSHAttention:
            return None

        def finish(weights: Weights, heads: Heads, found: Found) -> Array:
            merged = lsh.merge_rounds(*found, heads[1], self._sink(weights, heads[0]), self._next_values)
            return self._finish(weights, merged, context)

        return InPlaceLSH(
            project=lambda weights, x, positions: self._qv(weights, x, context.at(positions))[:2],
            reach=self._reach - 1,
            route=lambda qk, positions: self._route(qk, context.at(positions)),
            attend=functools.partial(lsh.attend_sorted, window=self._window, scale=self._logit_scale),
            window=self._window,
            next_values=self._next_values,
            finish=finish,
        )

    def _append(
        self, cache: BucketCache, qk: Array, v: Array, context: Context, lengths: Array
    ) -> tuple[BucketCache, Array]:
        offsets = np.cumsum([0, *self._bucket_counts[:-1]], dtype=np.int32)[:, None]
        return lsh_cache.append(cache, qk, v, self._hash(qk, context) + offsets, context.positions[:, 0], lengths)

    def prefill(
        self, weights: Weights, x: Array, context: Context, lengths: Array, capacity: int
    ) -> tuple[Array, Cache]:
        qk, v, alone = self._qv(weights, x, context)
        empty = BucketCache.empty(qk, capacity, len(self._bucket_counts), sum(self._bucket_counts))
        history = next_history(alone, lengths, self._reach) if self._reach > 1 else None
        return self.update(weights, x, context), (self._append(empty, qk, v, context, lengths)[0], history)

    def decode(self, weights: Weights, x: Array, context: Context, cache: Cache) -> tuple[Array, Cache]:
        return self.extend(weights, x, context, cache, jnp.ones_like(context.positions[:, 0]))

    def extendable_span(self, capacity: int) -> int:
        return int(type(self) is LSHAttention)  # Each token overwrites a link. A subclass may attend its own way.

    def extend(self, weights: Weights, x: Array, context: Context, cache: Cache, lengths: Array) -> tuple[Array, Cache]:
        buckets, history = cache
        qk, v, alone = self._qv(weights, x, context, history)
        buckets, links = self._append(buckets, qk, v, context, lengths)
        q, sink = qk * self._logit_scale, self._sink(weights, qk)
        heads = lsh_cache.attend(buckets, q, v, links, sink, window=self._window, next_values=self._next_values)
        history = None if history is None else next_history(alone, lengths, self._reach, history)
        return self._finish(weights, heads, context), (buckets, history)

    def _keys_seen(self, length: int) -> int:
        return len(self._bucket_counts) * min(length // 2, self._window)
