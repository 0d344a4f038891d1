"""A bidirectional encoder for the context, and a causal decoder that cross-attends to it.

Both run over the same packed sequence as any other model: the unscored tokens of an example are its context.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from reloom.config.model import ModelConfig
from reloom.layers.base import Context, Specs, Weights, norm, norm_specs
from reloom.layers.block import Cache
from reloom.layers.stack import Stack, Streams
from reloom.models.stacked import StackedModel


def _context_ends(is_context: Array, context: Context) -> Array:
    """For each token, the place of the last context token of its example."""
    length = is_context.shape[1]
    places = jnp.arange(length)
    continues = jnp.roll(is_context & (context.positions > 0), -1, axis=1)
    ends = is_context & ~continues
    ahead = jax.lax.cummin(jnp.where(ends, places, length - 1), axis=1, reverse=True)
    behind = jax.lax.cummax(jnp.where(ends, places, -1), axis=1)
    return jnp.where(is_context, ahead, jnp.maximum(behind, context.starts - 1))


class EncoderDecoderModel(StackedModel):
    has_encoder = True

    def __init__(self, config: ModelConfig, encoder: Stack, decoder: Stack, mode: str) -> None:
        super().__init__(config, decoder, mode)
        self._encoder = encoder

    def _stacks(self) -> Sequence[Stack]:
        return self._encoder, self._stack

    def weight_specs(self, width: int) -> Specs:
        return super().weight_specs(width) | norm_specs("encoder_norm", self.config.d_model, self.config.norm)

    def _encode(self, weights: Weights, tokens: Array, ends: Array, context: Context) -> tuple[Array, Array, Array]:
        context = context.within("encoder")
        x = self._embed(weights, tokens, context)
        first, last = context.starts, jnp.maximum(ends, context.starts)  # With no context, the first token serves.
        (encoded,) = self._encoder.apply(weights, x, dataclasses.replace(context, memory=(x, first, last)))
        return norm(weights, "encoder_norm", encoded, self.config.norm_eps), first, last

    def _streams(self, weights: Weights, tokens: Array, scored: Array, context: Context) -> Streams:
        self.check_length(tokens.shape[1])
        ends = _context_ends(scored == 0, context)
        # The decoder counts positions from the separator. Context tokens stay at 0, each alone.
        positions = jnp.maximum(jnp.arange(tokens.shape[1]) - ends - 1, 0)
        context = dataclasses.replace(context, positions=positions, memory=self._encode(weights, tokens, ends, context))
        return self._stack.apply(weights, self._embed(weights, tokens, context), context)

    def logits(self, weights: Weights, tokens: Array, prompt_lengths: Array | None = None) -> Array:
        if prompt_lengths is None:
            return super().logits(weights, tokens)
        context = Context.whole_rows(tokens)
        scored = context.positions >= prompt_lengths[:, None] - 1
        return self._logits(weights, self._streams(weights, tokens, scored, context), context)

    def prefill(self, weights: Weights, tokens: Array, lengths: Array, capacity: int) -> tuple[Array, Cache]:
        separators = lengths[:, None] - 1
        ends = jnp.broadcast_to(separators - 1, tokens.shape)
        encoded, first, last = self._encode(weights, tokens, ends, Context.whole_rows(tokens))
        context = Context(jnp.zeros_like(separators), memory=(encoded, first[:, :1], last[:, :1]))
        x = self._embed(weights, jnp.take_along_axis(tokens, separators, axis=1), context)
        streams, cache = self._stack.prefill(weights, x, context, jnp.ones_like(lengths), capacity)
        return self._logits(weights, streams, context)[:, 0], (cache, separators[:, 0])

    def decode(self, weights: Weights, cache: Cache, tokens: Array, positions: Array) -> tuple[Array, Cache]:
        decoder_cache, separators = cache
        logits, decoder_cache = super().decode(weights, decoder_cache, tokens, positions - separators)
        return logits, (decoder_cache, separators)
