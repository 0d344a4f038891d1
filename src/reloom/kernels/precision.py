"""Which type of operand a device multiplies fastest. A CPU's name and flags do not tell, so there it is measured."""

import functools
import os
import platform
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from reloom.checks import require_choice
from reloom.compile_cache import remembered
from reloom.kernels.dense import dot, matmul

_NARROWEST = 256  # A narrower model spends too little of its time in matmuls to gain.
_LEAST_SPEEDUP = 1.25  # Rounding the operands takes time too.
_MANY_ROWS, _SHAPE = 512, (1024, 2048)
_BEYOND_THE_CACHE = 8  # Matrices. Decoding waits for memory, not for arithmetic.


def native_precision(mesh: Mesh) -> str:
    """That of the matrix units. NVIDIA's have float16 from Volta on, as in a T4, and bfloat16 from Ampere on."""
    kind = mesh.devices.flat[0].platform
    capability = str(getattr(mesh.local_devices[0], "compute_capability", "")) if kind == "gpu" else ""
    generation = int(major) if (major := capability.partition(".")[0]).isdigit() else 0  # AMD's is a name.
    return "bfloat16" if kind == "tpu" or generation >= 8 else "float16" if generation == 7 else "float32"


def fastest_precision(width: int, decodes: bool = False) -> str:
    """For a model of this width, on many tokens at once unless it `decodes`."""
    if chosen := os.environ.get("RELOOM_PRECISION"):
        require_choice("RELOOM_PRECISION", chosen, ("float32", "bfloat16"))
        return chosen
    if width < _NARROWEST:
        return "float32"
    machine = platform.node(), np.show_config("dicts")["SIMD Extensions"], jax.__version__
    speedup = remembered(("bfloat16", decodes, machine), functools.partial(bfloat16_speedup, decodes))
    return "bfloat16" if speedup >= _LEAST_SPEEDUP else "float32"


def bfloat16_speedup(decodes: bool) -> float:
    """Over float32, each in the form that it would run in. They take turns, so that other work slows both alike."""
    rows, count = (1, _BEYOND_THE_CACHE) if decodes else (_MANY_ROWS, 1)
    x = np.ones((rows, _SHAPE[0]), np.float32)
    wide = jax.jit(lambda x, kernels: [matmul(x, kernel) for kernel in kernels])
    narrow = jax.jit(lambda x, tables: [dot(x, table, 1, jnp.bfloat16) for table in tables])
    calls = [
        functools.partial(function, x, [jnp.array(np.ones(shape, dtype)) for _ in range(count)])
        for function, shape, dtype in ((wide, _SHAPE, jnp.float32), (narrow, _SHAPE[::-1], jnp.bfloat16))
    ]
    seconds = [[timeit.timeit(lambda c=c: jax.block_until_ready(c()), number=1) for c in calls] for _ in range(8)]  # type: ignore[misc]
    return float(np.divide(*np.min(seconds, axis=0)))
