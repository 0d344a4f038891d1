"""Scores a model on sequences, without dropout, weighting every token alike."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from reloom.data.cache import TokenCache
from reloom.data.sequences import Batch, Sequences
from reloom.data.tokenizer import Tokenizer
from reloom.kernels.long_sequences import compiler_options
from reloom.layers.base import Context, Weights
from reloom.models.language_model import LanguageModel
from reloom.parallel import sharding
from reloom.parallel.mesh import batch_shards


def sequences_for(
    model: LanguageModel, cache: TokenCache, tokenizer: Tokenizer, length: int, scoring: bool
) -> Sequences:
    """Rows in the form that `model` needs. For scoring, no token of a response is cut."""
    return Sequences(
        cache, tokenizer, length, packed=model.packs, text_as_pairs=model.has_encoder, keep_overflow=scoring
    )


@dataclasses.dataclass(frozen=True)
class Score:
    total_loss: float
    correct: int
    tokens: int
    bytes: int

    @property
    def loss(self) -> float:
        return self.total_loss / max(1, self.tokens)

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    @property
    def accuracy(self) -> float:
        return self.correct / max(1, self.tokens)

    @property
    def bits_per_byte(self) -> float:
        return self.total_loss / math.log(2) / max(1, self.bytes)


class Evaluator:
    def __init__(
        self,
        model: LanguageModel,
        sequences: Sequences,
        mesh: Mesh,
        batch_size: int,
        most: int | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        """Of more than `most` sequences it scores that many, evenly spread, and the same ones each time."""
        self._sequences, self._mesh = sequences, mesh
        shards = batch_shards(mesh)
        count = min(len(sequences), most or len(sequences))
        self._indices = np.arange(count) * len(sequences) // count
        self._batch_size = -(-min(batch_size, count) // shards) * shards

        def sums(weights: Weights, batch: Batch, n_bytes: jax.Array) -> tuple[jax.Array, ...]:
            context = Context(batch.positions, dtype=dtype, shards=shards, streamlined=model.config.streamlined)
            _, totals = model.loss(weights, batch.inputs, batch.targets, batch.mask, context)
            return totals["loss"], totals["correct"], jnp.sum(batch.mask > 0), jnp.sum(n_bytes)

        self._sums = jax.jit(
            sums, out_shardings=sharding.replicated(mesh), compiler_options=compiler_options(sequences.length)
        )

    def score(self, weights: Weights) -> Score:
        starts = range(0, len(self._indices), self._batch_size)
        parts = [self._sums(weights, *self._batch(self._indices[start : start + self._batch_size])) for start in starts]
        loss, correct, tokens, n_bytes = np.sum(np.array(jax.device_get(parts), np.float64), axis=0)
        return Score(float(loss), int(correct), int(tokens), int(n_bytes))

    def _batch(self, indices: np.ndarray) -> tuple[Batch, jax.Array]:
        padded = [*indices, *[len(self._sequences)] * (self._batch_size - len(indices))]

        def read(first: int, count: int) -> tuple[Batch, np.ndarray]:
            batch = self._sequences.ordered(padded[first : first + count])
            return batch, np.array([self._sequences.scored_bytes(batch), *[0] * (count - 1)], np.int32)

        return sharding.shard_batch(read, self._batch_size, self._mesh)
