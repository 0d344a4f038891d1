"""Generation and scoring ask an accelerator for true float32. They are only traced: a CPU gives it unasked."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.generation import programs
from reloom.kernels.target import unrounded_matmuls
from tests.generation.models import lively_model


def precisions(traced):
    return {"HIGHEST" in line for line in re.findall(r"stablehlo\.dot_general.*", traced.lower().as_text())}


@pytest.mark.parametrize(
    ("backend", "dtype", "chosen", "is_highest"),
    [
        ("tpu", jnp.float32, None, True),
        ("gpu", jnp.float32, None, True),
        ("gpu", jnp.bfloat16, None, False),
        ("gpu", jnp.float32, "tensorfloat32", False),
        ("cpu", jnp.float32, None, False),
    ],
)
def test_only_float32_on_an_accelerator_is_raised(monkeypatch, backend, dtype, chosen, is_highest):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    with jax.default_matmul_precision(chosen), unrounded_matmuls(dtype):
        assert precisions(jax.jit(lambda x: x @ x).trace(np.eye(2, dtype=dtype))) == {is_highest}


def test_every_matmul_of_a_prompt_is_raised(monkeypatch):
    loaded = lively_model().loaded
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    tokens, lengths = np.zeros((1, 11), np.int32), np.ones(1, np.int32)  # A length that no real call has.
    assert precisions(programs._prefill.trace(loaded.model, None, loaded.weights, tokens, lengths, lengths)) == {True}
