import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.kernels import lsh_late
from reloom.kernels.lsh_late import Entries, LateCache
from tests.reference import kernels as naive
from tests.reference.kernels import assert_same_value_and_gradient, normal

LENGTHS, DELAYS = (1, 2, 3, 4, 1), (4, 1, 2, 1, 1)
TOKENS = np.random.default_rng(0).integers(3, size=(2, 37))


def attend(entries, asked, links, starts, window):
    heads = {"lengths": LENGTHS, "delays": DELAYS, "window": window}
    links = lsh_late.to_longest_match(entries.nodes, asked, links, starts, **heads)
    return lsh_late.attend(entries, asked, links, starts, window=window)


def setting(positions, n_buckets, window):
    padded = np.pad(TOKENS, ((0, 0), (7, 0)))
    codes, asked = (np.asarray(lsh_late.phrase_codes(padded, positions, LENGTHS, lags)) for lags in (DELAYS, (0,) * 5))
    values = normal(2, 5, 37, 5)
    values[..., -1] = lsh_late.gates(3 * values[..., -1]) * (positions[:, None] >= np.array(DELAYS)[:, None])
    is_kept = values[..., -1] > 0
    assert 0.5 < is_kept.mean() < 0.8
    known = TOKENS, positions, LENGTHS, DELAYS, is_kept, asked % n_buckets, window
    return values, codes, asked, lambda values: naive.late_attention(values, *known)


@pytest.mark.parametrize(("n_buckets", "window"), [(2, 3), (2**30, 2), (5, 20)])
def test_late_attention(n_buckets, window):
    positions = naive.packed_positions([37], [5, 1, 20, 11])
    values, codes, asked, twin = setting(positions, n_buckets, window)
    links, first = lsh_late.plan_links(values, codes, asked, n_buckets=n_buckets)
    starts = np.arange(37) - positions
    assert np.abs(twin(values)).sum((0, 2, 3)).min() > 1
    assert_same_value_and_gradient(
        lambda values: attend(Entries.of(values, codes, links), asked, first, starts, window),
        twin,
        values,
    )


def test_late_attention_from_a_cache():
    *whole, twin = setting(naive.packed_positions([37], [37]), 4, 3)
    expected = twin(whole[0])

    @jax.jit
    def read(cache, starts, lengths):
        places = starts[:, None] + jnp.arange(8)
        values, codes, asked = (jax.vmap(lambda row, at: row.take(at, 1, mode="clip"))(x, places) for x in whole)
        cache, links = lsh_late.append(cache, values, codes, asked, starts, lengths)
        return attend(cache.entries, asked, links, 0 * places, 3), cache

    cache, starts = LateCache.empty((2, 5, 37, 4), 4), np.zeros(2, np.int32)
    for lengths in np.int32([[8, 1], [1, 8], [5, 8], [8, 7], [8, 8], [7, 5]]):
        out, cache = read(cache, starts, lengths)
        for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            naive.assert_trees_close(out[row, :, :length], expected[row, :, start : start + length])
        starts = starts + lengths


def test_places_whose_gates_are_shut_crowd_nothing_out():
    values, codes = normal(1, 1, 500, 3), np.zeros((1, 1, 500), np.uint32)
    values[..., -1] = lsh_late.gates(np.where(np.arange(500) == 7, 30.0, -2.5))
    links, first = lsh_late.plan_links(values, codes, codes, n_buckets=4)
    out = lsh_late.attend(Entries.of(values, codes, links), codes, first, np.zeros((1, 500), int), window=1)
    np.testing.assert_allclose(out[0, 0, -1], values[0, 0, 7, :2], rtol=1e-6)


def test_a_short_phrase_reads_where_a_longer_one_matched():
    tokens, positions = np.array([[5, 6, 7, 1, 6, 8, 1, 6, 9, 5, 6]]), np.arange(11)[None]
    heads, padded = {"lengths": (1, 2), "delays": (1, 1)}, np.pad(tokens, ((0, 0), (3, 0)))
    codes, asked = (lsh_late.phrase_codes(padded, positions, (1, 2), lags) for lags in ((1, 1), (0, 0)))
    values = np.stack([tokens, positions > 0], -1, dtype=np.float32)[:, None].repeat(2, 1)
    links, first = lsh_late.plan_links(values, codes, asked, n_buckets=1024)
    entries = Entries.of(values, codes, links)
    first = lsh_late.to_longest_match(entries.nodes, asked, first, 0 * positions, **heads, window=4)
    out = lsh_late.attend(entries, asked, first, 0 * positions, window=4)
    assert out[0, :, -1, 0].tolist() == [7, 7]  # What followed "5 6", although 9 followed the latest 6.
    assert out[0, :, 4, 0].tolist() == [7, 0]  # "1 6" is new, so only the shorter phrase finds anything.


def test_each_example_and_head_has_a_margin_of_its_own():
    starts = np.arange(2000).repeat(2)[None]
    drawn, next_step = (np.asarray(lsh_late.margins(np.uint32(seed), starts, 2))[0] for seed in (1, 2))
    assert (drawn[:, ::2] == drawn[:, 1::2]).all() and drawn.min() >= 0
    np.testing.assert_allclose([drawn.mean(), drawn.std()], 1.5, atol=0.1)
    assert np.abs(np.corrcoef([*drawn, *next_step]) - np.eye(4)).max() < 0.1
