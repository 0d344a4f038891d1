"""Runs a computation over a long sequence a stretch at a time, in place, so that its memory stays bounded.

`map_if_long` serves a function of each token alone. A reversible branch that reads other tokens is an `InPlace`, which
`fold` passes over overlapping stretches.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from reloom.kernels.chunks import Tree, add_gradients, join, pad_axis
from reloom.kernels.target import platform

LONG_ROW = 16_384
STRETCH_TOKENS = 4096

Tokenwise = Callable[[Tree, Array], Array]


def is_long(length: int) -> bool:
    return length > LONG_ROW


def compiler_options(length: int, mesh: Mesh | None = None) -> dict[str, str] | None:
    """A CPU's default schedule is a few percent faster, but about doubles a long sequence's memory."""
    is_lean = is_long(length) and platform(mesh) == "cpu"
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if is_lean else None


def map_if_long(function: Tokenwise, weights: Tree, x: Array) -> Array:
    """`function(weights, x)`, which may close over no traced value. A long sequence goes a stretch at a time."""
    if not is_long(x.shape[1]):
        return function(weights, x)
    return _by_stretches(function, -(-4 * x.shape[1] // LONG_ROW), weights, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _by_stretches(function: Tokenwise, count: int, weights: Tree, x: Array) -> Array:
    read = _stretch_reader(x, count)
    return join(jax.lax.map(lambda index: function(weights, read(index)), jnp.arange(count)), x.shape[1])


def _forward(function: Tokenwise, count: int, weights: Tree, x: Array) -> tuple[Array, Tree]:
    return _by_stretches(function, count, weights, x), (weights, x)


def _backward(function: Tokenwise, count: int, saved: Tree, cotangent: Array) -> tuple[Tree, Array]:
    weights, x = saved
    read, read_cotangent = _stretch_reader(x, count), _stretch_reader(cotangent, count)

    def add(total: Tree, index: Array) -> tuple[Tree, Array]:
        weight_grads, x_grad = jax.vjp(function, weights, read(index))[1](read_cotangent(index))
        return add_gradients(total, weight_grads), x_grad

    weight_grads, x_grads = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, weights), jnp.arange(count))
    return weight_grads, join(x_grads, x.shape[1])


_by_stretches.defvjp(_forward, _backward)


def _stretch_reader(x: Array, count: int) -> Callable[[Array], Array]:
    """Slices in place. Scanning over `chunks.split(x)` makes XLA copy the whole sequence."""
    size = -(-x.shape[1] // count)
    padded = pad_axis(x, 1, size * count)
    return lambda index: jax.lax.dynamic_slice_in_dim(padded, index * size, size, axis=1)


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


@dataclasses.dataclass(frozen=True)
class Stretch:
    """Places from `start` on. Stretches overlap, and each place is the `own` of one: the others only read it."""

    start: Array
    own: Array
    axis: int = 1

    def along(self, axis: int) -> "Stretch":
        return dataclasses.replace(self, axis=axis)

    def read(self, whole: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(whole, self.start, len(self.own), self.axis)

    def owned(self, part: Array, others: Array | int = 0) -> Array:
        """`part`, with `others` at the places that are not its own."""
        return jnp.where(self.own.reshape(-1, *[1] * (part.ndim - self.axis - 1)), part, others)

    def write(self, whole: Array, part: Array) -> Array:
        """Only at its own places."""
        return jax.lax.dynamic_update_slice_in_dim(whole, self.owned(part, self.read(whole)), self.start, self.axis)

    def add(self, whole: Array, part: Array) -> Array:
        """At all its places, as a gradient must."""
        return jax.lax.dynamic_update_slice_in_dim(whole, self.read(whole) + part, self.start, self.axis)


def fold(body: Callable[[Tree, Stretch], Tree], carry: Tree, length: int, reach: int = 0) -> Tree:
    """Passes `carry` through `body` for each stretch. A stretch holds the `reach` places before each of its own."""
    size = min(length, max(STRETCH_TOKENS, 8 * reach))
    step = size - reach if size < length else length

    def one(index: Array, carry: Tree) -> Tree:
        start = jnp.clip(index * step - reach, 0, length - size)
        return body(carry, Stretch(start, (start + jnp.arange(size)) // step == index))

    return jax.lax.fori_loop(0, -(-length // step), one, carry)


def rows_at(whole: Array, places: Array) -> Array:
    """whole [*lead, time, d]; places [*lead, ...] -> [*lead, ..., d]."""
    return _over_lead(lambda x, at: x.at[at].get(mode="promise_in_bounds"), whole, places)


def add_rows(whole: Array, places: Array, rows: Array) -> Array:
    """The transpose of `rows_at`, added to `whole`."""
    return _over_lead(lambda x, at, new: x.at[at].add(new, mode="promise_in_bounds"), whole, places, rows)


def _over_lead(function: Callable[..., Array], whole: Array, *others: Array) -> Array:
    for _ in range(whole.ndim - 2):
        function = jax.vmap(function)
    return function(whole, *others)
