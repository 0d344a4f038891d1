"""Gives any Trax layer named weights and a pure `apply`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from reloom.compat import tl, trax
from reloom.errors import UserError
from reloom.layers.base import Context, Weights
from reloom.layers.block import Branch
from reloom.layers.specs import Spec, Specs
from reloom.parallel.sharding import batch_shard_index


class StockLayer:
    """A weight is named by its path through the layer's sublayers, such as `4.0.1`.

    Trax sizes a layer's state by the batch that it was initialised with, so each call initialises afresh.
    Under `jit` the unused weights cost nothing. No state is carried from one step to the next.
    """

    def __init__(self, build: Callable[[str], Any]) -> None:
        self._layers = {mode: build(mode) for mode in ("train", "eval")}

    @property
    def layer(self) -> Any:
        return self._layers["eval"]

    def owner(self, name: str) -> Any:
        """The innermost layer that holds a weight."""
        layer = self.layer
        for step in name.split("."):
            if step.isdecimal() and int(step) < len(layer.sublayers):
                layer = layer.sublayers[int(step)]
        return layer

    def _init(self, mode: str, x: Any, key: Array) -> tuple[Any, Any]:
        try:
            return self._layers[mode].init(trax.shapes.signature(x), rng=key)
        except trax.layers.LayerError as error:
            cause = str(error).strip().splitlines()[-1].strip()
            raise UserError(
                f"Trax cannot build {self.layer.name} for inputs of shape {x.shape}: {cause}\n"
                "Check its gin bindings and sizes. -max_length must be a multiple of each chunk_len, "
                "and equal the product of any axial shape."
            ) from error

    def initial_weights(self, x: Any, key: Array) -> dict[str, Array]:
        return {name: leaf for name, leaf in _named_leaves(self._init("eval", x, key)[0]) if _is_weight(leaf)}

    def weight_shapes(self, x: Any) -> dict[str, jax.ShapeDtypeStruct]:
        return jax.eval_shape(lambda: self.initial_weights(x, jax.random.PRNGKey(0)))

    def apply(self, weights: Weights, x: Array, context: Context) -> Array:
        seed = context.dropout_seed
        mode, key = ("eval", jax.random.PRNGKey(0)) if seed is None else ("train", jax.random.PRNGKey(seed))
        if seed is not None and (shard := batch_shard_index()) is not None:
            key = jax.random.fold_in(key, shard)  # Or every device would drop the same elements.
        template, state = self._init(mode, x, key)
        leaves = [weights[name] if _is_weight(leaf) else leaf for name, leaf in _named_leaves(template)]
        return self._layers[mode].pure_fn(x, jax.tree.unflatten(jax.tree.structure(template), leaves), state, key)[0]


def _is_weight(leaf: Any) -> bool:
    return hasattr(leaf, "shape")


def _named_leaves(tree: Any) -> list[tuple[str, Any]]:
    paths = jax.tree.leaves_with_path(tree)
    return [(jax.tree_util.keystr(path, simple=True, separator=".") or "weight", leaf) for path, leaf in paths]


@dataclasses.dataclass(frozen=True)
class _StockSpec(Spec):
    draw: Callable[[Array], Array] = jnp.asarray

    def sample(self, key: Array) -> Array:
        return self.draw(key)


def stock_specs(stock: StockLayer, x: jax.ShapeDtypeStruct) -> Specs:
    def spec(name: str, shape: tuple[int, ...]) -> Spec:
        is_kernel = len(shape) == 2 and isinstance(stock.owner(name), tl.Dense)
        return _StockSpec(
            shape, draw=lambda key: stock.initial_weights(x, key)[name], role="trax_matrix" if is_kernel else None
        )

    return {name: spec(name, weight.shape) for name, weight in stock.weight_shapes(x).items()}


class StockBranch(Branch):
    """A user's Trax layer as a block. It cannot know where packed examples start, and has no cache."""

    packs = False

    def __init__(self, build: Callable[[str], Any], max_len: int, mode: str = "train") -> None:
        self._stock = StockLayer(build)
        super().__init__(mode, (self._stock.layer,))
        self._max_len = max_len

    def weight_specs(self, width: int) -> Specs:
        return stock_specs(self._stock, jax.ShapeDtypeStruct((1, self._max_len, width), jnp.float32))

    def update(self, weights: Weights, x: Array, context: Context) -> Array:
        return self._stock.apply(weights, x, context) - x
