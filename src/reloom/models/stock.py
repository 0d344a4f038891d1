"""Trax's own language models, such as `ReformerLM` and `TransformerLM`, behind Reloom's interface."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.chunks import pad_axis
from reloom.kernels.cross_entropy import cross_entropy
from reloom.layers.base import Context, Specs, Weights
from reloom.layers.stock import StockLayer, stock_specs
from reloom.models.language_model import LanguageModel, Sums


def _all_layers(layer: Any) -> Iterator[Any]:
    yield layer
    for sublayer in layer.sublayers:
        yield from _all_layers(sublayer)


class StockModel(LanguageModel):
    def __init__(self, build: Callable[[str], Any], vocab_size: int, max_len: int, mode: str, name: str) -> None:
        self._stock = StockLayer(build)
        super().__init__(vocab_size, max_len, mode, (self._stock.layer,), name)
        self._sequence = jax.ShapeDtypeStruct((1, max_len), jnp.int32)
        self._specs = stock_specs(self._stock, self._sequence)

    @property
    def stock(self) -> StockLayer:
        return self._stock

    @property
    def has_lsh(self) -> bool:
        return any("LSH" in type(layer).__name__ for layer in _all_layers(self._stock.layer))

    def weight_specs(self, width: int) -> Specs:
        return self._specs

    def flops_per_token(self, length: int) -> int:
        matrices = [spec.shape for spec in self._specs.values() if len(spec.shape) > 1]
        return 6 * sum(math.prod(shape) for shape in matrices[1:])  # The first is the embedding, a look-up.

    def initial_weights(self, seed: int, shardings: Mapping[str, Any] | None = None) -> dict[str, Array]:
        def create(key: Array) -> dict[str, Array]:
            weights = self._stock.initial_weights(self._sequence, key)
            return weights if shardings is None else {name: weights[name] for name in shardings}

        return jax.jit(create, out_shardings=shardings)(jax.random.PRNGKey(seed))

    def apply(self, weights: Weights, x: Array, context: Context) -> Array:
        # Trax shifts its input right itself, with 0 for our first token. Its chunks need sequences of the full length.
        self.check_length(x.shape[1])
        return self._stock.apply(weights, pad_axis(x[:, 1:], 1, self._built_len), context)[:, : x.shape[1]]

    def loss(
        self, weights: Weights, tokens: Array, targets: Array, mask: Array, context: Context, smoothing: float = 0.0
    ) -> tuple[Array, Sums]:
        return cross_entropy(self.apply(weights, tokens, context), targets, mask, self.vocab_size, smoothing)
