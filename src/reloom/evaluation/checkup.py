"""What a fine-tune gained and what it cost: the training answers that it now gives, and its drift from the base.

Both come from the likeliest token after each given one. So nothing is generated, and one program serves.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from reloom.data.answers import cache_of
from reloom.data.cache import TokenCache
from reloom.data.examples import Conversation, Document, Example
from reloom.data.facts import general_questions
from reloom.data.feedback import spread
from reloom.data.mixture import Data, caches_of
from reloom.data.notes import Notes
from reloom.data.sequences import Batch, Sequences
from reloom.evaluation.loss import sequences_for
from reloom.kernels.long_sequences import compiler_options
from reloom.kernels.readout import likeliest
from reloom.kernels.target import traced_for, unrounded_matmuls
from reloom.layers.base import Context, Weights
from reloom.models.language_model import MOST_UNROLLED_ON_CPU, LanguageModel

_SAMPLE_FLOPS = 8e11  # A few seconds of a laptop.
_MOST_SEQUENCES = 64


class Checkup:
    def __init__(self, model: LanguageModel, train: Data, length: int, mesh: Mesh, dtype: DTypeLike) -> None:
        self._model, self._train, self._length, self._dtype = model, train, length, dtype
        self._template, is_deep = train.template, len(model.config.blocks) > MOST_UNROLLED_ON_CPU

        def choose(weights: Weights, batch: Batch) -> jax.Array:
            context = Context(batch.positions, dtype=dtype, looped=is_deep)
            return likeliest(model.readout(weights, batch.inputs, batch.mask, context), batch.mask)

        self._choose = jax.jit(traced_for(mesh, choose), compiler_options=compiler_options(length))

    def general_choices(self, weights: Weights) -> list[int]:
        """At each place in the answers to some general questions, on which no run trains."""
        examples: list[Example] = []
        for pair in general_questions()[1]:
            is_text = self._template.kind == "text" and not self._template.converses
            examples += [Document(" ".join(pair))] if is_text else self._template.adapt(Conversation(pair), Notes())
        with tempfile.TemporaryDirectory(prefix="reloom-") as scratch:
            sequences = self._sequences(cache_of(examples, self._template, Path(scratch), "general"))
            read = self._read(weights, sequences, range(len(sequences)))
            return [token for batch, chosen in read for token in chosen[batch.mask[0] > 0].tolist()]

    def drift(self, weights: Weights, base: Sequence[int]) -> dict[str, float]:
        """The share of the `general_choices` that differ from the base's."""
        own = self.general_choices(weights)
        return {"drift": float(np.mean(np.not_equal(own, base)))} if len(own) == len(base) else {}

    def answered(self, weights: Weights) -> dict[str, int]:
        """Of an even sample. An answer counts if each of its tokens is the likeliest, as greedy decoding needs."""
        caches, results = [cache for cache in caches_of(self._train) if cache.n_answers], list[bool]()
        affordable = min(_SAMPLE_FLOPS / (2 * self._model.n_parameters() * self._length), _MOST_SEQUENCES)
        for cache in caches:
            sequences = self._sequences(cache)
            indices = spread(len(sequences), max(1, int(affordable / len(caches))))
            for batch, chosen in self._read(weights, sequences, indices):
                is_scored, targets = batch.mask[0] > 0, batch.targets[0]
                for start, end in np.flatnonzero(np.diff(np.r_[False, is_scored, False])).reshape(-1, 2):
                    is_document = not batch.positions[0, start] and cache.n_documents
                    if targets[end - 1] in self._template.end_ids and not is_document:
                        results.append(bool((chosen == targets)[start:end].all()))
        return {"train_answered": sum(results), "train_asked": len(results)} if results else {}

    def _sequences(self, cache: TokenCache) -> Sequences:
        sequences = sequences_for(self._model, cache, self._template.tokenizer, self._length, scoring=False)
        assert isinstance(sequences, Sequences)
        return sequences

    def _read(
        self, weights: Weights, sequences: Sequences, indices: Sequence[int]
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        for index in indices:
            batch = sequences.ordered([index])
            with unrounded_matmuls(self._dtype):
                chosen = np.asarray(self._choose(weights, batch))[0]
            yield batch, chosen
