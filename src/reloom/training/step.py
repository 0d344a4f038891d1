"""The training step: one pure function over the whole mesh."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from reloom.data.sequences import Batch
from reloom.kernels.dropout import mix
from reloom.layers.base import Context
from reloom.layers.scanning import Stacked
from reloom.layers.swap import Swap
from reloom.models.language_model import LanguageModel
from reloom.optimizers.rules import Named, Optimizer
from reloom.parallel.gathering import Shard, whole
from reloom.parallel.sharding import fsdp_axis, summed_over_shards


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
    label_smoothing: float = 0.0
    attention_kernel: str = "auto"  # This and the next two are as in `Context`.
    scored_only: bool = True
    activation_budget: float = 0
    stacked: frozenset[str] = frozenset()  # See training/stacking.py.
    swap: Swap | None = None
    shardings: Mapping[str, NamedSharding] | None = None  # Of every weight. Without them it is for one device.

    def __call__(
        self, state: State, batch: Batch, key: Array, rate: Array, signals: Array, frozen: Named
    ) -> tuple[State, Named]:
        """`key` is (seed, step). `signals` holds each device's pending stop signal, so that all hosts learn of one."""
        loss, grads = self.gradients(state.weights, batch, mix(mix(key[0], 0), key[1]), frozen)
        norm = jnp.sqrt(sum(jnp.sum(jnp.square(grad)) for grad in grads.values()))
        if self.clip_norm is not None:
            shrink = self.clip_norm / jnp.maximum(norm, self.clip_norm)
            grads = {name: grad * shrink for name, grad in grads.items()}
        updated = State(
            *self.optimizer.update_all(state.weights, grads, state.optimizer, state.updates, rate), state.updates + 1
        )
        is_finite = jnp.isfinite(loss) & jnp.isfinite(norm) & jnp.isfinite(rate)
        state = jax.tree.map(lambda new, old: jnp.where(is_finite, new, old), updated, state)
        tokens = {"scored": jnp.sum(batch.mask), "tokens": jnp.sum(batch.lengths)}
        return state, {"loss": loss, "gradient_norm": norm, "is_finite": is_finite, "signal": signals.max(), **tokens}

    def for_model(self, weights: Mapping[str, Any], frozen: Mapping[str, Any]) -> dict[str, Any]:
        return dict(frozen) | {name: Stacked(x) if name in self.stacked else x for name, x in weights.items()}

    def gradients(self, weights: Named, batch: Batch, seed: Array, frozen: Named | None = None) -> tuple[Array, Named]:
        """The summed loss, and the gradient of the objective's mean over all scored tokens of the global batch."""
        run = summed_over_shards(self._own_gradients, self.shardings) if self.shardings else self._own_gradients
        return run(weights, frozen or {}, batch, seed, jnp.maximum(jnp.sum(batch.mask), 1))

    def _gathered(self, weights: Named) -> dict[str, Any]:
        """The blocks' matrices stay split, for the stack to gather a branch at a time. The rest is gathered here."""
        specs, result = self.model.specs(), dict[str, Any](weights)
        for name, x in weights.items():
            if self.shardings and (axis := fsdp_axis(self.shardings[name])) is not None:
                spec = specs[name]
                is_operand = spec.role == "head" or (spec.role == "matrix" and spec.parts)
                shard = Shard(x, axis, self.dtype if is_operand else x.dtype)
                result[name] = shard if spec.role == "matrix" else whole(shard)
        return result

    def _own_gradients(
        self, weights: Named, frozen: Named, batch: Batch, seed: Array, scored: Array
    ) -> tuple[Array, Named]:
        """What one device's sequences add."""
        shared = Context(
            batch.positions,
            seed,
            dtype=self.dtype,
            scored_only=self.scored_only,
            activation_budget=self.activation_budget,
            swap=self.swap,
            attention_kernel=self.attention_kernel,
        )
        held = self._gathered(frozen)

        def objective(weights: Named, part: Batch, index: Array | int) -> tuple[Array, Array]:
            context = dataclasses.replace(shared, positions=part.positions, micro_batch=index)
            # Weighting the tokens, not the result, spares a pass over every gradient.
            total, sums = self.model.loss(
                self.for_model(self._gathered(weights), held),
                part.inputs,
                part.targets,
                part.mask / scored,
                context,
                self.label_smoothing,
            )
            return total, sums["loss"] * scored

        def micro_step(part: Batch, index: Array | int) -> tuple[Array, Named]:
            grads, loss = jax.grad(objective, has_aux=True)(weights, part, index)
            return loss, grads

        if self.accumulate == 1:
            return micro_step(batch, 0)
        # Micro-batches take every n-th sequence, so that they are the same on any number of devices.
        parts = jax.tree.map(lambda x: x.reshape(-1, self.accumulate, *x.shape[1:]).swapaxes(0, 1), batch)
        zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, weights)
        return jax.lax.scan(
            lambda total, item: (jax.tree.map(jnp.add, total, micro_step(*item)), None),
            zeros,
            (parts, jnp.arange(self.accumulate)),
        )[0]
