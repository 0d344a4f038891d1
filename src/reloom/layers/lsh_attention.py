"""The LSH attention branch."""

import dataclasses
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
from reloom.kernels import cached_attention as cached
from reloom.kernels import chunks, lsh
from reloom.layers.attention import HeadedBranch
from reloom.layers.base import Context, Specs, Weights
from reloom.layers.block import Cache, Route

_MOST_BUCKETS_PER_ROTATION = 128
_HASHED_AT_ONCE = 8192


def bucket_factors(n_buckets: int | Sequence[int]) -> tuple[int, ...]:
    """Hashing costs time in proportion to a rotation's buckets, so many buckets become a product of two."""
    factors = tuple(n_buckets) if isinstance(n_buckets, Sequence) else (n_buckets,)
    if not factors or any(not isinstance(factor, int) or factor < 2 or factor % 2 for factor in factors):
        raise UserError(f"LSHBlock.n_buckets = {n_buckets!r} is impossible. Use even numbers of 2 or more.")
    if len(factors) == 1 and factors[0] > _MOST_BUCKETS_PER_ROTATION:
        first = 2 * math.ceil(math.sqrt(factors[0]) / 2)
        return first, 2 * math.ceil(factors[0] / first / 2)
    return factors


class LSHAttention(HeadedBranch):
    _type = "lsh"

    def __init__(self, window: int, n_hashes: int, n_buckets: int | Sequence[int], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_positive("LSHBlock", window=window, n_hashes=n_hashes)
        self._window, self._n_hashes = window, n_hashes
        self._factors = bucket_factors(n_buckets)

    def config(self) -> AttentionConfig:
        return dataclasses.replace(
            super().config(), window=self._window, n_hashes=self._n_hashes, n_buckets=self._factors
        )

    def weight_specs(self, width: int) -> Specs:
        return self._specs(width, "qv")

    def rotations(self, seed: Array | None) -> list[Array]:
        """Fresh each training step, and fixed otherwise: NumPy guarantees `RandomState`'s stream for good."""
        halves = [factor // 2 for factor in self._factors]
        shape = (self._d_head, self._n_hashes, sum(halves))
        if seed is None:
            joined = jnp.asarray(np.random.RandomState(0).standard_normal(shape), jnp.float32)
        else:
            joined = jax.random.normal(jax.random.key(seed), shape)
        return jnp.split(joined, np.cumsum(halves)[:-1], axis=-1)

    def _qv(self, weights: Weights, x: Array, context: Context) -> tuple[Array, Array]:
        qk, v = self._project(weights, "qv", x, context)
        return self._prepare(weights, "q_norm", qk, context.positions).astype(context.dtype), v.astype(context.dtype)

    def _hash(self, qk: Array, context: Context) -> Array:
        rotations, length = self.rotations(context.seed), qk.shape[2]
        if length <= _HASHED_AT_ONCE:
            return lsh.hash_buckets(qk, rotations)
        pieces = chunks.split(jax.lax.stop_gradient(qk), -(-length // _HASHED_AT_ONCE), axis=2)
        return chunks.join(jax.lax.map(lambda piece: lsh.hash_buckets(piece, rotations), pieces), length, axis=3)

    def routed_update(self, weights: Weights, x: Array, context: Context, route: Route = None) -> tuple[Array, Route]:
        qk, v = self._qv(weights, x, context)
        if route is None:
            n_buckets = math.prod(self._factors)
            route = lsh.plan_route(self._hash(qk, context), context.positions, n_buckets=n_buckets, window=self._window)
        heads = lsh.lsh_attention(
            qk, v, lsh.Route(*route), context.dropout_seed, window=self._window, rate=self._dropout
        )
        return self._finish(weights, heads, context), tuple(route)

    def update(self, weights: Weights, x: Array, context: Context) -> Array:
        return self.routed_update(weights, x, context)[0]

    def _entries(self, qk: Array, v: Array, context: Context) -> tuple[Array, Array, Array]:
        return lsh.unit_keys(qk), v, self._hash(qk, context).swapaxes(2, 3)

    def prefill(
        self, weights: Weights, x: Array, context: Context, lengths: Array, capacity: int
    ) -> tuple[Array, Cache]:
        entries = self._entries(*self._qv(weights, x, context), context)
        return self.update(weights, x, context), tuple(cached.fill_ring(entry, lengths, capacity) for entry in entries)

    def decode(self, weights: Weights, x: Array, context: Context, cache: Cache) -> tuple[Array, Cache]:
        qk, v = self._qv(weights, x, context)
        new, now = self._entries(qk, v, context), context.positions[:, 0]
        keys, values, buckets = (cached.write(old, entry, now) for old, entry in zip(cache, new, strict=True))
        counts = cached.bucket_counts(buckets, new[2], now, self._window)
        heads = cached.attend_to_cache(qk * self._d_head**-0.5, keys, values, counts)
        return self._finish(weights, heads, context), (keys, values, buckets)

    def _keys_seen(self, length: int) -> int:
        return self._n_hashes * min(length // 2, self._window)
