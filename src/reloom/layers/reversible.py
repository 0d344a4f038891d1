"""Reversible residual pairs on Trax's reversible layers: the backward pass rebuilds activations from outputs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from reloom.compat import tl
from reloom.kernels.in_place import InPlace, Undone
from reloom.kernels.long_sequences import is_long
from reloom.kernels.ordering import as_one_unit
from reloom.layers.base import Context, Weights, scope
from reloom.layers.block import Branch
from reloom.parallel.gathering import has_shards, whole

Streams = tuple[Array, Array]


class ReversibleBranch(tl.ReversibleLayer):
    """(x1, x2) -> (x2, x1 + branch(x2)). The context rides along on Trax's stack; the route is the state."""

    def __init__(self, name: str, branch: Branch, context: Context) -> None:
        super().__init__(n_in=3, n_out=3, name=name)
        self._branch = branch
        self._template = context

    def _context(self, carried: dict[str, Any]) -> Context:
        return dataclasses.replace(self._template, **carried).within(self.name)

    def _in_place(self, weights: Weights, x: Array, context: Context) -> InPlace | None:
        drops = any(getattr(weight, "seed", None) is not None for weight in weights.values())  # LoRA's adapters may.
        return self._branch.in_place(context) if is_long(x.shape[1]) and not drops else None

    @property
    def has_backward(self) -> bool:
        return False  # The enclosing `ReversibleSerial` calls `reverse_and_grad`.

    def forward(self, inputs: Any) -> Any:
        x1, x2, carried = inputs
        context, weights = self._context(carried), whole(self.weights)
        if in_place := self._in_place(weights, x2, context):
            total, self.state = in_place.add(weights, x2, context.positions, x1)
            return x2, total, carried
        update, self.state = self._branch.routed_update(weights, x2, context)
        return x2, x1 + update, carried

    def reverse(self, output: Any, weights: Any = (), state: Any = (), new_state: Any = (), rng: Any = None) -> Any:
        x2, total, carried = output
        update, _ = self._branch.routed_update(whole(weights), x2, self._context(carried), new_state)
        return total - update, x2, carried

    def reverse_and_grad(
        self, output: Any, grad: Any, weights: Any = (), state: Any = (), new_state: Any = (), rng: Any = None
    ) -> Any:
        x2, total, carried = output
        x2_grad, total_grad, _ = grad
        context = self._context(carried)
        if has_shards(weights):  # Or XLA would keep what the forward pass gathered.
            weights, total_grad = jax.lax.optimization_barrier((weights, total_grad))
        weights, scatter = jax.vjp(whole, weights)

        def undo() -> tuple[Array, Array, Weights]:
            update, weight_grads, through_branch = self._branch.update_and_grads(
                weights, x2, context, new_state, total_grad
            )
            return total - update, x2_grad + through_branch, weight_grads

        if in_place := self._in_place(weights, x2, context):
            start = Undone(total, x2_grad, jax.tree.map(jnp.zeros_like, weights))
            x1, x2_grad, weight_grads = in_place.undo(weights, x2, context.positions, new_state, total_grad, start)
        else:
            x1, x2_grad, weight_grads = as_one_unit(undo)
        return (x1, x2, carried), ((total_grad, x2_grad, dict.fromkeys(carried)), *scatter(weight_grads))


def run_reversibly(branches: dict[str, Branch], weights: Weights, x: Array, context: Context) -> Streams:
    stack = tl.ReversibleSerial([ReversibleBranch(name, branch, context) for name, branch in branches.items()])
    # A custom gradient may not close over traced values, so they travel as inputs.
    carried = {"positions": context.positions}
    if context.seed is not None:
        carried |= {"seed": context.seed, "micro_batch": jnp.asarray(context.micro_batch)}
    own_weights = tuple(scope(weights, name) for name in branches)
    (x1, x2, _), _ = stack.pure_fn((x, x, carried), own_weights, ((),) * len(branches), None)
    return x1, x2
