import jax
import numpy as np
import pytest

from reloom.errors import UserError
from reloom.generation.sampling import Adjustments, SamplingParams, choose, stack, truncate
from reloom.generation.settings import Sampling
from tests.reference.sampling import kept_ids

END, BANNED = 1, np.array([True, False, False, False, False, False])
ROWS = 2000
_choose = jax.jit(choose, static_argnames="ends")


def draws(logits, written=0, seen=(), earlier=(), **settings):
    """What `ROWS` seeds choose."""
    sampling, mask = Sampling(**settings), np.isin(np.arange(len(logits)), seen)
    rules = stack([SamplingParams.of(sampling, seed, written, mask) for seed in range(ROWS)])
    adjustments = Adjustments.of(sampling, earlier, len(logits))
    return np.asarray(_choose(np.tile(np.float32(logits), (ROWS, 1)), rules, BANNED, (END,), adjustments))


@pytest.mark.parametrize("shape", ["random", "ties", "all equal", "one dominant", "mostly banned"])
def test_top_k_and_top_p_agree_with_sorting(shape):
    random = np.random.default_rng(0)
    logits = (3 * random.standard_normal((300, 97))).astype(np.float32)
    if shape == "ties":
        logits = np.round(logits / 3)  # With both 0.0 and -0.0 among them.
    elif shape == "all equal":
        logits[:] = -2.5
    elif shape == "one dominant":
        logits[np.arange(300), random.integers(97, size=300)] = 200
    elif shape == "mostly banned":
        logits[:, 3:] = -np.inf
    top_k = random.choice([0, 0, 1, 2, 5, 40, 97, 500], 300).astype(np.int32)
    top_p = np.where(random.random(300) < 0.3, random.choice([1, 1e-9], 300), random.random(300)).astype(np.float32)
    result = np.asarray(jax.jit(truncate)(logits, top_k, top_p))
    for row in range(300):
        kept = np.flatnonzero(result[row] > -np.inf)
        assert set(kept) == kept_ids(logits[row], top_k[row], top_p[row]), (top_k[row], top_p[row])
        np.testing.assert_array_equal(result[row, kept], logits[row, kept])


def test_top_p_keeps_the_token_that_crosses_p_and_no_more():
    logits = np.log([1e-9, 1e-9, 0.5, 0.3, 0.15, 0.05])
    assert set(draws(logits, temperature=1, top_p=0.6)) == {2, 3}
    assert set(draws(logits, temperature=1, top_p=1e-300)) == {2}


def test_temperature_comes_before_top_p():
    assert set(draws(np.log([1e-9, 1e-9, 0.5, 0.3, 0.15, 0.05]), temperature=0.3, top_p=0.6)) == {2}


@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_draws_follow_the_tempered_distribution(temperature):
    logits = np.array([9.0, 0.5, 1.0, 0.0, -1.0, 1.5])
    expected = np.exp(logits / temperature) * ~BANNED
    expected /= expected.sum()
    shares = np.bincount(draws(logits, temperature=temperature), minlength=6) / ROWS
    assert np.all(np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / ROWS))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1e-300}, {"temperature": 1e300, "top_k": 1}])
def test_the_extremes_choose_the_likeliest_id_that_is_not_banned(settings):
    assert set(draws([9, 0, 1, 3, 2, 0], **settings)) == {3}


def test_greedy_ties_go_to_the_lower_id():
    assert set(draws([9, 0, 1, 3, 3, 0], temperature=0)) == {3}


def test_the_end_is_banned_until_min_tokens():
    logits = [0, 9, 1, 0, 0, 0]
    assert set(draws(logits, written=2, min_tokens=3, temperature=0)) == {2}
    assert set(draws(logits, written=3, min_tokens=3, temperature=0)) == {END}


@pytest.mark.parametrize("logits", [[0, 0, 3, 2, 0, 0], [-9, -9, -2, -3, -9, -9]])
def test_the_penalty_lowers_a_seen_logit_of_either_sign(logits):
    assert set(draws(logits, seen=[2], repetition_penalty=1.4, temperature=0)) == {2}
    assert set(draws(logits, seen=[2], repetition_penalty=1.6, temperature=0)) == {3}


def test_min_p_is_a_share_of_the_likeliest_token_that_is_allowed():
    logits = np.log([9, 1e-9, 0.5, 0.3, 0.15, 0.05])
    assert set(draws(logits, temperature=1, min_p=0.25)) == {2, 3, 4}
    assert set(draws(logits, temperature=0.5, min_p=0.25)) == {2, 3}
    assert set(draws(logits, temperature=1, min_p=1)) == {2}


def test_presence_counts_once_and_frequency_each_time():
    logits, given = [0, 0, 3, 2, 0, 0], {"earlier": [2, 2], "temperature": 0}
    assert (
        set(draws(logits, presence_penalty=0.6, **given)) == set(draws(logits, frequency_penalty=0.4, **given)) == {2}
    )
    assert (
        set(draws(logits, presence_penalty=1.1, **given)) == set(draws(logits, frequency_penalty=0.6, **given)) == {3}
    )


def test_a_bias_comes_before_the_repetition_penalty_and_lifts_no_ban():
    assert set(draws([0, 0, 0, 3, 0, 0], logit_bias={0: 100, "2": 4}, temperature=0)) == {2}
    assert set(draws([0, 0, 0, 3, 0, 0], logit_bias={2: 4}, seen=[2], repetition_penalty=2, temperature=0)) == {3}


def test_what_other_servers_take_for_off_or_for_greedy():
    assert set(draws([0] * 6, top_k=-1)) == {1, 2, 3, 4, 5}
    assert set(draws([0, 0, 1, 0, 0, 0], top_p=0)) == {2}
    assert END not in draws([0, 9, 1, 0, 0, 0], written=127, ignore_eos=True)


def test_each_position_draws_afresh():
    assert np.mean(draws([0] * 6, written=0) == draws([0] * 6, written=1)) < 0.3


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [-1, 1.5, True, 2**31, None],
        "min_tokens": [-1, 129],
        "temperature": [-0.1, float("nan"), float("inf"), "1"],
        "top_k": [-2, 0.5],
        "top_p": [-0.1, 1.01, float("nan")],
        "min_p": [-0.1, 1.01],
        "presence_penalty": [-2.1, float("nan")],
        "frequency_penalty": [2.1],
        "logit_bias": [{-1: 1}, {"x": 1}, {1: 101}, {1: "1"}, [1]],
        "logprobs": [-1, 21, True],
        "ignore_eos": [1],
        "repetition_penalty": [0, -1, float("inf")],
        "stop": ["", ["a", ""], [3], 3],
        "seed": [-1, 2**64, 0.5],
    }.items(),
)
def test_a_setting_out_of_range_is_named(name, values):
    for value in values:
        with pytest.raises(UserError, match=f"^{name} = .* Use "):
            Sampling(**{name: value})


def test_one_stop_string_is_not_read_as_its_letters():
    assert Sampling(stop="END").stop == Sampling(stop=["END"]).stop == ("END",)
