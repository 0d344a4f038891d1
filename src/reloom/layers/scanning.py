"""Runs repeated layers as one loop, so that compiling does not grow with depth. Weights keep their names."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from reloom.layers.base import Context, Weights, scope
from reloom.layers.block import Block, Branch
from reloom.layers.building import describe_block
from reloom.layers.specs import name_hash
from reloom.parallel.gathering import whole

_FEWEST_REPEATS = 4  # A loop is a little slower than its layers written out, which are quick to compile if few.
Update = Callable[..., Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """One weight of every turn of the loop, along a first axis. It stands under the first turn's name."""

    values: Any


def repeated_branches(name: str, blocks: Sequence[Block]) -> list[list[str]]:
    """For each branch of the pattern that the first blocks repeat, its name in each turn. Empty if there is none."""
    configs = [describe_block(block) for block in blocks]
    for period in range(1, len(configs) // _FEWEST_REPEATS + 1):
        count = len(configs) // period
        if configs[: period * count] == configs[:period] * count and all(c.branches for c in configs[:period]):
            places = [(index, key) for index in range(period) for key in blocks[index].branches]
            return [[f"{name}.{turn * period + index}.{key}" for turn in range(count)] for index, key in places]
    return []


def can_scan(names: Sequence[Sequence[str]], weights: Weights, context: Context) -> bool:
    """A gradient needs its weight `Stacked`. The others must be alike in every turn."""
    parts = [[_split(weights, name) for name in turns] for turns in names]
    has_stacked = any(turns[0][0] for turns in parts)
    are_alike = all(_layout(apart) == _layout(turns[0][1]) for turns in parts for _, apart in turns)
    return has_stacked or (bool(names) and context.seed is None and are_alike)


def scan_layers(
    names: Sequence[Sequence[str]],
    branches: dict[str, Branch],
    weights: Weights,
    x: Array,
    context: Context,
    checkpointed: Callable[[str, Update], Update],
) -> Array:
    def one_turn(x: Array, turn: Any) -> tuple[Array, None]:
        index, parts = turn
        for turns, (salt, own) in zip(names, parts, strict=True):
            branch, apart = branches[turns[0]], [_split(weights, name)[1] for name in turns]
            y = checkpointed(turns[0], functools.partial(_update, branch))(apart, index, own, x, context.salted(salt))
            x = x + y if branch.residual else y
        return x, None

    parts = [(jnp.array(list(map(name_hash, turns)), jnp.uint32), _split(weights, turns[0])[0]) for turns in names]
    return jax.lax.scan(one_turn, x, (jnp.arange(len(names[0])), parts))[0]


def _update(branch: Branch, apart: list[Weights], index: Array, own: Weights, x: Array, context: Context) -> Array:
    # Stacking the frozen weights too would hold the model twice. This copies one layer at a time.
    chosen = jax.lax.switch(index, [lambda turn=turn: turn for turn in apart])
    return branch.update(whole({**chosen, **own}), x, context)


def _split(weights: Weights, name: str) -> tuple[Weights, Weights]:
    """A branch's stacked weights, and the rest."""
    own = scope(weights, name)
    stacked = {key: value.values for key, value in own.items() if isinstance(value, Stacked)}
    return stacked, {key: value for key, value in own.items() if key not in stacked}


def _layout(tree: Any) -> Any:
    return jax.tree.flatten(jax.tree.map(lambda leaf: f"{leaf.dtype}{leaf.shape}", tree))
