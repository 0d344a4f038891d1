"""Scores a model on sequences, without dropout, weighting every token alike."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from reloom.data.cache import TokenCache
from reloom.data.mixture import Data, MixedCache, Mixture, Stream, sources_of
from reloom.data.sequences import Batch, Sequences
from reloom.data.tokenizer import Tokenizer
from reloom.kernels.long_sequences import compiler_options
from reloom.layers.base import Context, Weights
from reloom.models.language_model import LanguageModel
from reloom.parallel import sharding
from reloom.parallel.mesh import batch_shards


def sequences_for(model: LanguageModel, data: Data, tokenizer: Tokenizer, length: int, scoring: bool) -> Stream:
    """Rows in the form that `model` needs. For scoring, no token of a response is cut."""

    def of(cache: TokenCache) -> Sequences:
        return Sequences(
            cache, tokenizer, length, packed=model.packs, text_as_pairs=model.has_encoder, keep_overflow=scoring
        )

    return Mixture(data, of) if isinstance(data, MixedCache) else of(data)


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


@dataclasses.dataclass(frozen=True)
class MixedScore(Score):
    """The counts are totals. The figures are means over the sources, by their shares."""

    sources: dict[str, Score]
    shares: Sequence[float]

    @classmethod
    def of(cls, sources: dict[str, Score], shares: Sequence[float]) -> "MixedScore":
        loss, correct, tokens, n_bytes = map(sum, zip(*map(dataclasses.astuple, sources.values()), strict=True))
        return cls(loss, correct, tokens, n_bytes, sources, shares)

    @property
    def loss(self) -> float:
        return self._mean("loss")

    @property
    def accuracy(self) -> float:
        return self._mean("accuracy")

    @property
    def bits_per_byte(self) -> float:
        return self._mean("bits_per_byte")

    def _mean(self, figure: str) -> float:
        scores = self.sources.values()
        return sum(share * getattr(score, figure) for score, share in zip(scores, self.shares, strict=True))


def losses_by_source(score: Score, prefix: str) -> dict[str, float]:
    return {f"{prefix}/{name}": s.loss for name, s in score.sources.items()} if isinstance(score, MixedScore) else {}


class Evaluator:
    def __init__(
        self,
        model: LanguageModel,
        sequences: Stream,
        mesh: Mesh,
        batch_size: int,
        most: int | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        """Of each source it scores `most` sequences at most, evenly spread, and the same ones each time."""
        self._sequences, self._mesh, self._most = sequences, mesh, most
        shards = batch_shards(mesh)
        count = max(len(self._indices(source)) for source in sources_of(sequences).values())
        self._batch_size = -(-min(batch_size, count) // shards) * shards

        def sums(weights: Weights, batch: Batch, n_bytes: jax.Array) -> tuple[jax.Array, ...]:
            context = Context(batch.positions, dtype=dtype, shards=shards, streamlined=model.config.streamlined)
            _, totals = model.loss(weights, batch.inputs, batch.targets, batch.mask, context)
            return totals["loss"], totals["correct"], jnp.sum(batch.mask > 0), jnp.sum(n_bytes)

        self._sums = jax.jit(
            sums, out_shardings=sharding.replicated(mesh), compiler_options=compiler_options(sequences.length)
        )

    def score(self, weights: Weights) -> Score:
        if not isinstance(self._sequences, Mixture):
            return self._score(weights, self._sequences)
        scores = {name: self._score(weights, source) for name, source in self._sequences.sources.items()}
        return MixedScore.of(scores, list(map(float, self._sequences.shares)))

    def _indices(self, sequences: Sequences) -> np.ndarray:
        count = min(len(sequences), self._most or len(sequences))
        return np.arange(count) * len(sequences) // count

    def _score(self, weights: Weights, sequences: Sequences) -> Score:
        indices, size = self._indices(sequences), self._batch_size
        starts = range(0, len(indices), size)
        parts = [self._sums(weights, *self._batch(sequences, indices[start : start + size])) for start in starts]
        loss, correct, tokens, n_bytes = np.sum(np.array(jax.device_get(parts), np.float64), axis=0)
        return Score(float(loss), int(correct), int(tokens), int(n_bytes))

    def _batch(self, sequences: Sequences, indices: np.ndarray) -> tuple[Batch, jax.Array]:
        padded = [*indices, *[len(sequences)] * (self._batch_size - len(indices))]

        def read(first: int, count: int) -> tuple[Batch, np.ndarray]:
            batch = sequences.ordered(padded[first : first + count])
            return batch, np.array([sequences.scored_bytes(batch), *[0] * (count - 1)], np.int32)

        return sharding.shard_batch(read, self._batch_size, self._mesh)
