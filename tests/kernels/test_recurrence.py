import numpy as np
import pytest

from reloom.kernels.recurrence import gated_average
from tests.reference import kernels as naive


@pytest.mark.parametrize("length", [2, 45, 1100])
@pytest.mark.parametrize(("low", "high"), [(0.0, 0.1), (-0.2, 1.7)])
def test_recurrence(length, low, high):
    positions = naive.packed_positions([length], [1, length // 2, length - length // 2 - 1])
    gate = np.random.default_rng(0).uniform(low, high, (2, length)).astype(np.float32)
    naive.assert_same_value_and_gradient(
        lambda gate, signal: gated_average(gate, signal, positions),
        lambda gate, signal: naive.gated_average(gate, signal, positions),
        gate,
        naive.normal(2, length, 3),
    )
