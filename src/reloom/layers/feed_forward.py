"""The feed-forward branch of attention blocks."""

import jax
import jax.numpy as jnp
from jax import Array

from reloom.checks import require_positive
from reloom.layers.base import Context, Specs, Weights, dense, dense_specs, norm, norm_specs
from reloom.layers.block import TokenwiseBranch
from reloom.layers.options import BlockOptions


def swiglu(x: Array) -> Array:
    value, gate = jnp.split(x, 2, axis=-1)
    return value * jax.nn.silu(gate)


_ACTIVATIONS = {
    "relu": jax.nn.relu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=True),
    "squared_relu": lambda x: jnp.square(jax.nn.relu(x)),
    "swiglu": swiglu,
}


class FeedForward(TokenwiseBranch):
    def __init__(
        self,
        d_ff: int,
        dropout: float = 0.0,
        options: BlockOptions | None = None,
        out_scale: float = 1.0,
        mode: str = "train",
    ) -> None:
        require_positive("sizes", d_ff=d_ff)
        self._options = options or BlockOptions()
        super().__init__(dropout, self._options.chunk_tokens, mode)
        self._d_ff = d_ff
        self._out_scale = out_scale
        self._activation = self._options.activation or "relu"

    @property
    def activation(self) -> str:
        return self._activation

    def weight_specs(self, width: int) -> Specs:
        options = self._options
        hidden = self._d_ff * (2 if self._activation == "swiglu" else 1)
        return {
            **norm_specs("norm", width, options.norm),
            **dense_specs("up", width, hidden, options.init_std, options.bias),
            **dense_specs("down", self._d_ff, width, options.out_std(self._d_ff, self._out_scale), options.bias),
        }

    def transform(self, weights: Weights, x: Array, context: Context) -> Array:
        hidden = dense(weights, "up", norm(weights, "norm", x), context).astype(context.dtype)
        # Keeping only the activation's input halves what the backward pass holds and reads.
        return dense(
            weights, "down", jax.checkpoint(_ACTIVATIONS[self._activation], prevent_cse=False)(hidden), context
        )
