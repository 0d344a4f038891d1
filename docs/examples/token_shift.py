import gin
import jax.numpy as jnp

from reloom import layers


class TokenShift(layers.Branch):
    """Adds a projection of the previous token."""

    def weight_specs(self, width):
        return layers.norm_specs("norm", width) | layers.dense_specs("out", width, width)

    def update(self, weights, x, context):
        previous = jnp.roll(layers.norm(weights, "norm", x), 1, axis=1)
        previous = jnp.where(context.positions[..., None] > 0, previous, 0)  # Examples start at position 0.
        return layers.dense(weights, "out", previous, context)


@gin.configurable
def ShiftBlock(d_model, mode="train"):
    return layers.Block(mixer=TokenShift(), mlp=layers.FeedForward(4 * d_model, mode=mode))
