"""Loops that update whole sequences in place, a stretch at a time, so that nothing else need be as long as they are."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.chunks import Tree

STRETCH_TOKENS = 4096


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
