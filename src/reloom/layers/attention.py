"""Attention branches with separate queries and keys: full, local, bidirectional and cross."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from reloom.checks import require_positive
from reloom.config.model import AttentionConfig, Variant
from reloom.config.options import BlockOptions
from reloom.errors import UserError
from reloom.kernels import cached_attention as cached
from reloom.kernels.attention import attention
from reloom.kernels.branching import branching_attention
from reloom.kernels.long_sequences import InPlace, Windowed, map_if_long
from reloom.layers.base import Context, Specs, Weights, dense, dense_specs, norm, norm_specs
from reloom.layers.block import Branch, Cache
from reloom.layers.positions import rotate
from reloom.layers.specs import INTO_STREAM


def _merged(heads: Array) -> Array:
    return heads.swapaxes(1, 2).reshape(heads.shape[0], heads.shape[2], -1)


class HeadedBranch(Branch):
    """The norm, the heads and the output projection that all attention shares. Heads are [batch, heads, time, d]."""

    has_cache = True
    _type: Any

    def __init__(
        self,
        n_heads: int,
        d_head: int,
        dropout: float = 0.0,
        options: BlockOptions | None = None,
        out_scale: float = 1.0,
        mode: str = "train",
        *,
        n_kv_heads: int | None = None,
        scale: float | None = None,
        qkv_bias: bool | None = None,
        variant: Variant | None = None,
    ) -> None:
        super().__init__(mode)
        require_positive("sizes", n_heads=n_heads, d_head=d_head)
        if n_kv_heads is not None and (n_kv_heads < 1 or n_heads % n_kv_heads):
            fitting = [count for count in range(1, n_heads + 1) if n_heads % count == 0]
            raise UserError(
                f"n_kv_heads = {n_kv_heads} does not divide the {n_heads} query heads. Use one of {fitting}."
            )
        self._n_kv_heads, self._scale, self._qkv_bias = n_kv_heads, scale, qkv_bias
        self._n_heads, self._d_head = n_heads, d_head
        self._dropout = dropout
        self._options = options or BlockOptions()
        self._out_scale = out_scale
        self._variant = variant or Variant()
        self._rotated = int(d_head * self._variant.rotary_share)
        if self._options.rotary and (self._rotated % 2 or not 0 < self._rotated <= d_head):
            raise UserError(
                f"block.rotary needs an even head size, or an even part of one, not {self._rotated}. "
                "Change sizes.d_head."
            )
        scaling, pairs = self._options.rope_scaling, self._rotated // 2
        if (
            scaling
            and scaling.kind == "longrope"
            and {len(scaling.short_factors), len(scaling.long_factors)} != {pairs}
        ):
            raise UserError(f"rope_scaling needs {pairs} short_factors and long_factors, one for each rotated pair.")

    @property
    def n_heads(self) -> int:
        return self._n_heads

    @property
    def options(self) -> BlockOptions:
        return self._options

    def config(self) -> AttentionConfig:
        shared = self._n_heads, self._d_head, self._dropout, self._options, self._out_scale
        variant = None if self._variant == Variant() else self._variant
        return AttentionConfig(self._type, *shared, self._n_kv_heads, self._scale, self._qkv_bias, variant=variant)

    def _widths(self, projection: str) -> dict[str, int]:
        """An input projection's name spells its parts, such as 'qkv'."""
        own, shared = self._n_heads * (1 + self._variant.gated), self._n_kv_heads or self._n_heads
        return {part: (own if part == "q" else shared) * self._d_head for part in projection}

    def _specs(self, width: int, *projections: str) -> Specs:
        options, inner = self._options, self._n_heads * self._d_head
        specs = norm_specs("norm", width, options.norm) if self._variant.pre_norm else {}
        for name in projections:
            bias = options.bias if self._qkv_bias is None else self._qkv_bias
            specs |= dense_specs(name, width, self._widths(name), options.init_std, bias)
        if options.qk_norm:
            is_joint = self._variant.joint_qk_norm
            specs |= norm_specs("q_norm", inner if is_joint else self._d_head, "rms")
            if "k" in "".join(projections):
                specs |= norm_specs("k_norm", self._widths("k")["k"] if is_joint else self._d_head, "rms")
        if options.post_norm:
            specs |= norm_specs("post_norm", width, options.norm)
        out_std = options.out_std(inner, self._out_scale)
        return specs | dense_specs("out", inner, width, out_std, options.bias, INTO_STREAM)

    def _project(self, weights: Weights, name: str, x: Array, context: Context) -> list[Array]:
        """Normalises `x` and projects it into sets of heads."""

        def project(weights: Weights, x: Array) -> Array:
            normed = norm(weights, "norm", x, self._options.norm_eps) if self._variant.pre_norm else x
            return dense(weights, name, normed, context)

        return self._heads(name, map_if_long(project, weights, x))

    def _heads(self, projection: str, y: Array) -> list[Array]:
        sets = jnp.split(y, list(itertools.accumulate(self._widths(projection).values()))[:-1], axis=-1)
        return [part.reshape(*y.shape[:2], -1, self._d_head).swapaxes(1, 2) for part in sets]

    def _prepare(
        self, weights: Weights, norm_name: str, heads: Array, positions: Array | None, max_len: int = 0
    ) -> Array:
        options = self._options
        if options.qk_norm and self._variant.joint_qk_norm:
            (heads,) = self._heads("v", norm(weights, norm_name, _merged(heads), options.norm_eps))
        elif options.qk_norm:
            heads = norm(weights, norm_name, heads, options.norm_eps)
        if options.rotary and positions is not None:
            return rotate(heads, positions, options.rope_base, options.rope_scaling, self._rotated, max_len)
        return heads

    def _finish(self, weights: Weights, heads: Array, context: Context, gates: Array | None = None) -> Array:
        merged = _merged(heads if gates is None else heads * jax.nn.sigmoid(gates))
        y = map_if_long(lambda w, part: dense(w, "out", part, context), weights, merged)
        if self._options.post_norm:
            y = norm(weights, "post_norm", y, self._options.norm_eps)
        if self._variant.multiplier != 1:
            y *= self._variant.multiplier
        return context.dropout(y, self._dropout)

    def _in_range(
        self, q: Array, k: Array, v: Array, first: Array, last: Array, context: Context, **mask: Any
    ) -> Array:
        seed, kernel = context.dropout_seed, context.attention_kernel
        return attention(
            q, k, v, first, last, seed, rate=self._dropout, cap=self._variant.soft_cap, kernel=kernel, **mask
        )

    def mixing_flops(self, length: int) -> int:
        return 4 * self._n_heads * self._d_head * self._keys_seen(length)

    def _keys_seen(self, length: int) -> int:
        return length // 2


class FullAttention(HeadedBranch):
    """Causal attention to every earlier token of the example. Query head h reads key head h // group."""

    _type = "full"

    def weight_specs(self, width: int) -> Specs:
        return self._specs(width, "qkv")

    def _qkv(self, weights: Weights, x: Array, context: Context) -> tuple[list[Array], Array | None]:
        """Also returns the gates of the heads' outputs, if it has any."""
        q, k, v = self._project(weights, "qkv", x, context)
        q, gates = (q[:, ::2], q[:, 1::2]) if self._variant.gated else (q, None)
        q = self._prepare(weights, "q_norm", q, context.positions, context.max_len) * (
            self._scale or self._d_head**-0.5
        )
        k = self._prepare(weights, "k_norm", k, context.positions, context.max_len)
        if (scaling := self._options.rope_scaling) and scaling.query_growth:
            q *= 1 + scaling.query_growth * jnp.log1p(context.positions // scaling.original_max_len)[:, None, :, None]
        return [heads.astype(context.dtype) for heads in (q, k, v)], gates

    def _attend(self, q: Array, k: Array, v: Array, context: Context) -> Array:
        if context.branches is not None:
            return branching_attention(q, k, v, context.positions, context.branches)
        return self._in_range(q, k, v, context.starts, context.starts + context.positions, context, causal=True)

    def _slots(self, capacity: int) -> int:
        return capacity

    def update(self, weights: Weights, x: Array, context: Context) -> Array:
        (q, k, v), gates = self._qkv(weights, x, context)
        return self._finish(weights, self._attend(q, k, v, context), context, gates)

    def prefill(
        self, weights: Weights, x: Array, context: Context, lengths: Array, capacity: int
    ) -> tuple[Array, Cache]:
        (q, k, v), gates = self._qkv(weights, x, context)
        cache = tuple(cached.fill_ring(heads, lengths, self._slots(capacity)) for heads in (k, v))
        return self._finish(weights, self._attend(q, k, v, context), context, gates), cache

    def decode(self, weights: Weights, x: Array, context: Context, cache: Cache) -> tuple[Array, Cache]:
        (q, *new), gates = self._qkv(weights, x, context)
        now = context.positions[:, 0]
        keys, values = (cached.write(old, heads, now) for old, heads in zip(cache, new, strict=True))
        groups = q.reshape(*keys.shape[:2], -1, self._d_head)  # The queries that share a key head read it together.
        heads = cached.attend_to_cache(groups, keys, values, cached.up_to(now, keys.shape[2]), self._variant.soft_cap)
        return self._finish(weights, heads.reshape(q.shape), context, gates), (keys, values)

    def extendable_span(self, capacity: int) -> int:
        return self._slots(capacity) if type(self) in (FullAttention, LocalAttention) else 0  # Others attend their way.

    def extend(self, weights: Weights, x: Array, context: Context, cache: Cache, lengths: Array) -> tuple[Array, Cache]:
        (q, *new), gates = self._qkv(weights, x, context)
        now, slots = context.positions, cache[0].shape[2]
        keys, values = extended = tuple(
            cached.extend_ring(old, heads, now[:, 0], lengths) for old, heads in zip(cache, new, strict=True)
        )
        held = cached.ring_positions(now[:, 0] + lengths, slots)
        if self._type == "local":  # The later tokens may have overwritten what the earlier ones read.
            held = jnp.concatenate([cached.ring_positions(now[:, 0], slots), now], axis=1)
            keys, values = (jnp.concatenate(both, axis=2) for both in zip(cache, new, strict=True))
        heads = cached.attend_by_position(q, keys, values, now, held, slots, self._variant.soft_cap)
        return self._finish(weights, heads, context, gates), extended


class LocalAttention(FullAttention):
    """Causal attention to the latest `window` tokens, the query's own included."""

    _type = "local"

    def __init__(self, window: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_positive("LocalBlock", window=window)
        self._window = window

    def config(self) -> AttentionConfig:
        return dataclasses.replace(super().config(), window=self._window)

    def _attend(self, q: Array, k: Array, v: Array, context: Context) -> Array:
        ranges = context.starts, context.starts + context.positions
        return self._in_range(q, k, v, *ranges, context, causal=True, window=self._window)

    def in_place(self, context: Context) -> InPlace | None:
        if self._dropout or type(self) is not LocalAttention:
            return None
        return Windowed(lambda weights, x, positions: self.update(weights, x, context.at(positions)), self._window - 1)

    def _slots(self, capacity: int) -> int:
        return min(capacity, self._window)

    def _keys_seen(self, length: int) -> int:
        return min(length // 2, self._window)


class EncoderAttention(FullAttention):
    """Attention in both directions, within the range that `context.memory` gives each token."""

    has_cache = False
    _type = "encoder"

    def _attend(self, q: Array, k: Array, v: Array, context: Context) -> Array:
        assert context.memory is not None
        return self._in_range(q, k, v, *context.memory[1:], context, causal=False)


class CrossAttention(HeadedBranch):
    """Attention from the decoder to the encoder's output."""

    _type = "cross"

    def weight_specs(self, width: int) -> Specs:
        return self._specs(width, "q", "kv")

    def _queries(self, weights: Weights, x: Array, context: Context) -> Array:
        (q,) = self._project(weights, "q", x, context)
        return (self._prepare(weights, "q_norm", q, None) * self._d_head**-0.5).astype(context.dtype)

    def _keys_and_values(self, weights: Weights, encoded: Array, context: Context) -> tuple[Array, Array]:
        k, v = self._heads("kv", dense(weights, "kv", encoded, context))
        return self._prepare(weights, "k_norm", k, None).astype(context.dtype), v.astype(context.dtype)

    def update(self, weights: Weights, x: Array, context: Context) -> Array:
        assert context.memory is not None
        encoded, first, last = context.memory
        k, v = self._keys_and_values(weights, encoded, context)
        heads = self._in_range(self._queries(weights, x, context), k, v, first, last, context, causal=False)
        return self._finish(weights, heads, context)

    def prefill(
        self, weights: Weights, x: Array, context: Context, lengths: Array, capacity: int
    ) -> tuple[Array, Cache]:
        assert context.memory is not None
        encoded, _, last = context.memory
        k, v = (
            cached.fill_ring(heads, lengths, capacity) for heads in self._keys_and_values(weights, encoded, context)
        )
        return self.update(weights, x, context), (k, v, last[:, 0])

    def decode(self, weights: Weights, x: Array, context: Context, cache: Cache) -> tuple[Array, Cache]:
        k, v, last = cache
        heads = cached.attend_to_cache(self._queries(weights, x, context), k, v, cached.up_to(last, k.shape[2]))
        return self._finish(weights, heads, context), cache
