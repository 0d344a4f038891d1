"""Tries a fused attention kernel on a small input. Whether one runs depends on the chip and its libraries' releases."""

import concurrent.futures
import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from reloom.kernels.portable_attention import full_attention

logger = logging.getLogger(__name__)

LENGTH = 256
_MOST_ERROR = 0.05


def passes(
    name: str,
    kernel: Callable[..., Array],
    dtype: DTypeLike,
    depth: int,
    group: int,
    window: int | None = None,
    example: int = 100,
    instead: str = "the portable kernel",
) -> bool:
    """Whether `kernel(q, k, v, first, last)` gives the portable kernel's value and gradient. It logs which will run.

    `group` queries share each key, and a row is packed with examples of `example` tokens.
    """

    def difference() -> Array:
        x = jax.random.normal(jax.random.key(0), (2, 2 * group, LENGTH, depth)) * depth**-0.25
        last = jnp.tile(jnp.arange(LENGTH), (2, 1))
        first = last // example * example

        def fused(x: Array) -> Array:
            return kernel(x, x[:, ::group], x[:, ::group], first, last).astype(jnp.float32)

        def portable(x: Array) -> Array:
            oldest = jnp.maximum(first, last - (window or LENGTH) + 1)
            return full_attention(x, x[:, ::group], x[:, ::group], oldest, last, causal=True)

        results = []
        for function in (fused, portable):
            out, pull_back = jax.vjp(function, x.astype(dtype))
            results.append(jnp.stack([out, pull_back(out)[0]]))
        return jnp.linalg.norm(results[0] - results[1]) / jnp.linalg.norm(results[1])

    try:
        with concurrent.futures.ThreadPoolExecutor(1) as apart:  # This thread is tracing a step for the whole mesh.
            error = apart.submit(lambda: float(jax.jit(difference)())).result()
    except Exception as refusal:  # Pallas, Mosaic, XLA and cuDNN each raise their own kinds.
        level = logging.INFO if isinstance(refusal, NotImplementedError) else logging.WARNING  # An older chip.
        logger.log(level, f"{name} is unavailable ({' '.join(str(refusal).split())[:300]}); using {instead}.")
        return False
    if error < _MOST_ERROR:
        logger.info(f"Using {name}.")
    else:
        logger.warning(f"{name} differs from the portable kernel by {error:.0%}; using {instead}.")
    return error < _MOST_ERROR
