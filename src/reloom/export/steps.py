"""Prefill and decode for one sequence. A model without a cache keeps its tokens, and reads them all again."""

import jax.numpy as jnp
from jax import Array

from reloom.layers.base import Weights
from reloom.layers.block import Cache
from reloom.models.language_model import LanguageModel

PLATFORMS = ("cpu", "cuda", "tpu")
_NARROWEST = 64


def widths(model: LanguageModel) -> list[int]:
    """Compiled shapes are fixed, so a prompt is padded to the first of these that holds it."""
    narrower = (_NARROWEST * 4**power for power in range(model.max_len.bit_length()))
    return [*(width for width in narrower if model.has_cache and width < model.max_len), model.max_len]


def prefill(model: LanguageModel, weights: Weights, tokens: Array, lengths: Array) -> tuple[Array, Cache]:
    if model.has_cache:
        return model.prefill(weights, tokens, lengths, model.max_len)
    return model.logits(weights, tokens)[:, lengths[0] - 1], tokens


def decode(
    model: LanguageModel, weights: Weights, cache: Cache, tokens: Array, positions: Array
) -> tuple[Array, Cache]:
    if model.has_cache:
        return model.decode(weights, cache, tokens, positions)
    return prefill(model, weights, jnp.asarray(cache).at[:, positions[0]].set(tokens), positions + 1)
