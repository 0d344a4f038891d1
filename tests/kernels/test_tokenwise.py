import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.kernels import chunks
from reloom.kernels.cross_entropy import cross_entropy
from reloom.kernels.dense import matmul, matmul_with_table
from reloom.kernels.dropout import dropout, mix
from reloom.kernels.norm import normalise
from tests.reference import kernels as naive
from tests.reference.kernels import assert_same_value_and_gradient, assert_trees_close, normal

X = normal(3, 11, 5)
TARGETS = np.random.default_rng(0).integers(0, 13, (3, 11))
MASK = np.float32(normal(3, 11) > 0)


@pytest.mark.parametrize("outputs", [3, 9])
def test_matmul(outputs):
    assert_same_value_and_gradient(matmul, jnp.matmul, X, normal(5, outputs))


@pytest.mark.parametrize(("rows", "size"), [(1, 8), (1, 7), (3, 8)])
def test_products_of_the_few_rows_of_decoding(rows, size):
    x, matrix = normal(rows, 1, size), normal(size, 3 * size, seed=1)
    assert_same_value_and_gradient(matmul, jnp.matmul, x, matrix)
    assert_trees_close(matmul_with_table(x, matrix.T), x @ matrix)


@pytest.mark.parametrize(("shape", "has_bias"), [((3, 11, 5), True), ((2, 3, 4, 5), False), ((1, 3, 4, 5), False)])
def test_norm(shape, has_bias):
    weights = normal(5, seed=1), normal(5, seed=2) if has_bias else None
    assert_same_value_and_gradient(
        lambda x, weights: normalise(x, *weights, 0.01),
        lambda x, weights: naive.norm(x, *weights, 0.01),
        normal(*shape) + 1,
        weights,
    )


@pytest.mark.parametrize(("count", "smoothing"), [(1, 0.0), (4, 0.0), (3, 0.1)])
def test_fused_chunked_loss(count, smoothing):
    def chunk_loss(kernel, x, labels):
        return cross_entropy(matmul(x, kernel), *labels, 13, smoothing)

    def fused(kernel, x):
        return chunks.sum_chunks(chunk_loss, count, None, kernel, x, (TARGETS, MASK))

    kernel = normal(5, 16)
    assert_same_value_and_gradient(
        lambda kernel, x: fused(kernel, x)[0],
        lambda kernel, x: naive.cross_entropy(x @ kernel, TARGETS, MASK, 13, smoothing),
        kernel,
        X,
    )
    reported = {
        "loss": naive.cross_entropy(X @ kernel, TARGETS, MASK, 13, 0.0),
        "correct": np.sum(((X @ kernel)[..., :13].argmax(-1) == TARGETS) * MASK),
    }
    assert_trees_close(jax.jit(fused)(kernel, X)[1], reported)


def test_chunked_feed_forward():
    def layer(kernel, x):
        return jnp.tanh(x @ kernel + 1)

    kernel, cotangent = normal(5, 5), normal(3, 11, 5, seed=1)
    assert_same_value_and_gradient(lambda w, x: chunks.map_chunks(lambda part: layer(w, part), x, 4), layer, kernel, X)
    value, pull_back = jax.vjp(layer, kernel, X)
    assert_trees_close(chunks.value_and_vjp(layer, kernel, X, cotangent, 4), (value, *pull_back(cotangent)))


def test_dropout_drops_its_share_independently():
    masks = np.array([dropout(jnp.ones((4, 200, 256)), 0.25, mix(jnp.uint32(7), step)) for step in range(2)])
    assert set(np.unique(masks)) == {0, np.float32(4 / 3)}
    assert (masks == 0).mean() == pytest.approx(0.25, abs=0.005)
    for axis in range(4):
        assert abs(np.corrcoef(masks.ravel(), np.roll(masks, 1, axis).ravel())[0, 1]) < 0.01
