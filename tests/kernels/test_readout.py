import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.kernels import readout
from reloom.kernels.readout import Readout
from tests.reference import kernels as naive
from tests.reference.kernels import assert_same_value_and_gradient, assert_trees_close, normal

KERNEL, X = normal(5, 16), normal(4, 11, 5)
TARGETS = np.random.default_rng(0).integers(0, 13, (4, 11))
MASK = np.float32(normal(4, 11) > 0)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(readout, "SMALL_CHUNK_TOKENS", 7)


def read(kernel, x, vocab_size=13):
    return Readout(lambda kernel, x: x @ kernel, kernel, x, vocab_size)


@pytest.mark.parametrize("shards", [1, 2])
def test_log_probs(shards):
    assert_same_value_and_gradient(
        lambda kernel, x: readout.log_probs(read(kernel, x), TARGETS, MASK, shards),
        lambda kernel, x: jnp.sum(jax.nn.log_softmax((x @ kernel)[..., :13]) * np.eye(13)[TARGETS], -1) * MASK,
        KERNEL,
        X,
    )


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_divergence_from_a_teacher_of_another_width_with_more_ids(beta):
    teacher = read(normal(7, 20, seed=1), normal(4, 11, 7, seed=2), 15)
    taught = jax.nn.softmax((teacher.features @ teacher.head)[..., :13])

    def kl(one, other):
        return jnp.sum(one * jnp.log(one / other) * MASK[..., None])

    def plain(kernel, x, beta=beta):
        own = jax.nn.softmax((x @ kernel)[..., :13])
        mixture = beta * taught + (1 - beta) * own
        between = beta * kl(taught, mixture) + (1 - beta) * kl(own, mixture)
        return {0: kl(taught, own), 1: kl(own, taught)}.get(beta, between)

    def chunked(kernel, x):
        return readout.divergence(read(kernel, x), teacher, TARGETS, MASK, beta=beta)

    assert_same_value_and_gradient(lambda *both: chunked(*both)[0], plain, KERNEL, X)
    if not beta:
        reported = {
            "kl": plain(KERNEL, X),
            "loss": naive.cross_entropy(X @ KERNEL, TARGETS, MASK, 13, 0.0),
            "correct": np.sum(((X @ KERNEL)[..., :13].argmax(-1) == TARGETS) * MASK),
        }
        assert_trees_close(jax.jit(chunked)(KERNEL, X)[1], reported)
