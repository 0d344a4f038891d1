import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.layers import Context, dense
from reloom.layers.weights import Adapted, Adapter, Transposed

random = np.random.default_rng(0)
KERNEL, A, B, BIAS, X = (np.float32(random.standard_normal(shape)) for shape in [(8, 6), (8, 2), (2, 6), 6, (1, 3, 8)])
ADAPTER = Adapter(A, B, None, 0.0)
FORMS = {
    "plain": (KERNEL, KERNEL),
    "transposed": (Transposed(KERNEL.T), KERNEL),
    "adapted": (Adapted(KERNEL, ADAPTER), KERNEL + A @ B),
    "adapted and transposed": (Adapted(Transposed(KERNEL.T), ADAPTER), KERNEL + A @ B),
}


@pytest.mark.parametrize(("form", "plain"), FORMS.values(), ids=FORMS)
def test_each_form_of_a_kernel_acts_as_its_array_in_dense_and_in_a_users_own_arithmetic(form, plain):
    def own(w):
        return X @ w, jnp.einsum("bti,io->bto", X, w), w.T @ w, 0.5 * w - w / 4, w[:, 0], jnp.zeros(w.shape, w.dtype)

    def layer(w):
        return dense({"out.kernel": w, "out.bias": BIAS}, "out", X, Context.whole_rows(X))

    found = jax.jit(lambda w: (layer(w), *own(w)))(form)
    for one, expected in zip(found, (X @ plain + BIAS, *own(plain)), strict=True):
        np.testing.assert_allclose(one, expected, rtol=1e-5, atol=1e-5)
