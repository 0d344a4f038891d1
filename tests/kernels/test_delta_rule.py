import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.kernels.delta_rule import delta_rule
from tests.reference import delta as naive
from tests.reference.kernels import assert_same_value_and_gradient, normal, packed_positions


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def ordinary(length):
    q, k, v = (normal(2, 3, length, width, seed=seed) for seed, width in enumerate((5, 5, 4)))
    log_decay, strength = np.random.default_rng(0).random((2, 2, 3, length), np.float32)
    return unit(q), unit(k), v, -0.2 * log_decay, strength, normal(2, 3, 5, 4)


def extreme(length):
    """Head 0 overwrites one key and never decays, head 1 now and then forgets all, and head 2 always does."""
    q, k, v, log_decay, strength, state = ordinary(length)
    k[:, 0], strength[:, 0], log_decay[:, 0] = k[:, 0, :1], 1, 0
    log_decay[:, 1, 3::17], log_decay[:, 1, 40::50], log_decay[:, 2] = -3000, -np.inf, -90
    return q, k, v, log_decay, strength, state


@pytest.mark.parametrize(("length", "make"), [(1, ordinary), (3, ordinary), (45, ordinary), (127, extreme)])
def test_outputs_and_last_state_equal_the_recurrence(length, make):
    # The first sequence continues from its state. The second is packed, and ends before its last example.
    positions = packed_positions([length], [length // 2, length - length // 2 - 1, 1]) + np.int32([[7], [0]])
    lengths = np.array([length, max(1, length - 2)])
    counts = (np.arange(length) < lengths[:, None])[:, None, :, None]

    def flat(out, state):
        return jnp.concatenate([(out * counts).ravel(), state.ravel()])

    def slowly(*inputs):
        out, states = naive.delta_rule(*inputs, positions)
        return flat(out, states[np.arange(2), :, lengths - 1])

    assert_same_value_and_gradient(
        lambda *inputs: flat(*delta_rule(*inputs, positions, lengths)), slowly, *make(length)
    )


def test_other_examples_and_later_tokens_change_no_bit():
    positions, lengths = packed_positions([10, 60], [32, 38]), np.array([70, 70])
    q, k, v, *rest = ordinary(70)
    own = ((positions < np.arange(70)) & (np.arange(70) < 50))[:, None, :, None]
    before, after = (
        delta_rule(q, keys, values, *rest, positions, lengths)[0]
        for keys, values in ((k, v), (np.where(own, k, q), np.where(own, v, 1e6)))
    )
    np.testing.assert_array_equal((before != after).any(-1, keepdims=True), np.broadcast_to(~own, (2, 3, 70, 1)))


def test_bfloat16_errors_do_not_build_up_in_the_float32_state():
    arguments = *extreme(2048), packed_positions([2048], [2048]), np.array([2048, 2048])
    (wide, state), (narrow, same_state) = delta_rule(*arguments), delta_rule(*arguments, jnp.bfloat16)
    assert narrow.dtype == jnp.float32 and 0 < np.linalg.norm(wide - narrow) < 0.02 * np.linalg.norm(wide)
    np.testing.assert_allclose(same_state, state, atol=1e-5)


def test_it_needs_no_custom_call_on_any_platform():
    def total(*inputs):
        return delta_rule(*inputs, packed_positions([45], [45]), np.array([45, 45]), jnp.bfloat16)[0].sum()

    gradient = jax.jit(jax.value_and_grad(total, range(6)))
    program = jax.export.export(gradient, platforms=["cpu", "cuda", "tpu"])(*ordinary(45)).mlir_module()
    assert "xbf16>" in program and "stablehlo.custom_call" not in program
