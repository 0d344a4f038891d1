"""Attention through cuDNN's fused kernel, on GPUs where it applies."""

import concurrent.futures
import functools
import logging

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels.chunks import pad_axis, rounded_up
from reloom.kernels.portable_attention import full_attention

logger = logging.getLogger(__name__)

_MULTIPLE = 64
# JAX has no public way to tell cuDNN where packed examples start but a mask, which costs 2 bytes for each pair.
_MOST_KEYS = 8192


def applies(q: Array, k: Array, causal: bool, window: int | None) -> bool:
    _, heads, length, depth = q.shape
    chunk = _chunk(length, window)
    fits = length == k.shape[2] and (2 * chunk or length) <= _MOST_KEYS and depth <= 256 and depth % 8 == 0
    return q.dtype == jnp.bfloat16 and fits and _works(depth, heads // k.shape[1], causal, chunk > 0)


def fused_attention(
    q: Array, k: Array, v: Array, first: Array, last: Array, *, causal: bool = False, window: int | None = None
) -> Array:
    """As `attention`, on one device."""
    batch, _, length, _ = q.shape
    if window:  # Before release 9.10.2, cuDNN refuses a window of its own beside a mask.
        first = jnp.maximum(first, last - window + 1)
    chunk = _chunk(length, window)
    size = chunk or rounded_up(length, _MULTIPLE)

    def in_chunks(x: Array) -> Array:
        return pad_axis(x, 1, rounded_up(length, size)).reshape(batch, -1, size, *x.shape[2:])

    q, k, v = (in_chunks(x.swapaxes(1, 2)) for x in (q, k, v))
    if chunk:  # Each chunk reads the one before it and itself. The first chunk's ranges never reach back.
        origin = (jnp.arange(length) // chunk - 1) * chunk
        first, last = jnp.maximum(first, 0) - origin, last - origin
        k, v = (jnp.concatenate([jnp.roll(x, 1, axis=1), x], axis=2) for x in (k, v))
    q, k, v, first, last = (x.reshape(-1, *x.shape[2:]) for x in (q, k, v, in_chunks(first), in_chunks(last)))
    keys = jnp.arange(k.shape[1])
    visible = (keys >= first[:, None, :, None]) & (keys <= last[:, None, :, None])
    # The mask is causal already, but only `is_causal` makes the kernel skip the blocks beyond the diagonal.
    out = jax.nn.dot_product_attention(
        q, k, v, mask=visible, scale=1.0, is_causal=causal and not chunk, implementation="cudnn"
    )
    return out.reshape(batch, -1, *out.shape[2:])[:, :length].swapaxes(1, 2)


def _chunk(length: int, window: int | None) -> int:
    """How many queries of local attention go together, or 0 where the whole sequence is no more work."""
    chunk = rounded_up(window or length, _MULTIPLE)
    return chunk if 4 * chunk <= length else 0


@functools.cache
def _works(depth: int, group: int, causal: bool, is_chunked: bool) -> bool:
    """Support depends on the card and the cuDNN release, so try each form once, value and gradient."""
    window = _MULTIPLE if is_chunked else None

    def difference() -> Array:
        x = jax.random.normal(jax.random.key(0), (2, 2 * group, 4 * _MULTIPLE, depth)) * depth**-0.25
        last = jnp.tile(jnp.arange(x.shape[2]), (2, 1))
        first = last // 100 * 100

        def fused(x: Array) -> Array:
            shared = x[:, ::group]
            return fused_attention(x, shared, shared, first, last, causal=causal, window=window).astype(jnp.float32)

        def portable(x: Array) -> Array:
            shared, oldest = jnp.repeat(x[:, ::group], group, axis=1), last - (window or x.shape[2]) + 1
            return full_attention(x, shared, shared, jnp.maximum(first, oldest), last, causal=True)

        results = []
        for kernel in (fused, portable):
            out, pull_back = jax.vjp(kernel, x.astype(jnp.bfloat16))
            results.append(jnp.stack([out, pull_back(out)[0]]))
        return jnp.linalg.norm(results[0] - results[1]) / jnp.linalg.norm(results[1])

    try:
        with concurrent.futures.ThreadPoolExecutor(1) as apart:  # This thread is tracing a step for the whole mesh.
            error = apart.submit(lambda: float(jax.jit(difference)())).result()
    except (RuntimeError, ValueError, NotImplementedError) as refusal:
        logger.warning(f"cuDNN attention is unavailable ({refusal}); using the portable kernel.")
        return False
    if not error < 0.05:
        logger.warning(f"cuDNN attention differs from the portable kernel by {error:.0%}; using the portable one.")
    return error < 0.05
