"""What the compiler plans to hold as a stack deepens. The plan is the same on every run."""

import jax
import jax.numpy as jnp
import pytest

from reloom.config import session
from reloom.config.options import Recompute
from reloom.config.statements import parse
from reloom.layers import Context
from reloom.layers.stack import Stack
from reloom.models import LocalBlock

X = jax.ShapeDtypeStruct((1, 8192, 16), jnp.float32)  # Long enough to be cut into chunks.


def temporary_streams(layers, reversible):
    with session.in_force(parse("recompute.mixer = 'all'\nrecompute.mlp = 'all'", "test")):
        blocks = [LocalBlock(16, d_model=16, n_heads=2, d_ff=64) for _ in range(layers)]
        stack = Stack("blocks", blocks, reversible, Recompute())
    weights = {name: jax.ShapeDtypeStruct(spec.shape, X.dtype) for name, spec in stack.weight_specs(16).items()}

    def objective(weights, x):
        return jnp.sum(sum(stack.apply(weights, x, Context.whole_rows(x, jnp.uint32(0)))) ** 2)

    compiled = jax.jit(jax.grad(objective)).lower(weights, X).compile()
    return compiled.memory_analysis().temp_size_in_bytes / (X.size * X.dtype.itemsize)


@pytest.mark.parametrize(("reversible", "inputs_kept"), [(True, 0), (False, 2)], ids=["reversible", "recomputed"])
def test_a_layer_adds_only_the_inputs_that_it_is_recomputed_from(reversible, inputs_kept):
    growth = (temporary_streams(5, reversible) - temporary_streams(2, reversible)) / 3
    assert growth < inputs_kept + 1
