"""The feed-forward branch of attention blocks."""

import jax
import jax.numpy as jnp
from jax import Array

from reloom.checks import require_positive
from reloom.config.model import FeedForwardConfig, Variant
from reloom.config.options import BlockOptions
from reloom.kernels.long_sequences import InPlace, Windowed
from reloom.layers.base import Context, Specs, Weights, dense, dense_specs, norm, norm_specs
from reloom.layers.block import TokenwiseBranch
from reloom.layers.specs import INTO_STREAM


def swiglu(x: Array) -> Array:
    value, gate = jnp.split(x, 2, axis=-1)
    return value * jax.nn.silu(gate)


def geglu(x: Array) -> Array:
    value, gate = jnp.split(x, 2, axis=-1)
    return value * jax.nn.gelu(gate, approximate=True)


_ACTIVATIONS = {
    "relu": jax.nn.relu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=True),
    "squared_relu": lambda x: jnp.square(jax.nn.relu(x)),
    "swiglu": swiglu,
    "geglu": geglu,
}


class FeedForward(TokenwiseBranch):
    def __init__(
        self,
        d_ff: int,
        dropout: float = 0.0,
        options: BlockOptions | None = None,
        out_scale: float = 1.0,
        mode: str = "train",
        *,
        variant: Variant | None = None,
    ) -> None:
        require_positive("sizes", d_ff=d_ff)
        self._options = options or BlockOptions()
        super().__init__(dropout, self._options.chunk_tokens, mode)
        self._d_ff = d_ff
        self._out_scale = out_scale
        self._variant = variant or Variant()
        self._activation = self._options.activation or "relu"

    @property
    def activation(self) -> str:
        return self._activation

    def config(self) -> FeedForwardConfig:
        variant = None if self._variant == Variant() else self._variant
        return FeedForwardConfig("feed_forward", self._d_ff, self._dropout, self._options, self._out_scale, variant)

    def weight_specs(self, width: int) -> Specs:
        options, d_ff = self._options, self._d_ff
        hidden: int | dict[str, int] = {"up": d_ff, "gate": d_ff} if self._activation.endswith("glu") else d_ff
        return {
            **(norm_specs("norm", width, options.norm) if self._variant.pre_norm else {}),
            **dense_specs("up", width, hidden, options.init_std, options.bias),
            **dense_specs("down", d_ff, width, options.out_std(d_ff, self._out_scale), options.bias, INTO_STREAM),
            **(norm_specs("post_norm", width, options.norm) if options.post_norm else {}),
        }

    def in_place(self, context: Context) -> InPlace | None:
        if self._dropout or type(self) is not FeedForward:
            return None
        return Windowed(lambda weights, x, positions: self.update(weights, x, context.at(positions)), 0)

    def transform(self, weights: Weights, x: Array, context: Context) -> Array:
        eps = self._options.norm_eps
        hidden = dense(weights, "up", norm(weights, "norm", x, eps) if self._variant.pre_norm else x, context).astype(
            context.dtype
        )
        inner = "float32" if hidden.dtype == "float16" else hidden.dtype  # GELU's cube would overflow.
        # Keeping only the activation's input halves what the backward pass holds and reads.
        activate = jax.checkpoint(lambda x: _ACTIVATIONS[self._activation](x.astype(inner)), prevent_cse=False)
        y = dense(weights, "down", activate(hidden), context)
        y = norm(weights, "post_norm", y, eps) if self._options.post_norm else y
        return y if self._variant.multiplier == 1 else y * self._variant.multiplier
