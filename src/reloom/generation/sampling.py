"""From logits to the next token. Every setting is an array with an entry a row, so none of them recompiles."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from reloom.generation.settings import MOST_LOGPROBS, Sampling
from reloom.kernels.dropout import mix

Rows = TypeVar("Rows")
_SMALLEST, _LARGEST = 1e-12, 1e12  # Settings are held between these, so that float32 logits stay finite.


class SamplingParams(NamedTuple):
    """How one row samples; stacked, how each row of a batch does."""

    temperature: Any
    top_k: Any
    top_p: Any
    repetition_penalty: Any
    min_tokens: Any
    key: Any  # The seed, as two 32-bit words.
    written: Any  # How many tokens the row has written.
    seen: Any  # For each id, whether it is in the prompt or has been written.

    @classmethod
    def of(cls, sampling: Sampling, seed: int, written: int, seen: np.ndarray) -> "SamplingParams":
        return cls(
            np.float32(sampling.temperature and _bounded(sampling.temperature)),
            np.int32(sampling.top_k),
            np.float32(_bounded(sampling.top_p)),
            np.float32(_bounded(sampling.repetition_penalty)),
            np.int32(sampling.max_tokens if sampling.ignore_eos else sampling.min_tokens),
            np.array(divmod(int(seed), 2**32), np.uint32),
            np.int32(written),
            seen,
        )

    def after(self, tokens: Array) -> "SamplingParams":
        chosen = jnp.arange(self.seen.shape[1]) == tokens[:, None]
        return self._replace(written=self.written + 1, seen=self.seen | chosen)


class Adjustments(NamedTuple):
    """The settings of a row that an exported model lacks."""

    bias: Any  # For each id, what is added to its logit before the repetition penalty. -inf where a constraint bans it.
    counts: Any  # And how often it has been written.
    presence_penalty: Any
    frequency_penalty: Any
    min_p: Any
    wants_logprobs: Any

    @classmethod
    def of(cls, sampling: Sampling, written: Sequence[int], vocab_size: int) -> "Adjustments":
        bias, counts = np.zeros((2, vocab_size), np.float32)
        bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        np.add.at(counts, np.array(written, int), 1)
        settings = [sampling.presence_penalty], [sampling.frequency_penalty], [sampling.min_p]
        presence, frequency, min_p = np.array(settings, np.float32)
        return cls(bias, counts, presence, frequency, min_p, sampling.logprobs is not None)

    def after(self, tokens: Array) -> "Adjustments":
        return self._replace(counts=self.counts.at[jnp.arange(len(tokens)), tokens].add(1))


class Ranking(NamedTuple):
    """For each place in a text, its token and then the likeliest ones."""

    ids: Any
    logprobs: Any


def stack(rows: Sequence[Rows]) -> Rows:
    return jax.tree.map(lambda *each: np.array(each), *rows)


def rank(logits: Array, tokens: Array) -> Ranking:
    """Of equal logits, the lower id comes first."""
    ids = jnp.concatenate([tokens[:, None], jax.lax.top_k(logits, min(MOST_LOGPROBS, logits.shape[1]))[1]], axis=1)
    return Ranking(ids, jnp.take_along_axis(jax.nn.log_softmax(logits), ids, axis=1))


def allowed_only(logits: Array, bias: Array) -> Array:
    """So that the probabilities of a constrained answer are among the tokens that were allowed."""
    return jnp.where(bias == -jnp.inf, -jnp.inf, logits)


def _bounded(setting: float) -> float:
    return min(max(setting, _SMALLEST), _LARGEST)


def choose(
    logits: Array, params: SamplingParams, banned: Array, ends: Sequence[int], adjustments: Adjustments | None = None
) -> Array:
    """The next token of each row of `logits` [batch, vocabulary]. `banned` marks the ids that are never written."""
    if adjustments is None:
        logits = restrict(logits, params, banned, ends)
    else:
        bias, counts, presence, frequency = adjustments[:4]
        logits = restrict(logits + bias, params, banned, ends) - (presence * (counts > 0) + frequency * counts)
    draws = params.temperature > 0

    def perturbed() -> Array:
        divisor = jnp.where(draws, params.temperature, 1)[:, None]
        kept = truncate((logits - logits.max(-1, keepdims=True)) / divisor, params.top_k, params.top_p)
        if adjustments is not None:
            kept = jnp.where(kept >= jnp.log(adjustments.min_p), kept, -jnp.inf)
        return jnp.where(draws[:, None], kept + _gumbel_noise(params), logits)

    return _first_largest(jax.lax.cond(draws.any(), perturbed, lambda: logits))


def restrict(logits: Array, params: SamplingParams, banned: Array, ends: Sequence[int]) -> Array:
    """Applies the bans and the repetition penalty."""
    is_end = is_among(jnp.arange(logits.shape[1]), ends)
    penalty = params.repetition_penalty[:, None]
    logits = jnp.where(params.seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    return jnp.where(banned | (is_end & (params.written < params.min_tokens)[:, None]), -jnp.inf, logits)


def is_among(tokens: Array, ids: Sequence[int]) -> Array:
    return functools.reduce(jnp.logical_or, (tokens == token for token in ids))


def truncate(logits: Array, top_k: Array, top_p: Array) -> Array:
    """Top-k, then top-p: what they drop becomes -inf. Of equal logits, the lower id comes first."""
    logits = _keep_leading(logits, jnp.ones_like(logits), top_k.astype(jnp.float32), top_k > 0)
    return _keep_leading(logits, jax.nn.softmax(logits), top_p, top_p < 1)


def _keep_leading(logits: Array, mass: Array, budget: Array, applies: Array) -> Array:
    """Keeps each token that has less than `budget` of `mass` ahead of it, in descending order of logit.

    The last logit kept is found a bit at a time, which is many times faster than sorting the vocabulary.
    """

    def cut() -> Array:
        ranks = _ordered_bits(logits)

        def try_bit(index: Array, boundary: Array) -> Array:
            higher = boundary | (jnp.uint32(2**31) >> index.astype(jnp.uint32))
            return jnp.where(jnp.sum(mass * (ranks >= higher[:, None]), -1) >= budget, higher, boundary)

        boundary = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros(budget.shape, jnp.uint32))[:, None]
        above, tied = ranks > boundary, ranks == boundary
        ahead = jnp.sum(mass * above, -1, keepdims=True) + mass * (jnp.cumsum(tied, -1) - 1)
        return jnp.where(above | (tied & (ahead < budget[:, None])) | ~applies[:, None], logits, -jnp.inf)

    return jax.lax.cond(applies.any(), cut, lambda: logits)


def _ordered_bits(x: Array) -> Array:
    """Unsigned integers in the same order as the floats."""
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    return jnp.where(x < 0, ~bits, bits | jnp.uint32(2**31))


def _gumbel_noise(params: SamplingParams) -> Array:
    """It depends on a row's seed and position alone, never on its neighbours.

    One number a row is drawn, and hashed with each id: a draw for each id would take an eighth of a batch's time.
    """

    def of_row(words: Array, written: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), written)
        bits = mix(jax.random.bits(key, dtype=jnp.uint32), jnp.arange(params.seen.shape[1], dtype=jnp.uint32))
        return -jnp.log(-jnp.log(((bits >> 9).astype(jnp.float32) + 0.5) / 2**23))

    return jax.vmap(of_row)(params.key, params.written)


def _first_largest(x: Array) -> Array:
    """`argmax` as two plain reductions, which a CPU vectorises."""
    ids = jnp.arange(x.shape[1], dtype=jnp.float32)
    return jnp.where(x == x.max(-1, keepdims=True), ids, ids[-1]).min(-1).astype(jnp.int32)
