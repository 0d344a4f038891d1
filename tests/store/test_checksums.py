import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reloom.store.arrays import combine, local_sum


def checksum(array):
    return combine([local_sum(array)])


@pytest.mark.parametrize("spec", [(), ("x",), (None, "y"), ("x", "y"), ("y", None, "x"), (("x", "y"),)])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8])
def test_it_does_not_depend_on_the_sharding(spec, dtype):
    values = (np.random.default_rng(0).normal(size=(8, 6, 2)) * 50).astype(dtype)
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
    assert checksum(jax.device_put(values, NamedSharding(mesh, PartitionSpec(*spec)))) == checksum(values)


@given(arrays.arrays(np.float32, arrays.array_shapes(min_dims=0, max_dims=3)), st.data())
def test_any_flipped_bit_changes_it(values, data):
    flipped = values.copy()
    flipped.reshape(-1).view(np.uint32)[data.draw(st.integers(0, values.size - 1))] ^= 1 << data.draw(
        st.integers(0, 31)
    )
    assert checksum(flipped) != checksum(values)


def test_moving_elements_changes_it():
    values = np.arange(16, dtype=np.float32).reshape(4, 4)
    assert len({checksum(x) for x in (values, values.T, values[::-1], values[:, ::-1])}) == 4
