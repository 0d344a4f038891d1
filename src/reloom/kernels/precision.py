"""Makes float32 mean float32 on accelerators, whose matmuls otherwise round their operands to TF32 or bfloat16."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


@contextlib.contextmanager
def unrounded_matmuls(dtype: DTypeLike = jnp.float32) -> Iterator[None]:
    """Around the tracing of a program that computes in `dtype`. A precision that the user has given JAX stands."""
    would_round = jnp.dtype(dtype) == jnp.float32 and jax.default_backend() != "cpu"
    chosen = jax.config.values["jax_default_matmul_precision"]
    with jax.default_matmul_precision(chosen or ("highest" if would_round else None)):
        yield
