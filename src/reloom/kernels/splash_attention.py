"""Causal attention through JAX's splash kernel for TPUs. Elsewhere Pallas interprets it, which only tests do."""

import functools

import jax
from jax import Array
from jax.typing import DTypeLike

from reloom.kernels import trial
from reloom.kernels.chunks import pad_axis, rounded_up
from reloom.kernels.target import platform

_LANES = 128  # Every block is a multiple of this.
_LARGEST_BLOCK = 512
_HEAD_MULTIPLE, _LARGEST_HEAD = 64, 256
_LONGEST = 65_536  # The kernel's tables of blocks grow with the square of the length, and are made while tracing.


def applies(q: Array, k: Array, causal: bool, window: int | None) -> bool:
    """Segment ids cannot express an encoder's ranges, which overlap in a conversation."""
    _, heads, length, depth = q.shape
    fits = causal and _LANES <= length <= _LONGEST and depth <= _LARGEST_HEAD
    is_absent = platform() != jax.default_backend()  # -topology compiles for chips that nothing can be tried on.
    return fits and (is_absent or _works(q.dtype, depth, heads // k.shape[1]))


def fused_attention(
    q: Array, k: Array, v: Array, first: Array, last: Array, *, causal: bool, window: int | None = None
) -> Array:
    """As `attention`, on one device. Blocks beyond the diagonal or the window are skipped."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import, and only TPUs need it.

    _, heads, length, depth = q.shape
    # Blocks are as even as they can be, and no wider than the window needs, as a query's block reads two of them.
    largest = min(_LARGEST_BLOCK, rounded_up(window or length, _LANES))
    count = -(-length // largest)
    block = rounded_up(-(-length // count), _LANES)
    shape = count * block, count * block
    mask = splash.LocalMask(shape, (window - 1, 0), offset=0) if window else splash.CausalMask(shape)
    sizes = splash.BlockSizes(block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=sizes, interpret=platform() != "tpu"
    )
    # Padding comes last, so only padding sees it. An example's start serves as its id.
    q, k, v = (pad_axis(pad_axis(x, 2, shape[0]), 3, rounded_up(depth, _HEAD_MULTIPLE)) for x in (q, k, v))
    ids = pad_axis(first, 1, shape[0])
    return jax.vmap(kernel)(q, k, v, splash.SegmentIds(ids, ids))[:, :, :length, :depth]


@functools.cache
def _works(dtype: DTypeLike, depth: int, group: int) -> bool:
    """Pallas refuses a libtpu that is much older than JAX."""
    return trial.passes("splash attention", functools.partial(fused_attention, causal=True), dtype, depth, group)
