"""Embed, a stack of blocks, a final norm and a head: the shape of every Reloom model."""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from reloom.config.model import ModelConfig
from reloom.kernels import chunks
from reloom.kernels.cross_entropy import cross_entropy
from reloom.kernels.dense import matmul_with_table
from reloom.kernels.portable_attention import soft_capped
from reloom.kernels.readout import SMALL_CHUNK_TOKENS, Readout, has_scored, scored_first
from reloom.layers.base import Context, NamedLayer, Weights, norm, norm_specs, prefixed, scope
from reloom.layers.block import Cache
from reloom.layers.positions import AxialPositions, LearnedPositions
from reloom.layers.rounding import Rounded
from reloom.layers.specs import Spec, Specs
from reloom.layers.stack import Stack, Streams
from reloom.layers.stock import StockBranch
from reloom.layers.weights import Kernel, project
from reloom.models.language_model import MOST_UNROLLED_ON_CPU, LanguageModel, Sums

_VOCAB_MULTIPLE = 128
_LOSS_CHUNK_TOKENS = 1024


def _position_tables(config: ModelConfig) -> NamedLayer | None:
    if config.positions == "axial":
        return AxialPositions(config.max_len, config.embedding_std, config.axial_shape, config.axial_depths)
    return LearnedPositions(config.max_len, config.embedding_std) if config.positions == "learned" else None


class StackedModel(LanguageModel):
    def __init__(self, config: ModelConfig, stack: Stack, mode: str) -> None:
        positions = _position_tables(config)
        parts = (*filter(None, [positions]), *stack.blocks)
        super().__init__(config.vocab_size, config.max_len, mode, parts, config.name)
        self._config, self._stack, self._positions = config, stack, positions
        self._is_looped = False

    @property
    def config(self) -> ModelConfig:
        return self._config

    @property
    def stack(self) -> Stack:
        return self._stack

    @property
    def has_cache(self) -> bool:  # type: ignore[override]
        return all(branch.has_cache for branch in self._stack.branches.values())

    @property
    def packs(self) -> bool:  # type: ignore[override]
        return all(branch.packs for branch in self._stack.branches.values())

    def _stacks(self) -> Sequence[Stack]:
        return (self._stack,)

    def why_not_longer(self) -> str | None:
        if any("position" in (spec.axes or ()) for spec in self.specs().values()):
            return "its position table has no entries beyond them"
        is_stock = any(isinstance(branch, StockBranch) for branch in self._stack.branches.values())
        return super().why_not_longer() if is_stock else None

    @property
    def n_swapped(self) -> int:
        return sum(stack.n_swapped for stack in self._stacks())

    def repeated_branches(self) -> list[list[str]]:
        return [turns for stack in self._stacks() for turns in stack.repeated]

    def stackable(self) -> dict[str, list[str]]:
        specs = self.specs()
        return {
            f"{turns[0]}.{key}": [f"{name}.{key}" for name in turns]
            for turns in self.repeated_branches()
            for key in scope(specs, turns[0])
        }

    def weight_specs(self, width: int) -> Specs:
        padded = -(-self.vocab_size // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE
        features = self._config.d_model * self._stack.n_streams
        specs = {
            "tokens.embedding": Spec(
                (padded, self._config.d_model), self._config.embedding_std, role="embedding", axes=("vocab", "embed")
            )
        }
        if self._positions:
            specs |= prefixed("positions", self._positions.weight_specs(self._config.d_model))
        for stack in self._stacks():
            specs |= stack.weight_specs(self._config.d_model)
        if not self._config.tied_head:
            specs["head.kernel"] = Spec((features, padded), 0.02, role="head", axes=("embed", "vocab"))
        return specs | norm_specs("final_norm", features, self._config.norm)

    def flops_per_token(self, length: int) -> int:
        shapes = self.weight_shapes()
        used = [name for name in shapes if len(shapes[name].shape) > 1 and not name.endswith("embedding")]
        in_matmuls = sum(math.prod(shapes[name].shape) for name in used + ["tokens.embedding"] * self._config.tied_head)
        mixing = sum(branch.mixing_flops(length) for stack in self._stacks() for branch in stack.branches.values())
        return 6 * in_matmuls + 3 * mixing

    def head_flops_per_token(self) -> int:
        head = "tokens.embedding" if self._config.tied_head else "head.kernel"
        return 6 * math.prod(self.weight_shapes()[head].shape)

    def _embed(self, weights: Weights, tokens: Array, context: Context) -> Array:
        table = weights["tokens.embedding"]
        x = (table if isinstance(table, Kernel) else jnp.asarray(table))[tokens].astype(jnp.float32)
        if self._config.embedding_scale != 1:
            x *= self._config.embedding_scale
        if self._positions:
            x = self._positions.apply(scope(weights, "positions"), x, context)
        return context.dropout(x, self._config.dropout)

    def _reading(self, tokens: Array, context: Context) -> Context:
        return dataclasses.replace(context, tokens=tokens, max_len=max(self.max_len, self._config.max_len))

    def _streams(self, weights: Weights, tokens: Array, scored: Array, context: Context) -> Streams:
        self.check_length(tokens.shape[1])
        context = self._reading(tokens, context)
        return self._stack.apply(weights, self._embed(weights, tokens, context), context)

    def _head_weights(self, weights: Weights, dtype: DTypeLike | None = None) -> Weights:
        """Given the `dtype` of many tokens' matmuls, a frozen embedding is widened once and never transposed."""
        table: Any = weights["tokens.embedding"]
        if dtype and not isinstance(table, Kernel) and table.dtype == jnp.bfloat16:
            table = Rounded(table.astype(dtype), None, None, jnp.dtype(dtype), is_table=True)
        kernel = table.T if self._config.tied_head else weights["head.kernel"]
        return {"kernel": kernel, **prefixed("norm", scope(weights, "final_norm"))}

    def _padded_logits(self, head: Weights, streams: Streams, dtype: DTypeLike) -> Array:
        features = norm(head, "norm", jnp.concatenate(streams, axis=-1), self._config.norm_eps)
        if self._config.tied_head and len(streams) > 1:  # The embedding is one stream wide, so it reads their mean.
            features = features.reshape(*features.shape[:-1], len(streams), -1).mean(-2)
        if self._config.logit_divisor != 1:
            features /= self._config.logit_divisor
        if self._config.tied_head and features.shape[1] == 1 and not isinstance(head["kernel"], Kernel):
            logits = matmul_with_table(features, head["kernel"].T, dtype)
        else:
            logits = project(features, head["kernel"], dtype)
        return soft_capped(logits, self._config.logit_cap)

    def _logits(self, weights: Weights, streams: Streams, context: Context) -> Array:
        return self._padded_logits(self._head_weights(weights), streams, context.dtype)[..., : self.vocab_size]

    def apply(self, weights: Weights, x: Array, context: Context) -> Array:
        return self._logits(weights, self._streams(weights, x, jnp.ones(x.shape), context), context)

    def _chunk_loss(
        self, head: Weights, streams: Streams, labels: tuple[Array, Array], context: Context, smoothing: float
    ) -> tuple[Array, Sums]:
        return cross_entropy(self._padded_logits(head, streams, context.dtype), *labels, self.vocab_size, smoothing)

    def loss(
        self, weights: Weights, tokens: Array, targets: Array, mask: Array, context: Context, smoothing: float = 0.0
    ) -> tuple[Array, Sums]:
        dtype, chunk_loss = context.dtype, functools.partial(self._chunk_loss, context=context, smoothing=smoothing)
        streams, labels = self._streams(weights, tokens, mask, context), (targets, mask)
        head = self._head_weights(weights, dtype)
        is_fixed = context.seed is None or isinstance(head["kernel"], Rounded)
        size, wanted = SMALL_CHUNK_TOKENS if is_fixed else _LOSS_CHUNK_TOKENS, None
        if context.scored_only:
            streams, labels = scored_first((streams, labels), mask, context.shards)
            size, wanted = SMALL_CHUNK_TOKENS, has_scored
        batch, length = labels[0].shape
        count = chunks.chunk_count(batch, length, size * context.shards)
        return chunks.sum_chunks(chunk_loss, count, wanted, head, streams, labels)

    def readout(self, weights: Weights, tokens: Array, mask: Array, context: Context) -> Readout:
        head, streams = self._head_weights(weights, context.dtype), self._streams(weights, tokens, mask, context)
        return Readout(functools.partial(self._padded_logits, dtype=context.dtype), head, streams, self.vocab_size)

    def looped(self) -> "StackedModel":
        if len(self._config.blocks) <= MOST_UNROLLED_ON_CPU:
            return self
        model = copy.copy(self)
        model._is_looped = True
        return model

    def prefill(self, weights: Weights, tokens: Array, lengths: Array, capacity: int) -> tuple[Array, Cache]:
        context = self._reading(tokens, dataclasses.replace(Context.whole_rows(tokens), looped=self._is_looped))
        streams, cache = self._stack.prefill(weights, self._embed(weights, tokens, context), context, lengths, capacity)
        last = tuple(jnp.take_along_axis(stream, lengths[:, None, None] - 1, axis=1) for stream in streams)
        return self._logits(weights, last, context)[:, 0], cache

    def decode(self, weights: Weights, cache: Cache, tokens: Array, positions: Array) -> tuple[Array, Cache]:
        context = self._reading(tokens[:, None], Context(positions[:, None], looped=self._is_looped))
        streams, cache = self._stack.decode(weights, self._embed(weights, tokens[:, None], context), context, cache)
        return self._logits(weights, streams, context)[:, 0], cache

    def extendable_span(self) -> int:
        return min((branch.extendable_span(self.max_len) for branch in self._stack.branches.values()), default=0)

    def extend(
        self, weights: Weights, cache: Cache, tokens: Array, starts: Array, lengths: Array, every: bool
    ) -> tuple[Array, Cache]:
        context = self._reading(tokens, Context(starts[:, None] + jnp.arange(tokens.shape[1])))
        streams, cache = self._stack.extend(weights, self._embed(weights, tokens, context), context, cache, lengths)
        if not every:
            streams = tuple(jnp.take_along_axis(stream, lengths[:, None, None] - 1, axis=1) for stream in streams)
        return self._logits(weights, streams, context), cache
