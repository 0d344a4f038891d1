"""The log probabilities of whole answers, and how often a model has gained more on the better one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from reloom.data.feedback import Answers, RowLayout
from reloom.kernels.readout import log_probs
from reloom.kernels.target import traced_for, unrounded_matmuls
from reloom.layers.attention import FullAttention
from reloom.layers.base import Context, Weights
from reloom.layers.block import Branch, TokenwiseBranch
from reloom.models.language_model import MOST_UNROLLED_ON_CPU, LanguageModel
from reloom.models.lora import AdaptedModel
from reloom.models.stacked import StackedModel
from reloom.parallel import sharding


def layout_for(model: LanguageModel, length: int, answers: int, sequences: int = 1) -> RowLayout:
    """A prompt is read once for all of its `answers` if only full attention carries it from token to token."""
    base = model.base if isinstance(model, AdaptedModel) else model
    shares = type(base) is StackedModel and all(map(_may_branch, base.stack.branches.values()))
    return RowLayout(length, model.packs, answers if shares and model.packs else 1, sequences)


def _may_branch(branch: Branch) -> bool:
    if type(branch) is not FullAttention:
        return isinstance(branch, TokenwiseBranch)
    return not ((variant := branch.config().variant) and variant.soft_cap)  # A cap would undo the mask.


def as_sequences(
    rows: Answers, layout: RowLayout, context_at: Callable[[Array], Context]
) -> tuple[Array, Array, Array, Context]:
    """The inputs, targets, mask and context. As for the reference and the sampler, there is no dropout."""
    inputs, targets, positions, mask, branches = (x.reshape(-1, layout.length) for x in (*rows[:4], rows.branches))
    one_hot = jax.nn.one_hot(branches - 1, layout.branches) if layout.branches > 1 else None
    context = dataclasses.replace(context_at(positions), seed=None, branches=one_hot, scored_only=True)
    return inputs, targets, mask, context


def answer_log_probs(
    model: LanguageModel, weights: Weights, rows: Answers, layout: RowLayout, context_at: Callable[[Array], Context]
) -> Array:
    """[rows, slots], each summed over an answer."""
    inputs, targets, mask, context = as_sequences(rows, layout, context_at)
    tokens = log_probs(model.readout(weights, inputs, mask, context), targets, mask, context.shards)
    is_in = rows.slots[..., None] == jnp.arange(layout.slots)
    return jnp.sum(jnp.where(is_in, tokens.reshape(*rows.slots.shape, 1), 0), axis=1)


class AnswerScorer:
    """A device scores one row at a time, so a row's bits do not depend on its neighbours, or on when a run resumed."""

    def __init__(
        self, model: LanguageModel, layout: RowLayout, mesh: Mesh, dtype: DTypeLike, attention_kernel: str = "portable"
    ) -> None:
        self._mesh, self._shards, self._dtype = mesh, sharding.batch_shards(mesh), dtype
        is_deep = len(model.config.blocks) > MOST_UNROLLED_ON_CPU
        context_at = functools.partial(
            Context, dtype=dtype, shards=self._shards, looped=is_deep, attention_kernel=attention_kernel
        )
        score = functools.partial(answer_log_probs, model, layout=layout, context_at=context_at)
        self._score = jax.jit(traced_for(mesh, score), out_shardings=sharding.replicated(mesh))

    def __call__(
        self, weights: Weights, read: Callable[[Sequence[int]], Answers], indices: Sequence[int]
    ) -> np.ndarray:
        """[indices, slots], of the rows that `read` gives."""
        padded, parts = [*indices, *[indices[-1]] * (-len(indices) % self._shards)], []
        for start in range(0, len(padded), self._shards):
            own = padded[start : start + self._shards]
            rows = sharding.shard_batch(lambda i, n, own=own: read(own[i : i + n]), self._shards, self._mesh)  # type: ignore[misc]
            with unrounded_matmuls(self._dtype):
                parts.append(np.asarray(self._score(weights, rows)))
        return np.concatenate(parts)[: len(indices)]


def preference_accuracy(gains: np.ndarray, labels: np.ndarray, is_paired: bool) -> float:
    """The share of comparisons in which the good answer has gained more than the bad one. A tie counts as half.

    Single answers are each compared with all of the other kind or, if there are none, with no gain at all.
    """
    good, bad = (gains[kind] if kind.any() else np.zeros(1) for kind in (labels > 0, labels < 0))
    if is_paired:
        return float(np.mean(np.sign(good - bad)) + 1) / 2
    below, not_above = (np.sort(bad).searchsorted(good, side) for side in ("left", "right"))
    return float(np.mean(below + not_above)) / (2 * len(bad))
