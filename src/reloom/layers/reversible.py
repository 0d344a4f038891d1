"""Reversible residual pairs on Trax's reversible layers: the backward pass rebuilds activations from outputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from reloom.compat import tl
from reloom.kernels.long_sequences import InPlace, Undone, is_long
from reloom.kernels.target import as_one_unit
from reloom.layers.base import Context, Weights, scope
from reloom.layers.block import Branch, Route
from reloom.layers.scanning import LoopWeights, salts
from reloom.layers.weights import has_dropout
from reloom.parallel.gathering import has_shards, whole

Streams = tuple[Array, Array]


class ReversibleBranch(tl.ReversibleLayer):
    """(x1, x2) -> (x2, x1 + branch(x2)). The context rides along on Trax's stack; the route is the state."""

    def __init__(self, name: str, branch: Branch, context: Context, salt: Array | None = None) -> None:
        """In a loop, a `salt` takes the place of the name in telling the layers' randomness apart."""
        super().__init__(n_in=3, n_out=3, name=name)
        self._branch = branch
        self._template = context
        self._salt = salt

    def _context(self, carried: dict[str, Any]) -> Context:
        context = dataclasses.replace(self._template, **carried)
        return context.within(self.name) if self._salt is None else context.salted(self._salt)

    def _in_place(self, weights: Weights, x: Array, context: Context) -> InPlace | None:
        drops = any(map(has_dropout, weights.values()))
        return self._branch.in_place(context) if is_long(x.shape[1]) and not drops else None

    @property
    def has_backward(self) -> bool:
        return False  # The enclosing `ReversibleSerial` calls `reverse_and_grad`.

    def forward(self, inputs: Any) -> Any:
        outputs, self.state = self.outputs_and_route(inputs, self.weights)
        return outputs

    def outputs_and_route(self, inputs: Any, weights: Weights) -> tuple[Any, Route]:
        x1, x2, carried = inputs
        context, weights = self._context(carried), whole(weights)
        if in_place := self._in_place(weights, x2, context):
            total, route = in_place.add(weights, x2, context.positions, x1)
            return (x2, total, carried), route
        update, route = self._branch.routed_update(weights, x2, context)
        return (x2, x1 + update, carried), route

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


class ReversibleLoop(tl.ReversibleLayer):
    """A pattern of branches, repeated in one loop. It has `LoopWeights` for each, and their routes are its state."""

    def __init__(self, names: Sequence[Sequence[str]], branches: dict[str, Branch], context: Context) -> None:
        super().__init__(n_in=3, n_out=3)
        self._names, self._branches, self._template = names, branches, context

    @property
    def has_backward(self) -> bool:
        return False

    def _turns(self, parts: Sequence[LoopWeights]) -> Any:
        return jnp.arange(len(self._names[0])), list(map(salts, self._names)), [part.stacked for part in parts]

    def _layers(self, parts: Sequence[LoopWeights], turn: Any) -> list[tuple[ReversibleBranch, Weights]]:
        index, own_salts, slices = turn
        return [
            (ReversibleBranch(first, self._branches[first], self._template, salt), part.of_turn(index, own))
            for (first, *_), part, salt, own in zip(self._names, parts, own_salts, slices, strict=True)
        ]

    def forward(self, inputs: Any) -> Any:
        x1, x2, carried = inputs

        def one_turn(streams: Streams, turn: Any) -> tuple[Streams, list[Route]]:
            values, routes = (*streams, carried), []
            for layer, weights in self._layers(self.weights, turn):
                values, route = layer.outputs_and_route(values, weights)
                routes.append(route)
            return values[:2], routes

        streams, self.state = jax.lax.scan(one_turn, (x1, x2), self._turns(self.weights))
        return *streams, carried

    def reverse_and_grad(
        self, output: Any, grad: Any, weights: Any = (), state: Any = (), new_state: Any = (), rng: Any = None
    ) -> Any:
        carried = output[2]

        def one_turn(after: tuple[Streams, Streams], item: Any) -> tuple[tuple[Streams, Streams], list[Weights]]:
            turn, routes = item
            values, grads, stacked_grads = (*after[0], carried), (*after[1], None), list[Weights]()
            for (layer, own), route, part in reversed(
                list(zip(self._layers(weights, turn), routes, weights, strict=True))
            ):
                values, (grads, own_grads) = layer.reverse_and_grad(values, grads, own, new_state=route)
                stacked_grads.insert(0, part.stacked_part(own_grads))
            return (values[:2], grads[:2]), stacked_grads

        last = tuple(output[:2]), tuple(grad[:2])
        (streams, grads), stacked_grads = jax.lax.scan(one_turn, last, (self._turns(weights), new_state), reverse=True)
        weight_grads = tuple(
            LoopWeights(stacked, jax.tree.map(jnp.zeros_like, part.apart))
            for stacked, part in zip(stacked_grads, weights, strict=True)
        )
        return (*streams, carried), ((*grads, dict.fromkeys(carried)), weight_grads)


def run_reversibly(
    branches: dict[str, Branch], looped: Sequence[Sequence[str]], weights: Weights, x: Array, context: Context
) -> Streams:
    """`looped` names the first branches, which run as one loop: each of the pattern, in each turn."""
    rest = list(branches)[sum(map(len, looped)) :]
    layers: list[Any] = [ReversibleBranch(name, branches[name], context) for name in rest]
    own_weights: list[Any] = [scope(weights, name) for name in rest]
    if looped:
        layers.insert(0, ReversibleLoop(looped, branches, context))
        own_weights.insert(0, tuple(LoopWeights.of(turns, weights) for turns in looped))
    # A custom gradient may not close over traced values, so they travel as inputs.
    carried = {"positions": context.positions}
    if context.tokens is not None:
        carried["tokens"] = context.tokens
    if context.seed is not None:
        carried |= {"seed": context.seed, "micro_batch": jnp.asarray(context.micro_batch)}
    (x1, x2, _), _ = tl.ReversibleSerial(layers).pure_fn((x, x, carried), tuple(own_weights), ((),) * len(layers), None)
    return x1, x2
