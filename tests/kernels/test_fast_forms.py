"""In a CPU's compiled program, narrow matmuls keep their narrow operands and go to its matmul library.

XLA decides that alike on every x86 CPU, so it can be checked on one that has no bfloat16 instructions.
"""

import collections
import re

import jax
import jax.numpy as jnp
import pytest

from reloom.kernels.dense import matmul
from reloom.layers import Context
from reloom.layers.rounding import held_shapes, with_rounding
from tests.tiny import tiny_model

WIDE = "data.max_length = 128\nsizes.d_model = 64\nsizes.n_layers = 1\nsizes.d_ff = 128\n"
LONG_WINDOWS = "LocalBlock.window = 32\nLSHBlock.window = 32\nsizes.n_layers = 2\n"


def operand_types(function, *arguments):
    """How many matmuls have each type of operand. One that is outside the library counts as 'slow'."""
    text, found = jax.jit(function).lower(*arguments).compile().as_text(), collections.Counter()
    for computation in re.split(r"\n(?=\S)", text):
        for left in re.findall(r" dot\((%[\w.-]+),", computation):
            is_fast = re.search(rf"calls={re.escape(computation.split()[0])},.*ynn", text)
            found[re.search(rf"{re.escape(left)} = (\w+)", computation)[1] if is_fast else "slow"] += 1
    return found


@pytest.mark.parametrize(("name", "extra"), [("llama", "lora.rank = 16\n"), ("gpt2", ""), ("reformer", LONG_WINDOWS)])
def test_every_matmul_of_a_step_in_bfloat16(name, extra):
    model, tokens = tiny_model(name, extra=WIDE + extra), jnp.zeros((2, 128), jnp.int32)
    context = Context(jnp.tile(jnp.arange(128), (2, 1)), jnp.uint32(0), dtype=jnp.bfloat16)
    gradient = jax.grad(lambda weights, ids: model.loss(weights, ids, ids, jnp.ones(ids.shape), context)[0])
    found = operand_types(gradient, model.weight_shapes(), tokens)
    assert found.pop("bf16") > 15 and found == ({"f32": 1} if name == "reformer" else {})  # LSH hashes exactly.


def test_a_single_row_in_bfloat16():
    assert operand_types(lambda x, w: matmul(x, w, jnp.bfloat16), jnp.ones((1, 256)), jnp.ones((256, 512))) == {
        "bf16": 1
    }


@pytest.mark.parametrize(("kind", "operands"), [("bfloat16", "bf16"), ("int8", "s8")])
def test_every_kernel_of_one_token(kind, operands):
    model = tiny_model("llama", extra=WIDE + "sizes.d_model = 256\nsizes.d_ff = 256\n")
    weights, one = held_shapes(with_rounding(model.specs(), kind), jnp.bfloat16), jnp.ones(1, jnp.int32)
    cache = jax.eval_shape(lambda weights: model.prefill(weights, one[None], one, 8)[1], weights)
    assert operand_types(model.decode, weights, cache, one, one)[operands] == 5
