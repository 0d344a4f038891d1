"""Chooses the kernel for full and local attention: splash on TPUs, cuDNN on GPUs, or the portable ones."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from reloom.kernels import cudnn_attention, splash_attention
from reloom.kernels.dropout import dropout
from reloom.kernels.portable_attention import banded_attention, full_attention
from reloom.kernels.target import platform
from reloom.parallel.sharding import BATCH_AXES

FUSED_KERNELS = {"tpu": splash_attention, "gpu": cudnn_attention}


def attention(
    q: Array,
    k: Array,
    v: Array,
    first: Array,
    last: Array,
    seed: Array | None = None,
    *,
    causal: bool,
    window: int | None = None,
    rate: float = 0.0,
    cap: float | None = None,
    kernel: str = "auto",
) -> Array:
    """q [batch, heads, time, d], already scaled; k, v may have fewer heads; first, last [batch, time] -> float32.

    `causal` promises that `first` is the start of the query's example and `last` its own place. Only then may a
    `window` narrow the range to the latest keys. `kernel` is a value of `run.attention_kernel`. Only the portable
    kernels have a soft `cap` on the logits.
    """
    drops = seed is not None and rate > 0
    fused = FUSED_KERNELS.get(platform()) if kernel == "fused" or (kernel == "auto" and not drops) else None
    if fused is None or cap or not fused.applies(q, k, causal, window):
        if window is None:
            return full_attention(q, k, v, first, last, seed, causal=causal, rate=rate, cap=cap)
        k, v = _repeated(k, q.shape[1]), _repeated(v, q.shape[1])
        places = jnp.arange(q.shape[2])
        first = jnp.maximum(first, places - window + 1)[:, None]
        return banded_attention(q, k, v, first, places, seed, window=window, rate=rate, cap=cap)[0]
    if drops:  # No fused kernel drops single weights. Dropping a value drops its weight for every query, as T5 does.
        v = (v * dropout(jnp.ones((*v.shape[:-1], 1)), rate, seed)).astype(v.dtype)
    run = functools.partial(fused.fused_attention, causal=causal, window=window)
    return _on_each_device(run, q, k, v, first, last).astype(jnp.float32)


def _repeated(heads: Array, count: int) -> Array:
    return jnp.repeat(heads, count // heads.shape[1], axis=1) if count > heads.shape[1] else heads


def _on_each_device(kernel: Callable[..., Array], q: Array, k: Array, v: Array, first: Array, last: Array) -> Array:
    """XLA cannot split a fused kernel itself, so each device is given whole sequences and heads of q, k and v alike."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = set(mesh.auto_axes)  # An enclosing `shard_map` has already split the arrays over the others.
    if not axes:
        return kernel(q, k, v, first, last)
    batch_axes = tuple(axis for axis in BATCH_AXES if axis in axes)
    splits_heads = "tensor" in axes and q.shape[1] % mesh.shape["tensor"] == 0
    if splits_heads:
        k, v = (_repeated(x, math.lcm(x.shape[1], mesh.shape["tensor"])) for x in (k, v))
    heads, ranges = PartitionSpec(batch_axes, "tensor" if splits_heads else None), PartitionSpec(batch_axes)
    specs = heads, heads, heads, ranges, ranges
    mapped = jax.shard_map(kernel, in_specs=specs, out_specs=heads, axis_names=axes, check_vma=False)
    return mapped(q, k, v, first, last)
