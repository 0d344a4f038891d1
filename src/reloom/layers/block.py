"""Residual branches, and the blocks made of them."""

from typing import Any

import jax
from jax import Array

from reloom.kernels import chunks
from reloom.kernels.long_sequences import InPlace
from reloom.layers.base import Context, NamedLayer, Specs, Weights, prefixed, scope

Cache = Any
Route = Any


class Branch(NamedLayer):
    """Adds `update(x)` to `x`. Subclasses write `weight_specs` and `update`; for a cache, `prefill` and `decode`."""

    # False where the output replaces x.
    residual = True
    # Whether `update` respects `context.positions`. If not, the model is fed one example per sequence.
    packs = True
    has_cache = False

    def update(self, weights: Weights, x: Array, context: Context) -> Array:
        raise NotImplementedError

    def apply(self, weights: Weights, x: Array, context: Context) -> Array:
        update = self.update(weights, x, context)
        return x + update if self.residual else update

    def routed_update(self, weights: Weights, x: Array, context: Context, route: Route = None) -> tuple[Array, Route]:
        """Also returns the discrete choices made, or follows `route`: a reversed pass must repeat them exactly."""
        return self.update(weights, x, context), ()

    def update_and_grads(
        self, weights: Weights, x: Array, context: Context, route: Route, cotangent: Array
    ) -> tuple[Array, Weights, Array]:
        update, pull_back = jax.vjp(lambda w, x: self.routed_update(w, x, context, route)[0], weights, x)
        weight_grads, x_grad = pull_back(cotangent)
        return update, weight_grads, x_grad

    def in_place(self, context: Context) -> InPlace | None:
        """The same update for a reversible stack's long sequences, if it can be made a stretch at a time.

        Dropout cannot: its masks follow an element's index in the whole array. Nor can a subclass, which may differ.
        """
        return None

    def prefill(
        self, weights: Weights, x: Array, context: Context, lengths: Array, capacity: int
    ) -> tuple[Array, Cache]:
        """The update for right-padded prompts, and a cache whose arrays all have the batch as their first axis."""
        raise NotImplementedError

    def decode(self, weights: Weights, x: Array, context: Context, cache: Cache) -> tuple[Array, Cache]:
        """The update for one new token per sequence, x [batch, 1, width], at `context.positions`."""
        raise NotImplementedError

    def extendable_span(self, capacity: int) -> int:
        """How many of `capacity` tokens its cache holds before it overwrites any, or 0 if it has no `extend`."""
        return 0

    def extend(self, weights: Weights, x: Array, context: Context, cache: Cache, lengths: Array) -> tuple[Array, Cache]:
        """Like `decode`, for the first `lengths` of several tokens. What the cache holds from there on is ignored."""
        raise NotImplementedError

    def mixing_flops(self, length: int) -> int:
        """Forward FLOPs per token that do not come from weights."""
        return 0


class TokenwiseBranch(Branch):
    """A branch that treats each token alone, so it runs in chunks and needs no cache. Subclasses write `transform`."""

    has_cache = True

    def __init__(self, dropout: float = 0.0, chunk_tokens: int = 4096, mode: str = "train") -> None:
        super().__init__(mode)
        self._dropout = dropout
        self._chunk_tokens = chunk_tokens

    def transform(self, weights: Weights, x: Array, context: Context) -> Array:
        raise NotImplementedError

    def _chunk_count(self, x: Array, context: Context) -> int:
        return chunks.chunk_count(x.shape[0], x.shape[1], self._chunk_tokens * context.shards)

    def update(self, weights: Weights, x: Array, context: Context) -> Array:
        y = chunks.map_chunks(lambda part: self.transform(weights, part, context), x, self._chunk_count(x, context))
        return context.dropout(y, self._dropout)

    def update_and_grads(
        self, weights: Weights, x: Array, context: Context, route: Route, cotangent: Array
    ) -> tuple[Array, Weights, Array]:
        y, weight_grads, x_grad = chunks.value_and_vjp(
            lambda w, part: self.transform(w, part, context),
            weights,
            x,
            context.dropout(cotangent, self._dropout),
            self._chunk_count(x, context),
        )
        return context.dropout(y, self._dropout), weight_grads, x_grad

    def prefill(
        self, weights: Weights, x: Array, context: Context, lengths: Array, capacity: int
    ) -> tuple[Array, Cache]:
        return self.update(weights, x, context), ()

    def decode(self, weights: Weights, x: Array, context: Context, cache: Cache) -> tuple[Array, Cache]:
        return self.transform(weights, x, context), cache

    def extendable_span(self, capacity: int) -> int:
        return capacity

    def extend(self, weights: Weights, x: Array, context: Context, cache: Cache, lengths: Array) -> tuple[Array, Cache]:
        return self.decode(weights, x, context, cache)


class Block(NamedLayer):
    """Named branches, applied in order: `Block(mixer=..., mlp=...)`."""

    def __init__(self, name: str = "Block", mode: str = "train", **branches: Branch) -> None:
        super().__init__(mode, tuple(branches.values()), name)
        self._branches = branches

    @property
    def branches(self) -> dict[str, Branch]:
        return self._branches

    def weight_specs(self, width: int) -> Specs:
        return branch_specs(self._branches, width)

    def apply(self, weights: Weights, x: Array, context: Context) -> Array:
        for name, branch in self._branches.items():
            x = branch.apply(scope(weights, name), x, context.within(name))
        return x


def branch_specs(branches: dict[str, Branch], width: int) -> Specs:
    specs: Specs = {}
    for name, branch in branches.items():
        specs.update(prefixed(name, branch.weight_specs(width)))
    return specs
