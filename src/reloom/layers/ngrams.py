"""Pools hashed n-grams over an example: fastText's features (Joulin et al., 2017), with a CNN's maximum (Kim, 2014)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from reloom.checks import require_positive, require_share
from reloom.config.model import NGramConfig
from reloom.errors import UserError
from reloom.kernels.dropout import mix
from reloom.layers.base import Context, Specs, Weights
from reloom.layers.block import Branch, Cache
from reloom.layers.specs import Spec

_CAPITALS = range(5 + ord("A"), 5 + ord("Z") + 1)  # In Reloom's own tokenizers, the bytes follow five control ids.
_LONGEST = 64
_SUMMING = 4  # One member in so many adds its n-grams up. It errs otherwise than those that take their maximum.


class NGramPool(Branch):
    """Several members, each with a table and a share of the width. The cache is their pools, and the last tokens."""

    has_cache = True

    def __init__(
        self,
        orders: Sequence[int],
        n_members: int,
        n_buckets: int,
        fold_case: bool,
        token_dropout: float,
        dropout: float,
        mode: str = "train",
    ) -> None:
        super().__init__(mode)
        require_positive("NGrams", n_members=n_members or 0, n_buckets=n_buckets or 0)
        require_share("NGrams.token_dropout", token_dropout)
        if not (
            isinstance(orders, list | tuple) and orders and all(type(n) is int and 0 < n <= _LONGEST for n in orders)
        ):
            raise UserError(
                f"NGrams.orders = {orders!r} is impossible. List lengths from 1 to {_LONGEST}, as in [2, 3]."
            )
        self._config = NGramConfig(
            "ngrams", tuple(orders), n_members, n_buckets, bool(fold_case), token_dropout, dropout
        )

    def config(self) -> NGramConfig:
        return self._config

    def weight_specs(self, width: int) -> Specs:
        members = self._config.n_members
        if width % members:
            raise UserError(
                f"NGrams.n_members = {members} does not divide sizes.d_model = {width}. Change one of them."
            )
        shape = members * self._config.n_buckets, width // members
        return {"embedding": Spec(shape, 0.01, role="embedding", axes=("vocab", None))}

    def _features(self, weights: Weights, tokens: Array, positions: Array) -> Array:
        """[batch, time, members, width], for the n-grams that end at each position. `tokens` start earlier."""
        config, length = self._config, positions.shape[1]
        members = jnp.arange(config.n_members, dtype=jnp.uint32)
        hashed, total = mix(jnp.uint32(0), members + 1), jnp.zeros(())
        table = weights["embedding"]
        table = jnp.asarray(table) if isinstance(table, np.ndarray) else table
        for back in range(max(config.orders)):
            token = jnp.where(positions < back, 0, tokens[:, tokens.shape[1] - length - back :][:, :length])
            hashed = mix(hashed, token[..., None])
            if back + 1 in config.orders:
                rows = members * config.n_buckets + hashed % config.n_buckets
                total += table[rows.astype(jnp.int32)].astype(jnp.float32)
        return total

    def extend(self, weights: Weights, x: Array, context: Context, cache: Cache, lengths: Array) -> tuple[Array, Cache]:
        assert context.tokens is not None
        config, (pools, earlier), tokens = self._config, cache, context.tokens
        if config.fold_case:
            tokens += (ord("a") - ord("A")) * ((tokens >= _CAPITALS.start) & (tokens < _CAPITALS.stop))
        tokens = jnp.concatenate([earlier, tokens], axis=1)
        features = self._features(weights, tokens, context.positions)
        is_kept = context.within("tokens").dropout(jnp.ones((*features.shape[:3], 1)), config.token_dropout) > 0
        is_kept &= (jnp.arange(x.shape[1]) < lengths[:, None])[..., None, None]
        adds = np.arange(config.n_members)[:, None] % _SUMMING == _SUMMING - 1

        def step(pools: Array, at: tuple[Array, Array]) -> tuple[Array, Array]:
            own, starts = at
            pools = jnp.where(starts[:, None, None], 0, pools)
            pools = jnp.where(adds, pools + own, jnp.where(own > pools, own, pools))
            return pools, pools

        by_time = jnp.where(is_kept, features, 0).swapaxes(0, 1), (context.positions == 0).T
        pools, each = jax.lax.scan(step, pools, by_time)
        latest = jnp.take_along_axis(tokens, lengths[:, None] + jnp.arange(earlier.shape[1]), axis=1)
        normed = jax.nn.standardize(each.swapaxes(0, 1)).reshape(x.shape)
        return context.dropout(normed, config.dropout), (pools, latest)

    def extendable_span(self, capacity: int) -> int:
        return 1  # Each token overwrites the pools, so the cache cannot be rewound.

    def prefill(
        self, weights: Weights, x: Array, context: Context, lengths: Array, capacity: int
    ) -> tuple[Array, Cache]:
        batch, members = x.shape[0], self._config.n_members
        pools = jnp.zeros((batch, members, x.shape[2] // members))
        return self.extend(
            weights, x, context, (pools, jnp.zeros((batch, max(self._config.orders)), jnp.int32)), lengths
        )

    def decode(self, weights: Weights, x: Array, context: Context, cache: Cache) -> tuple[Array, Cache]:
        return self.extend(weights, x, context, cache, jnp.ones(x.shape[0], jnp.int32))

    def update(self, weights: Weights, x: Array, context: Context) -> Array:
        return self.prefill(weights, x, context, jnp.full(x.shape[0], x.shape[1]), x.shape[1])[0]
