"""Adds a branch's update to a reversible stream, and undoes it, with no array as large as a stream beside them."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.chunks import Tree
from reloom.kernels.stretches import Stretch, fold


class Undone(NamedTuple):
    """What undoing a branch changes."""

    stream: Array  # It loses the update.
    x_grad: Array  # It gains the gradient that comes through the branch.
    weight_grads: Tree

    def plus(self, weight_grads: Tree) -> "Undone":
        return self._replace(weight_grads=jax.tree.map(jnp.add, self.weight_grads, weight_grads))


class InPlace(Protocol):
    def add(self, weights: Tree, x: Array, positions: Array, stream: Array) -> tuple[Array, Tree]:
        """The stream with the update for `x`, and the route that `undo` must follow."""

    def undo(self, weights: Tree, x: Array, positions: Array, route: Tree, cotangent: Array, start: Undone) -> Undone:
        """`cotangent` is the gradient of the stream."""


@dataclasses.dataclass(frozen=True)
class Windowed:
    """For an `update(weights, x, positions)` that reads at most `reach` tokens before each token."""

    update: Callable[[Tree, Array, Array], Array]
    reach: int

    def add(self, weights: Tree, x: Array, positions: Array, stream: Array) -> tuple[Array, Tree]:
        def one(stream: Array, at: Stretch) -> Array:
            return at.add(stream, at.owned(self.update(weights, at.read(x), at.read(positions))))

        return fold(one, stream, x.shape[1], self.reach), ()

    def undo(self, weights: Tree, x: Array, positions: Array, route: Tree, cotangent: Array, start: Undone) -> Undone:
        def one(done: Undone, at: Stretch) -> Undone:
            update, pull_back = jax.vjp(lambda w, part: self.update(w, part, at.read(positions)), weights, at.read(x))
            weight_grads, x_grad = pull_back(at.owned(at.read(cotangent)))
            done = done._replace(stream=at.add(done.stream, -at.owned(update)), x_grad=at.add(done.x_grad, x_grad))
            return done.plus(weight_grads)

        return fold(one, start, x.shape[1], self.reach)
