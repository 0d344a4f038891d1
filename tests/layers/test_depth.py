"""What the compiler plans to hold as a stack deepens. The plan is the same on every run."""

import jax
import jax.numpy as jnp
import pytest

from reloom.config import session
from reloom.config.options import Recompute
from reloom.config.statements import parse
from reloom.kernels.long_sequences import compiler_options
from reloom.layers import Context
from reloom.layers.stack import Stack
from reloom.models import LocalBlock, LSHBlock

X = jax.ShapeDtypeStruct((1, 8192, 16), jnp.float32)  # Long enough to be cut into chunks.


def temporary_streams(layers, reversible):
    with session.in_force(parse("recompute.mixer = 'all'\nrecompute.mlp = 'all'", "test")):
        blocks = [LocalBlock(16, d_model=16, n_heads=2, d_ff=64) for _ in range(layers)]
        stack = Stack("blocks", blocks, reversible, Recompute())
    return streams_held(stack, X)


def streams_held(stack, x):
    weights = {name: jax.ShapeDtypeStruct(spec.shape, x.dtype) for name, spec in stack.weight_specs(x.shape[2]).items()}

    def objective(weights, x):
        return jnp.sum(sum(stack.apply(weights, x, Context.whole_rows(x, jnp.uint32(0)))) ** 2)

    compiled = jax.jit(jax.grad(objective)).lower(weights, x).compile(compiler_options(x.shape[1]))
    return compiled.memory_analysis().temp_size_in_bytes / (x.size * x.dtype.itemsize)


@pytest.mark.parametrize(("reversible", "inputs_kept"), [(True, 0), (False, 2)], ids=["reversible", "recomputed"])
@pytest.mark.exhaustive_but("reversible")
def test_a_layer_adds_only_the_inputs_that_it_is_recomputed_from(reversible, inputs_kept):
    growth = (temporary_streams(5, reversible) - temporary_streams(2, reversible)) / 3
    assert growth < inputs_kept + 1


def test_a_long_reversible_step_holds_four_streams_and_five_sets_of_heads():
    with session.in_force(parse("", "test")):
        stack = Stack("blocks", [LSHBlock(64, 1, 64, d_model=256, n_heads=2, d_head=64, d_ff=512)], reversible=True)
    assert streams_held(stack, jax.ShapeDtypeStruct((1, 2**20, 256), jnp.float32)) < 4 + 5 / 2 + 0.25
