"""The loss scale of float16, whose range would otherwise round small gradients to zero."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Gradients = tuple[dict[str, Array], dict[str, Array]]  # An objective's sums, and its gradient.
# What multiplies the summed loss, in the order of trying. It is not the mean, so they suit a batch of any size.
SCALES = (2.0**4, 2.0**-2, 2.0**-8)


def with_loss_scale(gradients: Callable[[Array], Gradients], scored: Array) -> Gradients:
    """`gradients(scored)`, whose argument divides the summed loss. After an overflow it runs again at a lower scale.

    So no batch is lost, and since every step starts at the same scale, a checkpoint need not hold one.
    """

    def attempt(carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Gradients]:
        tried = carry[1]
        scale = jnp.array(SCALES)[tried]
        sums, grads = traced_once(1 / scale)
        grads = {name: grad / (scale * scored) for name, grad in grads.items()}
        is_finite = jnp.stack([jnp.isfinite(grad).all() for grad in grads.values()]).all()
        # No scale mends an overflow in the forward pass.
        return ~is_finite & jnp.isfinite(sums["loss"]) & (tried + 1 < len(SCALES)), tried + 1, (sums, grads)

    traced_once = jax.jit(gradients)
    nothing = jax.tree.map(jnp.zeros_like, traced_once.eval_shape(jnp.zeros((), jnp.float32)))
    return jax.lax.while_loop(lambda carry: carry[0], attempt, (jnp.bool(True), jnp.int32(0), nothing))[2]
