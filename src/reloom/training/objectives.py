"""What training minimises. Only an objective knows what a batch holds."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from reloom.data.sequences import Batch
from reloom.layers.base import Context, Weights
from reloom.models.language_model import LanguageModel, Sums


class Counts(NamedTuple):
    scored: Array  # What the sums are divided by: tokens, say, or pairs of answers.
    tokens: Array  # That the model reads, without padding.


class Objective(abc.ABC):
    """A batch is any pytree of arrays. Devices and micro-batches divide it along the first axis of each.

    Since an objective gives sums, and one divisor for the whole batch, the result does not depend on that division.
    """

    @abc.abstractmethod
    def batch_shapes(self, size: int, length: int) -> Any:
        """A batch of `size` rows, with a `jax.ShapeDtypeStruct` for each array."""

    @abc.abstractmethod
    def counts(self, batch: Any) -> Counts:
        """Of a whole batch."""

    @abc.abstractmethod
    def loss(
        self, model: LanguageModel, weights: Weights, part: Any, context_at: Callable[[Array], Context], scored: Array
    ) -> tuple[Array, Sums]:
        """For some rows of a batch: the sum to minimise, divided by the whole batch's `scored`, and sums to report.

        Those are `loss` and any others. Reports have their means, as `train_NAME`. `context_at` takes positions.
        """

    def flops(self, model: LanguageModel, length: int, tokens: float, scored: float) -> float:
        """The model's FLOPs for training on batches with these counts."""
        return tokens * model.flops_per_token(length)


@dataclasses.dataclass(frozen=True)
class NextToken(Objective):
    """The cross-entropy of each scored token, given those before it."""

    label_smoothing: float = 0.0  # The reported loss never includes it.
    scored_only: bool = True  # As in `Context`.

    def batch_shapes(self, size: int, length: int) -> Batch:
        ids, mask = (jax.ShapeDtypeStruct((size, length), dtype) for dtype in (jnp.int32, jnp.float32))
        return Batch(ids, ids, ids, mask, jax.ShapeDtypeStruct((size,), jnp.int32))

    def counts(self, batch: Batch) -> Counts:
        return Counts(jnp.sum(batch.mask), jnp.sum(batch.lengths))

    def loss(
        self, model: LanguageModel, weights: Weights, part: Batch, context_at: Callable[[Array], Context], scored: Array
    ) -> tuple[Array, Sums]:
        context = dataclasses.replace(context_at(part.positions), scored_only=self.scored_only)
        # Weighting the tokens, not the result, spares a pass over every gradient.
        mean, sums = model.loss(weights, part.inputs, part.targets, part.mask / scored, context, self.label_smoothing)
        return mean, {"loss": sums["loss"] * scored}

    def flops(self, model: LanguageModel, length: int, tokens: float, scored: float) -> float:
        return super().flops(model, length, tokens, scored) - (tokens - scored) * model.head_flops_per_token()
