"""A bidirectional encoder for the context, and a causal decoder that cross-attends to it.

Both run over the same packed row as any other model: the unscored tokens of an example are its context.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from reloom.checks import require_positive, require_share
from reloom.layers import Block, FeedForward, FullAttention
from reloom.layers.attention import CrossAttention, EncoderAttention
from reloom.layers.base import Context, Specs, Weights, norm, norm_specs
from reloom.layers.block import Cache
from reloom.layers.stack import Stack, Streams
from reloom.models.blocks import gpt2_options, head_size
from reloom.models.decoder import learned_unless_rotary
from reloom.models.stacked import StackedModel
from reloom.registry import configurable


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

    def __init__(self, encoder: Stack, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._encoder = encoder

    def _stacks(self) -> Sequence[Stack]:
        return self._encoder, self._stack

    def weight_specs(self, width: int) -> Specs:
        return super().weight_specs(width) | norm_specs("encoder_norm", self._d_model, self._norm_kind)

    def _encode(self, weights: Weights, tokens: Array, ends: Array, context: Context) -> tuple[Array, Array, Array]:
        context = context.within("encoder")
        x = self._embed(weights, tokens, context)
        first, last = context.starts, jnp.maximum(ends, context.starts)  # With no context, the first token serves.
        (encoded,) = self._encoder.apply(weights, x, dataclasses.replace(context, memory=(x, first, last)))
        return norm(weights, "encoder_norm", encoded), first, last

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


@configurable
def EncoderDecoder(
    vocab_size: int,
    n_encoder_layers: int | None = None,
    max_len: int = 1024,
    d_model: int = 256,
    n_layers: int = 4,
    n_heads: int = 4,
    d_head: int | None = None,
    d_ff: int | None = None,
    dropout: float = 0.0,
    mode: str = "train",
) -> EncoderDecoderModel:
    """`n_layers` is the decoder's depth, and by default the encoder's too."""
    require_positive("EncoderDecoder", n_encoder_layers=n_encoder_layers, n_layers=n_layers)
    require_share("sizes.dropout", dropout)
    options = gpt2_options()
    shared = (dropout, options, (2 * n_layers) ** -0.5, mode)
    heads = (n_heads, head_size(d_model, n_heads, d_head))

    def block(name: str, **attention: Any) -> Block:
        branches = {key: kind(*heads, *shared) for key, kind in attention.items()}
        return Block(name, mode, **branches, mlp=FeedForward(d_ff or 4 * d_model, *shared))

    encoder = [block("EncoderBlock", mixer=EncoderAttention) for _ in range(n_encoder_layers or n_layers)]
    decoder = [block("DecoderBlock", mixer=FullAttention, cross=CrossAttention) for _ in range(n_layers)]
    return EncoderDecoderModel(
        Stack("encoder", encoder),
        Stack("blocks", decoder),
        learned_unless_rotary(max_len),
        vocab_size=vocab_size,
        max_len=max_len,
        d_model=d_model,
        dropout=dropout,
        tied_head=True,
        embedding_std=0.02,
        norm_kind=options.norm,
        mode=mode,
        name="EncoderDecoder",
    )
