"""Trax's optimizers, such as Adam and Adafactor, behind Reloom's interface."""

from typing import Any

import jax
import optax
from jax import Array

from reloom.optimizers.base import Named, Optimizer


class StockOptimizer(Optimizer):
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def init(self, weight: Array, name: str) -> Named:
        return _numbered(self._optimizer.init(weight))

    def update(
        self, weight: Array, grad: Array, slots: Named, name: str, count: Array, rate: Array
    ) -> tuple[Array, Named]:
        layout = jax.tree.structure(jax.eval_shape(self._optimizer.init, weight))
        own = jax.tree.unflatten(layout, [slots[f"slot{index}"] for index in range(len(slots))])
        settings = {**self._optimizer.opt_params, "learning_rate": rate}
        weight, own = self._optimizer.update(count, grad, weight, own, settings)
        return weight, _numbered(own)

    def update_all(self, weights: Named, grads: Named, slots: Named, count: Array, rate: Array) -> tuple[Named, Named]:
        if (limit := self._optimizer._clip_grad_norm) is not None:
            grads, _ = optax.clip_by_global_norm(limit).update(grads, optax.EmptyState())
        return super().update_all(weights, grads, slots, count, rate)


def _numbered(slots: Any) -> Named:
    return {f"slot{index}": x for index, x in enumerate(jax.tree.leaves(slots))}
