"""What training minimises. Only an objective knows what a batch holds."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from reloom.config.settings import DistillConfig, DPOConfig, KTOConfig
from reloom.data.feedback import Answers, RowLayout
from reloom.data.sequences import Batch
from reloom.evaluation.preferences import answer_log_probs, as_sequences
from reloom.kernels.readout import divergence
from reloom.layers.base import Context, Weights, prefixed, scope
from reloom.layers.specs import Specs
from reloom.models.language_model import MOST_UNROLLED_ON_CPU, LanguageModel, Sums

TEACHER = "teacher"  # Before the names of its weights.


class Counts(NamedTuple):
    scored: Array  # What the sums are divided by: tokens, say, or pairs of answers.
    tokens: Array  # That the model reads, without padding.


class Objective(abc.ABC):
    """A batch is any pytree of arrays. Devices and micro-batches divide it along the first axis of each.

    Since an objective gives sums, and one divisor for the whole batch, the result does not depend on that division.
    """

    has_reference = False  # Whether the run keeps the weights that it started from.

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

    def turns(self, batch: Any) -> Array | None:
        """If it is not None, each device takes only so many of its rows, one by one, and `sums` gives the figures."""
        return None

    def sums(self, batch: Any) -> Sums:
        """Those of a whole batch that were known before the step."""
        return {}

    def constants(self) -> Specs:
        """Further weights that `loss` is given. They never train, and the run does not store them."""
        return {}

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


@dataclasses.dataclass(frozen=True)
class Distill(Objective):
    """The divergence from a teacher's prediction of each scored token. The reported loss is `NextToken`'s."""

    settings: DistillConfig
    teacher: LanguageModel
    teacher_specs: Specs

    batch_shapes, counts = NextToken.batch_shapes, NextToken.counts

    def constants(self) -> Specs:
        return prefixed(TEACHER, self.teacher_specs)

    def loss(
        self, model: LanguageModel, weights: Weights, part: Batch, context_at: Callable[[Array], Context], scored: Array
    ) -> tuple[Array, Sums]:
        mean, sums = self.summed(model, weights, part._replace(mask=part.mask / scored), context_at(part.positions))
        return mean, {name: sums[name] * scored for name in ("loss", "kl")}

    def summed(self, model: LanguageModel, weights: Weights, part: Batch, context: Context) -> tuple[Array, Sums]:
        own = {name: x for name, x in weights.items() if not name.startswith(f"{TEACHER}.")}
        fixed = dataclasses.replace(context, seed=None, looped=len(self.teacher.config.blocks) > MOST_UNROLLED_ON_CPU)
        student = model.readout(own, part.inputs, part.mask, context)
        teacher = self.teacher.readout(scope(weights, TEACHER), part.inputs, part.mask, fixed)
        return divergence(student, teacher, part.targets, part.mask, context.shards, self.settings.beta)


def _answer_shapes(size: int, layout: RowLayout) -> Answers:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), layout.batch([], 0))


class Rated(NamedTuple):
    answers: Answers
    labels: Any  # [rows, slots]: above 0 for a good answer and below for a bad one. Its size is KTO's weight.
    reference: Any  # [rows, slots]: each answer's log probability before training.
    shared: Any  # [rows], all alike. DPO: the batch's pairs for each chosen token. KTO: its reference point.


@dataclasses.dataclass(frozen=True)
class _Preference(Objective):
    """A loss of each answer's gain: its log probability, less the reference's."""

    layout: RowLayout
    has_reference = True

    def batch_shapes(self, size: int, length: int) -> Rated:
        slots, rows = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((size, self.layout.slots), (size,)))
        return Rated(_answer_shapes(size, self.layout), slots, slots, rows)


@dataclasses.dataclass(frozen=True)
class DPO(_Preference):
    """Direct preference optimisation (Rafailov et al., 2023). The reported loss leaves out the next-token term."""

    settings: DPOConfig

    def counts(self, batch: Rated) -> Counts:
        return Counts(jnp.sum(batch.labels > 0), jnp.sum(batch.answers.lengths))

    def losses(self, gains: Any, labels: Any, shared: Any) -> Array:
        return jax.nn.softplus(self.settings.beta * (gains[:, 1::2] - gains[:, ::2])) * labels[:, ::2]

    def loss(
        self, model: LanguageModel, weights: Weights, part: Rated, context_at: Callable[[Array], Context], scored: Array
    ) -> tuple[Array, Sums]:
        log_probs = answer_log_probs(model, weights, part.answers, self.layout, context_at)
        gains = log_probs - part.reference
        loss, imitation = self.losses(gains, part.labels, part.shared).sum(), -log_probs[:, ::2].sum(1) @ part.shared
        wins = jnp.sum(jnp.heaviside(gains[:, ::2] - gains[:, 1::2], 0.5) * part.labels[:, ::2])
        return (loss + self.settings.sft_weight * imitation) / scored, {"loss": loss, "preference_accuracy": wins}


@dataclasses.dataclass(frozen=True)
class KTO(_Preference):
    """Kahneman-Tversky optimisation (Ethayarajh et al., 2024): good answers should gain, and bad ones lose."""

    settings: KTOConfig

    def counts(self, batch: Rated) -> Counts:
        return Counts(jnp.sum(batch.labels != 0), jnp.sum(batch.answers.lengths))

    def losses(self, gains: Any, labels: Any, shared: Any) -> Array:
        return jax.nn.sigmoid(self.settings.beta * jnp.sign(labels) * (shared[:, None] - gains)) * jnp.abs(labels)

    def loss(
        self, model: LanguageModel, weights: Weights, part: Rated, context_at: Callable[[Array], Context], scored: Array
    ) -> tuple[Array, Sums]:
        gains = answer_log_probs(model, weights, part.answers, self.layout, context_at) - part.reference
        loss = self.losses(gains, part.labels, part.shared).sum()
        return loss / scored, {"loss": loss}


class Rewarded(NamedTuple):
    """It has a row for each answer, but they are packed into the first few. Their masks hold the advantages."""

    answers: Answers
    turns: Any  # [rows], all alike.
    sums: dict[str, Any]  # [rows]


@dataclasses.dataclass(frozen=True)
class GRPO(Objective):
    """Group relative policy optimisation (Shao et al., 2024), with no KL term and one update for each sample.

    The ratio that it clips is then always 1, which leaves a cross-entropy that is weighted by the advantages.
    """

    layout: RowLayout
    group_size: int
    max_tokens: int

    def batch_shapes(self, size: int, length: int) -> Rewarded:
        rows = size * self.group_size
        turns, figure = (jax.ShapeDtypeStruct((rows,), dtype) for dtype in (jnp.int32, jnp.float32))
        sums = dict.fromkeys(("loss", "reward", "no_signal", "truncated"), figure)
        return Rewarded(_answer_shapes(rows, self.layout), turns, sums)

    def counts(self, batch: Rewarded) -> Counts:
        return Counts(jnp.int32(len(batch.turns)), jnp.sum(batch.answers.lengths))

    def turns(self, batch: Rewarded) -> Array:
        return batch.turns[0]

    def sums(self, batch: Rewarded) -> Sums:
        return jax.tree.map(jnp.sum, batch.sums)

    def loss(
        self,
        model: LanguageModel,
        weights: Weights,
        part: Rewarded,
        context_at: Callable[[Array], Context],
        scored: Array,
    ) -> tuple[Array, Sums]:
        inputs, targets, mask, context = as_sequences(part.answers, self.layout, context_at)
        mean, _ = model.loss(weights, inputs, targets, mask / scored, context)
        return mean, {"loss": mean * scored}
