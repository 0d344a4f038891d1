import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.layers import rounding
from reloom.layers.rounding import bytes_of, held_shapes, hold
from reloom.layers.specs import Spec
from reloom.layers.weights import project

random = np.random.default_rng(0)
# The relative error of rounding normal values to so many levels, with a margin.
ERRORS = {"bfloat16": 0.003, "int8": 0.012, "int4": 0.1}


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def held(kernel, kind, role="matrix"):
    return hold(kernel, Spec(kernel.shape, role=role, rounding=kind), "bfloat16" if kind == "bfloat16" else "float32")


@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize(("rows", "inputs"), [(1, 128), (5, 24)])
def test_a_rounded_kernel_and_its_gradient_are_those_of_its_plain_form(kind, rows, inputs, monkeypatch):
    monkeypatch.setattr(rounding, "_MOST_WIDENED", 200)  # So that it is rounded and widened in parts.
    kernel, x, grad = normal(inputs, 42), normal(1, rows, inputs), normal(1, rows, 42)
    kernel[:, 3] = 0  # As a head's padding is.

    @jax.jit
    def run(form):
        y, pull_back = jax.vjp(lambda x: project(x, form, jnp.float32), x)
        return jnp.asarray(form), y, *pull_back(grad)

    plain, y, x_grad = run(held(kernel, kind))
    assert 0 < error(plain, kernel) < ERRORS[kind] and not plain[:, 3].any()
    assert error(y, x @ plain) < (1e-5 if kind == "int4" else ERRORS[kind])  # The others round `x` too.
    assert error(x_grad, grad @ plain.T) < (ERRORS[kind] if kind == "bfloat16" else 1e-5)


def test_one_huge_input_does_not_drown_the_others():
    kernel, x = normal(64, 32), normal(2, 64)
    x[:, 7], kernel[7] = 300, 0  # With one plain scale for the row, most of the others would become 0.
    form = held(kernel, "int8")
    assert error(project(x, form, jnp.float32), x @ jnp.asarray(form)) < 0.15


def test_an_embedding_gives_its_rows_and_serves_as_a_head():
    table, ids, x = normal(50, 64), np.array([[3, 49, 3]]), normal(3, 64)
    form = held(table, "int8", "embedding")
    assert error(form[ids], table[ids]) < ERRORS["int8"]
    assert error(project(x, form.T, jnp.float32), x @ table.T) < 2 * ERRORS["int8"]


@pytest.mark.parametrize(("kind", "bits"), [("bfloat16", 16), ("int8", 8), ("int4", 4.5)])
def test_the_bits_of_a_weight(kind, bits):
    spec = dataclasses.replace(Spec((4096, 4096), role="matrix"), rounding=kind)
    assert 8 * bytes_of(held_shapes({"kernel": spec})) / 4096**2 == pytest.approx(bits, abs=0.01)
