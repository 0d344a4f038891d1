"""The training step: one pure function over the whole mesh."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from reloom.kernels.dropout import mix
from reloom.kernels.target import unfused
from reloom.layers.base import Context
from reloom.layers.scanning import Stacked
from reloom.layers.swap import Swap
from reloom.models.language_model import LanguageModel, Sums
from reloom.optimizers.rules import Named, Optimizer
from reloom.parallel.gathering import Shard, whole
from reloom.parallel.sharding import fsdp_axis, summed_over_shards
from reloom.training.loss_scale import with_loss_scale
from reloom.training.objectives import NextToken, Objective


class State(NamedTuple):
    """Its leaves are arrays, or their shapes or shardings."""

    weights: dict[str, Any]  # Those that train.
    optimizer: dict[str, Any]
    updates: Any  # It falls behind the step where one was skipped.


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    model: LanguageModel
    optimizer: Optimizer
    dtype: DTypeLike = jnp.float32
    accumulate: int = 1
    clip_norm: float | None = None
    objective: Objective = dataclasses.field(default_factory=NextToken)
    attention_kernel: str = "auto"  # This and the next are as in `Context`.
    activation_budget: float = 0
    stacked: frozenset[str] = frozenset()  # See training/stacking.py.
    swap: Swap | None = None
    shardings: Mapping[str, NamedSharding] | None = None  # Of every weight. Without them it is for one device.

    def __call__(
        self, state: State, batch: Any, key: Array, rate: Array, signals: Array, frozen: Named
    ) -> tuple[State, Named]:
        """The next state, and statistics for a `Meter`: the objective's sums and counts, and the step's own.

        `key` is (seed, step). `signals` holds each device's pending stop signal, so that all hosts learn of one.
        """
        sums, grads = self.gradients(state.weights, batch, mix(mix(key[0], 0), key[1]), frozen)
        grads = {name: unfused(grad) for name, grad in grads.items()}  # Or each of its readers would transpose it.
        norm = jnp.sqrt(sum(jnp.sum(jnp.square(grad)) for grad in grads.values()))
        if self.clip_norm is not None:
            shrink = self.clip_norm / jnp.maximum(norm, self.clip_norm)
            grads = {name: grad * shrink for name, grad in grads.items()}
        updated = State(
            *self.optimizer.update_all(state.weights, grads, state.optimizer, state.updates, rate), state.updates + 1
        )
        is_finite = jnp.isfinite(sums["loss"]) & jnp.isfinite(norm) & jnp.isfinite(rate)
        moves = is_finite & (norm > 0)  # With nothing to learn, momentum alone would still take a whole step.
        state = jax.tree.map(lambda new, old: jnp.where(moves, new, old), updated, state)
        own = {"gradient_norm": norm, "is_finite": is_finite, "signal": signals.max()}
        return state, {**sums, **self.objective.sums(batch), **self.objective.counts(batch)._asdict(), **own}

    def for_model(self, weights: Mapping[str, Any], frozen: Mapping[str, Any]) -> dict[str, Any]:
        return dict(frozen) | {name: Stacked(x) if name in self.stacked else x for name, x in weights.items()}

    def gradients(self, weights: Named, batch: Any, seed: Array, frozen: Named | None = None) -> tuple[Sums, Named]:
        """The objective's sums, and the gradient of its mean over the global batch."""
        run = summed_over_shards(self._own_gradients, self.shardings) if self.shardings else self._own_gradients
        divided_by = functools.partial(run, weights, frozen or {}, batch, seed)
        scored = jnp.maximum(self.objective.counts(batch).scored, 1)
        return with_loss_scale(divided_by, scored) if self.dtype == jnp.float16 else divided_by(scored)

    def _gathered(self, weights: Named) -> dict[str, Any]:
        """The blocks' matrices stay split, for the stack to gather a branch at a time. The rest is gathered here."""
        specs, result = self.model.specs() | self.objective.constants(), dict[str, Any](weights)
        for name, x in weights.items():
            if self.shardings and (axis := fsdp_axis(self.shardings[name])) is not None:
                spec = specs[name]
                is_operand = spec.role == "head" or (spec.role == "matrix" and spec.parts)
                shard = Shard(x, axis, self.dtype if is_operand else x.dtype)
                result[name] = shard if spec.role == "matrix" else whole(shard)
        return result

    def _own_gradients(
        self, weights: Named, frozen: Named, batch: Any, seed: Array, scored: Array
    ) -> tuple[Sums, Named]:
        """What one device's rows add."""
        held = self._gathered(frozen)

        def loss(weights: Named, part: Any, index: Array | int) -> tuple[Array, Sums]:
            context_at = functools.partial(
                Context,
                seed=seed,
                micro_batch=index,
                dtype=self.dtype,
                activation_budget=self.activation_budget,
                swap=self.swap,
                attention_kernel=self.attention_kernel,
            )
            return self.objective.loss(
                self.model, self.for_model(self._gathered(weights), held), part, context_at, scored
            )

        micro_step = functools.partial(jax.grad(loss, has_aux=True), weights)
        if (turns := self.objective.turns(batch)) is not None:

            def add_row(index: Array, total: tuple[Named, Array]) -> tuple[Named, Array]:
                grads, sums = micro_step(jax.tree.map(lambda x: x[index][None], batch), index)
                return jax.tree.map(jnp.add, total, (grads, sums["loss"]))

            grads, total = jax.lax.fori_loop(0, turns, add_row, (jax.tree.map(jnp.zeros_like, weights), jnp.zeros(())))
            return {"loss": total}, grads
        if self.accumulate == 1:
            grads, sums = micro_step(batch, 0)
            return sums, grads

        def add(total: Named, item: tuple[Any, Array]) -> tuple[Named, Sums]:
            grads, sums = micro_step(*item)
            return jax.tree.map(jnp.add, total, grads), sums

        # Micro-batches take every n-th row, so that they are the same on any number of devices.
        parts = jax.tree.map(lambda x: x.reshape(-1, self.accumulate, *x.shape[1:]).swapaxes(0, 1), batch)
        grads, sums = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, weights), (parts, jnp.arange(self.accumulate)))
        return jax.tree.map(jnp.sum, sums), grads
