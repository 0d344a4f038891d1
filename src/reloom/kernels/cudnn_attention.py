"""Full attention through cuDNN's fused kernel, on GPUs where it applies."""

import functools
import logging

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.full_attention import full_attention

logger = logging.getLogger(__name__)

# Packed examples reach cuDNN as a length-by-length mask, which longer sequences cannot afford.
_LONGEST_ROW = 2048


def fused_attention(q: Array, k: Array, v: Array, first: Array, last: Array) -> Array:
    """As `full_attention`, without dropout."""
    keys = jnp.arange(k.shape[2])
    visible = (keys >= first[:, None, :, None]) & (keys <= last[:, None, :, None])
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    out = jax.nn.dot_product_attention(q, k, v, mask=visible, scale=1.0, implementation="cudnn")
    return out.swapaxes(1, 2).astype(jnp.float32)


def applies(q: Array, k: Array, has_dropout: bool) -> bool:
    _, _, length, depth = q.shape
    fits = q.shape == k.shape and length <= _LONGEST_ROW and length % 64 == 0 and depth <= 128 and depth % 8 == 0
    return jax.default_backend() == "gpu" and q.dtype == jnp.bfloat16 and fits and not has_dropout and _works(depth)


@functools.cache
def _works(depth: int) -> bool:
    """Support depends on the card and the cuDNN release, so try it once, value and gradient."""

    def difference() -> Array:
        x = (jax.random.normal(jax.random.key(0), (2, 2, 64, depth)) * depth**-0.25).astype(jnp.bfloat16)
        last = jnp.tile(jnp.arange(64), (2, 1))
        results = []
        for kernel in (fused_attention, functools.partial(full_attention, causal=True)):
            out, pull_back = jax.vjp(lambda x, kernel=kernel: kernel(x, x, x, last // 24 * 24, last), x)
            results.append(jnp.stack([out, pull_back(out)[0]]))
        return jnp.linalg.norm(results[0] - results[1]) / jnp.linalg.norm(results[1])

    try:
        error = float(jax.jit(difference).lower().compile()())
    except (RuntimeError, ValueError, NotImplementedError) as refusal:
        logger.warning(f"cuDNN attention is unavailable ({refusal}); using the portable kernel.")
        return False
    if not error < 0.05:
        logger.warning(f"cuDNN attention differs from the portable kernel by {error:.0%}; using the portable one.")
    return error < 0.05
