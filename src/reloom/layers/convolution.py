"""LFM2's mixer: a short causal convolution between two gates."""

import jax.numpy as jnp
from jax import Array

from reloom.config.model import ConvolutionConfig
from reloom.config.options import BlockOptions
from reloom.kernels.delta_rule import next_history, short_convolution
from reloom.layers.base import Context, Specs, Weights, dense, dense_specs, norm, norm_specs
from reloom.layers.block import Branch, Cache
from reloom.layers.specs import INTO_STREAM, Spec


class GatedConvolution(Branch):
    """The cache is the convolution's last inputs."""

    has_cache = True

    def __init__(self, conv_size: int, dropout: float, options: BlockOptions, out_scale: float, mode: str) -> None:
        super().__init__(mode)
        self._conv_size, self._dropout, self._options, self._out_scale = conv_size, dropout, options, out_scale

    def config(self) -> ConvolutionConfig:
        return ConvolutionConfig("convolution", self._conv_size, self._dropout, self._options, self._out_scale)

    def weight_specs(self, width: int) -> Specs:
        options = self._options
        return {
            **norm_specs("norm", width, options.norm),
            **dense_specs("up", width, 3 * width, options.init_std, options.bias),
            "conv.filters": Spec((self._conv_size, width), self._conv_size**-0.5, axes=(None, "hidden")),
            **({"conv.bias": Spec((width,))} if options.bias else {}),
            **dense_specs("out", width, width, options.out_std(width, self._out_scale), options.bias, INTO_STREAM),
        }

    def extend(self, weights: Weights, x: Array, context: Context, cache: Cache, lengths: Array) -> tuple[Array, Cache]:
        normed = norm(weights, "norm", x, self._options.norm_eps)
        before, after, values = jnp.split(dense(weights, "up", normed, context), 3, axis=-1)
        inputs = before * values
        mixed = short_convolution(inputs, weights["conv.filters"], context.positions, cache) + weights.get(
            "conv.bias", 0
        )
        return dense(weights, "out", after * mixed, context), next_history(inputs, lengths, self._conv_size, cache)

    def extendable_span(self, capacity: int) -> int:
        return 1  # Each token pushes an input out, so the cache cannot be rewound.

    def prefill(
        self, weights: Weights, x: Array, context: Context, lengths: Array, capacity: int
    ) -> tuple[Array, Cache]:
        return self.extend(weights, x, context, None, lengths)

    def decode(self, weights: Weights, x: Array, context: Context, cache: Cache) -> tuple[Array, Cache]:
        return self.extend(weights, x, context, cache, jnp.ones(len(x), jnp.int32))

    def update(self, weights: Weights, x: Array, context: Context) -> Array:
        y, _ = self.extend(weights, x, context, None, jnp.full(len(x), x.shape[1]))
        return context.dropout(y, self._dropout)
