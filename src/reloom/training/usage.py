"""How much of its devices a run uses: their memory, and their rate of matmuls."""

import functools
import math
import resource
import sys
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from reloom.models.language_model import LanguageModel

# The makers' dense bfloat16 TFLOP/s for one JAX device, by `device_kind`.
_PEAK_TFLOPS = {
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
}


def mfu_of(model: LanguageModel, length: int, peak: float) -> Callable[[float, float], float]:
    """Model FLOP utilisation, from the tokens per second and the share of them that are scored."""
    flops, head = model.flops_per_token(length), model.head_flops_per_token()
    return lambda tokens_per_second, scored: tokens_per_second * (flops - (1 - scored) * head) / peak


def peak_flops(mesh: Mesh, dtype: DTypeLike) -> float:
    """Of the whole mesh, per second: the published figure where there is one, and otherwise that of a large matmul."""
    device = mesh.local_devices[0]
    if jnp.dtype(dtype) == jnp.bfloat16 and device.device_kind in _PEAK_TFLOPS:
        return _PEAK_TFLOPS[device.device_kind] * 1e12 * mesh.size
    sharing = len(mesh.local_devices) if device.platform == "cpu" else 1  # Each CPU device runs on all of the cores.
    return _matmul_rate(device, jnp.dtype(dtype)) * mesh.size / sharing


@functools.cache
def _matmul_rate(device: jax.Device, dtype: jnp.dtype) -> float:
    side = 1024 if device.platform == "cpu" else 8192
    x, matmul = jnp.ones((side, side), dtype, device=device), jax.jit(jnp.matmul)
    return 2 * side**3 / min(timeit.repeat(lambda: matmul(x, x).block_until_ready(), number=1, repeat=6))


def peak_memory_bytes(mesh: Mesh) -> float:
    """The most that any of this host's devices has held. For a CPU, it is the process's resident memory."""
    try:
        peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in mesh.local_devices]
    except jax.errors.JaxRuntimeError:  # Devices behind a Pathways proxy do not say.
        return math.nan
    return max(peaks) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
