import numpy as np
import pytest

from reloom.kernels.delta_rule import next_history, short_convolution
from tests.reference import delta as naive
from tests.reference.kernels import assert_same_value_and_gradient, normal, packed_positions

POSITIONS = packed_positions([7], [1, 4, 2])
X = normal(2, 7, 3)


@pytest.mark.parametrize("size", [1, 4, 9])
def test_it_restarts_with_each_example(size):
    assert_same_value_and_gradient(
        lambda x, filters: short_convolution(x, filters, POSITIONS),
        lambda x, filters: naive.short_convolution(x, filters, POSITIONS),
        X,
        normal(size, 3),
    )


def test_history_carries_it_across_padded_pieces():
    filters, history, start = normal(4, 3), None, 0
    whole = naive.short_convolution(X, filters, POSITIONS)
    for length in (2, 0, 1, 3):
        piece = slice(start, start + 4)
        y = short_convolution(X[:, piece], filters, POSITIONS[:, piece], history)
        np.testing.assert_allclose(y, whole[:, piece], atol=1e-6)
        history, start = next_history(X[:, piece], np.full(2, length), 4, history), start + length
