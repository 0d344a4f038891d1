import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from reloom.kernels import lsh, lsh_cache
from reloom.kernels.portable_attention import attend, banded_attention, full_attention
from tests.reference import kernels as naive
from tests.reference.kernels import assert_same_value_and_gradient, normal

POSITIONS = naive.packed_positions([37], [5, 1, 20, 11])
PLACES = np.broadcast_to(np.arange(37), (2, 37))
STARTS = PLACES - POSITIONS
QKV = [normal(2, 3, 37, 6, seed=seed) for seed in range(3)]


@pytest.mark.parametrize("block", [4, 256])
def test_causal_attention(block):
    assert_same_value_and_gradient(
        lambda *qkv: full_attention(*qkv, STARTS, PLACES, causal=True, block=block),
        lambda *qkv: naive.counted_attention(*qkv, naive.causal_counts(POSITIONS)),
        *QKV,
    )


def test_heads_that_share_their_keys():
    assert_same_value_and_gradient(
        lambda *qkv: full_attention(*qkv, STARTS, PLACES, causal=True, block=4),
        lambda q, k, v: naive.counted_attention(q, k.repeat(2, 1), v.repeat(2, 1), naive.causal_counts(POSITIONS)),
        normal(2, 6, 37, 6),
        *QKV[1:],
    )


def test_attention_to_a_range_that_looks_ahead():
    last = np.minimum(STARTS + 4, 36)
    counts = (PLACES[:, None] >= STARTS[..., None]) & (PLACES[:, None] <= last[..., None])
    assert_same_value_and_gradient(
        lambda *qkv: full_attention(*qkv, STARTS, last, causal=False, block=16),
        lambda *qkv: naive.counted_attention(*qkv, counts[:, None]),
        *QKV,
    )


def test_long_rows_need_memory_in_proportion_to_their_length():
    def temporary_bytes(length):
        x, places = jax.ShapeDtypeStruct((1, 1, length, 8), jnp.float32), jnp.arange(length)[None]
        gradient = jax.grad(lambda x: full_attention(x, x, x, places * 0, places, causal=True).sum())
        return jax.jit(gradient).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32768) < 32768**2 * 4 / 16


@pytest.mark.parametrize(("window", "tile"), [(1, 4096), (5, 4096), (5, 15), (64, 4096)])
def test_local_attention(window, tile):
    first = np.maximum(STARTS, PLACES - window + 1)[:, None]
    assert_same_value_and_gradient(
        lambda *qkv: banded_attention(*qkv, first, PLACES[0], window=window, tile=tile)[0],
        lambda *qkv: naive.counted_attention(*qkv, naive.causal_counts(POSITIONS, window)),
        *QKV,
    )


@pytest.mark.parametrize(("window", "rounds", "halves"), [(3, 1, [2]), (4, 3, [1]), (50, 2, [2, 3])])
def test_lsh_attention(window, rounds, halves):
    qk, v, _ = QKV
    rotations = [normal(6, rounds, half) for half in halves]
    buckets = naive.buckets(qk, rotations)
    np.testing.assert_array_equal(jax.jit(lsh.hash_buckets)(qk, rotations), buckets)
    route = lsh.plan_route(buckets, POSITIONS, n_buckets=24, window=window)
    assert_same_value_and_gradient(
        lambda qk, v: lsh.lsh_attention(qk, v, route, window=window),
        lambda qk, v: naive.lsh_attention(qk, v, naive.lsh_counts(buckets, POSITIONS, window)),
        qk,
        v,
    )


@pytest.mark.parametrize(("window", "rounds"), [(3, 1), (50, 2)])
def test_lsh_attention_to_next_values(window, rounds):
    qk, v, other = QKV
    buckets = naive.buckets(qk, [normal(6, rounds, 2)])
    route, counts = (
        lsh.plan_route(buckets, POSITIONS, n_buckets=4, window=window),
        naive.lsh_counts(buckets, POSITIONS, window),
    )
    assert_same_value_and_gradient(
        lambda qk, v, sink: lsh.lsh_attention(qk, v, route, None, sink, window=window, scale=0.8, next_values=True),
        lambda qk, v, sink: naive.next_value_attention(qk, v, counts, 0.8, sink),
        qk,
        v,
        other[..., 0],
    )


def test_the_exact_round_joins_equal_keys_and_spreads_similar_ones():
    similar = normal(32) + 0.5 * normal(1, 1, 4000, 32)
    buckets = np.asarray(lsh.exact_buckets(np.concatenate([similar, 3 * similar], 2), normal(32, 32), 4096))[0, 0, 0]
    np.testing.assert_array_equal(buckets[:4000], buckets[4000:])
    assert buckets.min() >= 0 and buckets.max() < 4096 and len(set(buckets)) > 1500


@pytest.mark.parametrize("next_values", [False, True])
def test_lsh_attention_from_linked_buckets(next_values):
    qk, v, other = QKV
    buckets = naive.buckets(qk, [normal(6, 2, 2)]).astype(np.int32)
    counts = naive.lsh_counts(buckets, np.broadcast_to(np.arange(37), (2, 37)), 3)
    sink = other[..., 0] if next_values else None
    expected = (
        naive.next_value_attention(qk, v, counts, 6**-0.5, sink) if next_values else naive.lsh_attention(qk, v, counts)
    )

    @jax.jit
    def read(cache, starts, lengths):
        places = starts[:, None, None] + jnp.arange(8)
        q, values = (jnp.take_along_axis(x, places[..., None], 2, mode="clip") for x in (qk, v))
        numbers = jnp.take_along_axis(buckets + np.array([[0], [4]]), places[:, :, None], 3, mode="clip")
        cache, links = lsh_cache.append(cache, q, values, numbers, starts, lengths)
        own = None if sink is None else jnp.take_along_axis(sink, places, 2, mode="clip")
        return lsh_cache.attend(cache, q * 6**-0.5, values, links, own, window=3, next_values=next_values), cache

    cache, starts = lsh_cache.BucketCache.empty(qk, 37, rounds=2, n_buckets=8), np.zeros(2, np.int32)
    for lengths in np.int32([[8, 1], [1, 8], [5, 8], [8, 7], [8, 8], [7, 5]]):
        out, cache = read(cache, starts, lengths)
        for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            naive.assert_trees_close(out[row, :, :length], expected[row, :, start : start + length])
        starts = starts + lengths


def test_sorting_does_not_overflow_with_very_many_buckets():
    buckets = np.random.default_rng(0).integers(0, 4, (2, 1, 2, 37), np.int32)
    few = lsh.plan_route(buckets, POSITIONS, n_buckets=4, window=3)
    many = lsh.plan_route(buckets * 2**28, POSITIONS, n_buckets=2**30, window=3)
    np.testing.assert_array_equal(few, many)


def test_gradient_under_attention_dropout():
    dropped = jax.jit(lambda *qkv: attend(*qkv, np.zeros(7, int), np.arange(7), jnp.uint32(5), 0.4))
    qkv = [x[0, :, :7] for x in QKV]
    assert not np.allclose(dropped(*qkv)[0], attend(*qkv, np.zeros(7, int), np.arange(7), None, 0.4)[0])
    check_grads(dropped, qkv, order=1, modes=["rev"], eps=1e-2)
