"""Runs repeated layers as one loop, so that compiling does not grow with depth. Weights keep their names."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from reloom.kernels.target import platform
from reloom.layers.base import Context, Weights, scope
from reloom.layers.block import Block, Branch, Cache
from reloom.layers.building import describe_block
from reloom.layers.specs import name_hash
from reloom.layers.weights import Adapted
from reloom.parallel.gathering import has_shards, refetching, whole

_FEWEST_REPEATS = 4  # A loop is a little slower than its layers written out, which are quick to compile if few.
Update = Callable[..., Array]
Streams = tuple[Array, ...]
Loop = list[list[str]]  # For each branch of a pattern, its name in each turn.
WithCache = Callable[[Branch, Weights, Array, Cache], tuple[Array, Cache]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """One weight of every turn of the loop, along a first axis. It stands under the first turn's name."""

    values: Any


def repeated_branches(name: str, blocks: Sequence[Block]) -> Loop:
    """The pattern that the first blocks repeat. Empty if there is none."""
    configs = [describe_block(block) for block in blocks]
    for period in range(1, len(configs) // _FEWEST_REPEATS + 1):
        count = len(configs) // period
        if configs[: period * count] == configs[:period] * count and all(c.branches for c in configs[:period]):
            places = [(index, key) for index in range(period) for key in blocks[index].branches]
            return [[f"{name}.{turn * period + index}.{key}" for turn in range(count)] for index, key in places]
    return []


def loops_over(names: Loop, weights: Weights, context: Context) -> list[Loop]:
    """One loop, or two if only the upper layers have adapters: the backward pass then stops above the lower loop.

    A gradient needs its weight `Stacked`. The others must be alike in every turn of a loop.
    """
    by_turn = list(zip(*names, strict=True))
    upper = next((i for i, turn in enumerate(by_turn) if any(_split(weights, name)[0] for name in turn)), None)
    if upper is None:
        if not (names and context.looped and context.seed is None):
            return []
        layouts = [[_layout(scope(weights, name)) for name in turn] for turn in by_turn]
        upper = layouts.index(layouts[-1])
        if layouts != layouts[:1] * upper + layouts[-1:] * (len(layouts) - upper):
            return []
    return [[turns[span] for turns in names] for span in (slice(upper), slice(upper, None)) if by_turn[span]]


class LoopWeights(NamedTuple):
    """Those of one branch of the pattern. A name is in both parts if its adapter is stacked and its base is not."""

    stacked: Weights  # Inside the loop, the turn's own.
    apart: list[Weights]  # For each turn. Stacking the frozen weights too would hold the model twice.

    @classmethod
    def of(cls, turns: Sequence[str], weights: Weights) -> "LoopWeights":
        return cls(_split(weights, turns[0])[0], [_split(weights, name)[1] for name in turns])

    def of_turn(self, index: Array, own: Weights, dtype: DTypeLike | None = None) -> dict[str, Any]:
        """With a copy of what is held apart. `own` is the turn's slice of `stacked`, and `dtype` that of matmuls."""
        copies = [functools.partial(_copied, turn, dtype) for turn in self.apart]
        held = jax.lax.switch(index, copies) if self.apart[0] else {}
        return held | {key: Adapted(held[key], value) if key in held else value for key, value in own.items()}

    def stacked_part(self, weights: Mapping[str, Any]) -> Weights:
        """Undoes `of_turn`, for gradients."""
        return {key: weights[key].adapter if key in self.apart[0] else weights[key] for key in self.stacked}


def _copied(weights: Weights, dtype: DTypeLike | None) -> Weights:
    """A CPU widens a kernel before it multiplies in float32. Widening it as it is copied spares a pass."""
    if dtype is None or dtype != jnp.float32 or platform() != "cpu":
        return weights

    def widened(x: Any) -> Any:
        if isinstance(x, Adapted):
            return Adapted(widened(x.base), x.adapter)
        return x.astype(dtype) if isinstance(x, Array) and x.dtype == jnp.bfloat16 else x

    return {name: widened(x) for name, x in weights.items()}


def salts(turns: Sequence[str]) -> Array:
    """What gives each turn the randomness that its layer has outside a loop."""
    return jnp.array(list(map(name_hash, turns)), jnp.uint32)


def scan_layers(
    names: Loop,
    branches: dict[str, Branch],
    weights: Weights,
    streams: Streams,
    context: Context,
    recomputed: Callable[[str, Update], Update | None],
) -> Streams:
    """`recomputed(name, update)` is None for a branch that keeps its activations."""
    parts = [LoopWeights.of(turns, weights) for turns in names]

    def one_turn(streams: Streams, turn: Any) -> tuple[Streams, None]:
        index, slices = turn
        for turns, part, (salt, own) in zip(names, parts, slices, strict=True):
            branch = branches[turns[0]]
            update = recomputed(turns[0], functools.partial(_update, branch)) or _keeping(branch, part)
            y = update((part._replace(stacked=own), index), streams[-1], context.salted(salt))
            streams = (*streams[1:], streams[0] + y if branch.residual else y)
        return streams, None

    slices = [(salts(turns), part.stacked) for turns, part in zip(names, parts, strict=True)]
    return jax.lax.scan(one_turn, streams, (jnp.arange(len(names[0])), slices))[0]


def scan_with_caches(
    names: Loop, branches: dict[str, Branch], weights: Weights, streams: Streams, cache: Cache, run: WithCache
) -> tuple[Streams, Cache]:
    """`cache` and the new one are by the branches' names. Before a prompt is read, it is empty."""
    parts = [LoopWeights.of(turns, weights) for turns in names]

    def one_turn(streams: Streams, turn: Any) -> tuple[Streams, list[Cache]]:
        (index, slices), written = turn, []
        for turns, part, (own, old) in zip(names, parts, slices, strict=True):
            branch = branches[turns[0]]
            y, new = run(branch, part.of_turn(index, own, jnp.float32), streams[-1], old)
            streams = (*streams[1:], streams[0] + y if branch.residual else y)
            written.append(new)
        return streams, written

    olds = [jax.tree.map(lambda *each: jnp.stack(each), *map(cache.get, turns)) for turns in names]
    slices = [(part.stacked, old) for part, old in zip(parts, olds, strict=True)]
    streams, news = jax.lax.scan(one_turn, streams, (jnp.arange(len(names[0])), slices))
    return streams, {
        name: jax.tree.map(operator.itemgetter(index), new)
        for turns, new in zip(names, news, strict=True)
        for index, name in enumerate(turns)
    }


def _update(branch: Branch, turn: tuple[LoopWeights, Array], x: Array, context: Context) -> Array:
    part, index = turn
    return branch.update(whole(part.of_turn(index, part.stacked, context.dtype)), x, context)


def _keeping(branch: Branch, part: LoopWeights) -> Update:
    """The update of a branch whose activations wait for the backward pass. No copy of its weights waits with them."""
    if not (has_shards(part) or (part.stacked and part.apart[0])):
        return functools.partial(_update, branch)

    def fetch(turn: tuple[LoopWeights, Array]) -> Weights:
        part, index = turn
        return whole(jax.lax.stop_gradient(part).of_turn(index, part.stacked))

    return refetching(fetch, branch.update)


def _split(weights: Weights, name: str) -> tuple[Weights, Weights]:
    """A branch's stacked weights, and the rest."""
    stacked, rest = {}, {}
    for key, value in scope(weights, name).items():
        if isinstance(value, Stacked):
            stacked[key] = value.values
        elif isinstance(value, Adapted) and isinstance(value.adapter, Stacked):
            stacked[key], rest[key] = value.adapter.values, value.base
        else:
            rest[key] = value
    return stacked, rest


def _layout(tree: Any) -> Any:
    return jax.tree.flatten(jax.tree.map(lambda leaf: f"{leaf.dtype}{leaf.shape}", tree))
