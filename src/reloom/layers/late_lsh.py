"""The branch of `LSHBlock.late_values`."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from reloom.checks import require_positive
from reloom.config.model import AttentionConfig
from reloom.errors import UserError
from reloom.kernels import lsh_late
from reloom.kernels.delta_rule import next_history, short_convolution
from reloom.kernels.lsh_late import Entries, LateCache
from reloom.kernels.target import unfused
from reloom.layers.attention import HeadedBranch
from reloom.layers.base import Context, Specs, Weights, dense, dense_specs, norm
from reloom.layers.block import Cache, Route
from reloom.layers.lsh_attention import tokens_by_head
from reloom.layers.specs import INTO_STREAM, Spec

_convolution = jax.checkpoint(short_convolution, prevent_cse=False)  # Or it keeps a copy of its input for each tap.


class LateLSHAttention(HeadedBranch):
    """Its options are explained in docs/models.md."""

    _type = "late_lsh"

    def __init__(
        self,
        window: int,
        late_values: int | Sequence[int],
        key_tokens: int | Sequence[int],
        exact_buckets: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        require_positive("LSHBlock", window=window, exact_buckets=exact_buckets)
        self._window, self._n_buckets = window, exact_buckets
        self._delays = tokens_by_head("late_values", late_values, self._n_heads)
        self._key_tokens = tokens_by_head("key_tokens", key_tokens, self._n_heads)
        self._reach = max(self._delays) + max(self._key_tokens)

    def config(self) -> AttentionConfig:
        return dataclasses.replace(
            super().config(),
            window=self._window,
            late_values=self._delays,
            key_tokens=self._key_tokens,
            exact_buckets=self._n_buckets,
        )

    def weight_specs(self, width: int) -> Specs:
        longest, inner = max(self._delays), self._n_heads * self._d_head
        specs, std = self._specs(width, "kv"), self._options.out_std(2 * inner, self._out_scale)
        specs |= dense_specs("out", 2 * inner, width, std, self._options.bias, INTO_STREAM)
        return specs | {
            "kv_filters": Spec((2 * longest, 2 * inner), 0.5, 0.5, role="vector", axes=(None, "hidden")),
            "out_filters": Spec((longest, inner), 0.5, 1.0, role="vector", axes=(None, "hidden")),
        }

    def _filtered(self, x: Array, filters: Array, context: Context, history: Array | None) -> Array:
        """A short convolution of x [batch, time, channels]. A head with a shorter delay uses fewer of the taps."""
        parts, end = [], 0
        delays = self._delays * (x.shape[2] // (self._n_heads * self._d_head))
        for delay, heads in itertools.groupby(delays):
            own = slice(end, end := end + len(list(heads)) * self._d_head)
            taps = delay * len(filters) // max(delays)
            before = None if history is None else history[:, len(filters) - taps :, own]
            scaled = filters[-taps:, own] * taps**-0.5
            parts.append(unfused(_convolution(unfused(x[..., own]), scaled, context.positions, before)))
        return jnp.concatenate(parts, -1)

    def _values(
        self, weights: Weights, x: Array, context: Context, history: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """`Entries.values`, the features that their gates sum, and what each token alone adds to both."""
        alone = dense(weights, "kv", norm(weights, "norm", x, self._options.norm_eps), context).astype(jnp.float32)
        k, v = self._heads("kv", self._filtered(alone, weights["kv_filters"], context, history))
        logits = k.sum(-1) * (self._scale or self._d_head**-0.5)
        if context.seed is not None:
            logits += lsh_late.margins(context.seed, context.starts, self._n_heads)
        gates = lsh_late.gates(logits)
        gates = jnp.where(context.positions[:, None] >= np.array(self._delays)[:, None], gates, 0)
        return jnp.concatenate([v, gates[..., None]], -1), k, alone

    def _output(
        self, weights: Weights, heads: Array, near: Array, context: Context, history: Array | None = None
    ) -> tuple[Array, Array]:
        """The update, and what each token alone found. Without the filter, a model is slow to learn to use that."""
        found = heads.swapaxes(1, 2).reshape(len(heads), heads.shape[2], -1)
        (passed_on,) = self._heads("v", self._filtered(found, weights["out_filters"], context, history))
        return self._finish(weights, jnp.concatenate([passed_on, near], axis=1), context), found

    def _codes(self, context: Context, earlier: Array | None = None) -> tuple[Array, Array, Array]:
        """Those of the entries and of the queries, and the tokens that they hash, from the `earlier` ones on."""
        if context.tokens is None:
            raise UserError("LSHBlock.late_values hashes token ids, which only a Reloom model gives it. Use Decoder.")
        if earlier is None:
            earlier = jnp.zeros((len(context.tokens), self._reach), jnp.int32)
        tokens = jnp.concatenate([earlier, context.tokens], axis=1, dtype=jnp.int32)
        codes, asked = (
            lsh_late.phrase_codes(tokens, context.positions, self._key_tokens, lags)
            for lags in (self._delays, (0,) * self._n_heads)
        )
        return codes, asked, tokens

    def _attend(self, entries: Entries, asked: Array, links: Array, starts: Array) -> Array:
        links = lsh_late.to_longest_match(
            entries.nodes, asked, links, starts, lengths=self._key_tokens, delays=self._delays, window=self._window
        )
        return lsh_late.attend(entries, asked, links, starts, window=self._window)

    def routed_update(self, weights: Weights, x: Array, context: Context, route: Route = None) -> tuple[Array, Route]:
        values, near, _ = self._values(weights, x, context)
        codes, asked, _ = self._codes(context)
        route = route or lsh_late.plan_links(values, codes, asked, n_buckets=self._n_buckets)
        entries = Entries.of(values, codes, route[0])
        heads = self._attend(entries, asked, route[1], context.starts)
        return self._output(weights, heads, near, context)[0], route

    def update(self, weights: Weights, x: Array, context: Context) -> Array:
        return self.routed_update(weights, x, context)[0]

    def prefill(
        self, weights: Weights, x: Array, context: Context, lengths: Array, capacity: int
    ) -> tuple[Array, Cache]:
        empty = LateCache.empty((len(x), self._n_heads, capacity, self._d_head), self._n_buckets)
        return self.extend(weights, x, context, (empty, None, None, None), lengths)

    def decode(self, weights: Weights, x: Array, context: Context, cache: Cache) -> tuple[Array, Cache]:
        return self.extend(weights, x, context, cache, jnp.ones_like(context.positions[:, 0]))

    def extendable_span(self, capacity: int) -> int:
        return int(type(self) is LateLSHAttention)  # Each token overwrites a link. A subclass may attend its own way.

    def extend(self, weights: Weights, x: Array, context: Context, cache: Cache, lengths: Array) -> tuple[Array, Cache]:
        lists, earlier, earlier_alone, earlier_found = cache
        values, near, alone = self._values(weights, x, context, earlier_alone)
        codes, asked, tokens = self._codes(context, earlier)
        lists, links = lsh_late.append(lists, values, codes, asked, context.positions[:, 0], lengths)
        heads = self._attend(lists.entries, asked, links, jnp.zeros_like(context.positions))
        update, found = self._output(weights, heads, near, context, earlier_found)
        return update, (
            lists,
            jnp.take_along_axis(tokens, lengths[:, None] + jnp.arange(self._reach), axis=1),
            next_history(alone, lengths, len(weights["kv_filters"]), earlier_alone),
            next_history(found, lengths, len(weights["out_filters"]), earlier_found),
        )

    def _keys_seen(self, length: int) -> int:
        return min(length // 2, self._window)
