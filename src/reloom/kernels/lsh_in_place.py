"""`in_place` for LSH, whose window lies in another order than the stream's.

So it takes three passes: project in the tokens' order, attend in the buckets', and finish in the tokens' again.
Only the heads are whole, and they stay in the tokens' order.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.chunks import Tree
from reloom.kernels.long_sequences import Stretch, Undone, add_rows, fold, rows_at
from reloom.kernels.lsh import Route
from reloom.kernels.target import as_one_unit, zeros_after

Heads = tuple[Array, Array]  # qk and v, [batch, heads, time, d].
Found = tuple[Array, Array]  # Outputs [batch, heads, rounds, time, d], and log-sum-exps with a d of 1.


@dataclasses.dataclass(frozen=True)
class InPlaceLSH:
    project: Callable[[Tree, Array, Array], Heads]  # Of the weights, x and positions.
    reach: int  # How many earlier tokens `project` reads.
    route: Callable[[Array, Array], Route]  # Of qk and positions.
    attend: Callable[[Array, Array, Array], Found]  # Of sorted qk, their values and `Route.first`.
    window: int
    next_values: bool
    finish: Callable[[Tree, Heads, Found], Array]

    def add(self, weights: Tree, x: Array, positions: Array, stream: Array) -> tuple[Array, Tree]:
        heads = self._heads(weights, x, positions)
        route = self.route(heads[0], positions)
        found = self._found(heads, route)

        def one(stream: Array, at: Stretch) -> Array:
            return at.add(stream, at.owned(self.finish(weights, *_parts(heads, found, at))))

        return fold(one, stream, x.shape[1]), tuple(route)

    def undo(self, weights: Tree, x: Array, positions: Array, route: Tree, cotangent: Array, start: Undone) -> Undone:
        heads, route, length = self._heads(weights, x, positions), Route(*route), x.shape[1]

        def unfinish(carry: tuple[Undone, Found, Heads], at: Stretch) -> tuple[Undone, Found, Heads]:
            done, found, head_grads = carry
            parts, part_cotangent = _parts(heads, found, at), at.owned(at.read(cotangent))

            def differentiate() -> Tree:
                update, pull_back = jax.vjp(self.finish, weights, *parts)
                return update, *pull_back(part_cotangent)

            # Unless XLA sees that all reading of `found` is over before it is written, it copies the whole each turn.
            update, weight_grads, to_heads, to_found = as_one_unit(differentiate)
            done = done._replace(stream=at.add(done.stream, -at.owned(update))).plus(weight_grads)
            found = jax.tree.map(at.along(3).write, found, to_found)  # Its gradient takes its place.
            return done, found, jax.tree.map(at.along(2).add, head_grads, to_heads)

        found = self._found(heads, route)
        zeros = tuple(zeros_after(found[1], whole.shape) for whole in heads)
        done, found_grads, head_grads = fold(unfinish, (start, found, zeros), length)

        def unattend(head_grads: Heads, at: Stretch) -> Heads:
            at = at.along(3)
            places, first = self._places(route, at)
            _, pull_back = jax.vjp(lambda q, v: self.attend(q, v, first), *map(rows_at, heads, places))
            grads = pull_back(tuple(at.owned(rows_at(whole, places[0])) for whole in found_grads))
            return jax.tree.map(add_rows, head_grads, places, grads)

        head_grads = fold(unattend, head_grads, length, self.window)

        def unproject(done: Undone, at: Stretch) -> Undone:
            part, pull_back = jax.vjp(lambda w, part: self.project(w, part, at.read(positions)), weights, at.read(x))
            grads = (at.along(2).owned(at.along(2).read(whole)).astype(part[0].dtype) for whole in head_grads)
            weight_grads, x_grad = pull_back(tuple(grads))
            return done._replace(x_grad=at.add(done.x_grad, x_grad)).plus(weight_grads)

        return fold(unproject, done, length, self.reach)

    def _heads(self, weights: Tree, x: Array, positions: Array) -> Heads:
        def one(heads: Heads, at: Stretch) -> Heads:
            return jax.tree.map(at.along(2).write, heads, self.project(weights, at.read(x), at.read(positions)))

        empty = tuple(zeros_after(x, y.shape, y.dtype) for y in jax.eval_shape(self.project, weights, x, positions))
        return fold(one, empty, x.shape[1], self.reach)

    def _found(self, heads: Heads, route: Route) -> Found:
        def one(found: Found, at: Stretch) -> Found:
            at = at.along(3)
            places, first = self._places(route, at)
            results = self.attend(rows_at(heads[0], places[0]), rows_at(heads[1], places[1]), first)
            return jax.tree.map(lambda whole, part: add_rows(whole, places[0], at.owned(part)), found, results)

        empty = tuple(zeros_after(heads[0], (*route.order.shape, d)) for d in (heads[1].shape[-1], 1))
        return fold(one, empty, route.order.shape[-1], self.window)

    def _places(self, route: Route, at: Stretch) -> tuple[tuple[Array, Array], Array]:
        """Where a stretch of the buckets' order has its keys and its values, and `first`, counted from its start."""
        order = at.read(route.order)
        values = (order + 1) % route.order.shape[-1] if self.next_values else order
        return (order, values), jnp.maximum(at.read(route.first) - at.start, 0)


def _parts(heads: Heads, found: Found, at: Stretch) -> tuple[Heads, Found]:
    return jax.tree.map(at.along(2).read, heads), jax.tree.map(at.along(3).read, found)
