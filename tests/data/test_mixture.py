import collections
import json

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from reloom.cli.main import main
from reloom.data.mixture import MixedCache, Mixture
from reloom.data.options import FIXED_PIECES, DataOptions, TokenizerOptions
from reloom.data.prepare import prepare
from reloom.data.sequences import Sequences
from reloom.errors import UserError


@pytest.fixture
def prepared(write, tmp_path, byte_tokenizer):
    """Sources a, b and c hold 20, 200 and 40 pairs, each of which starts with its source's name."""
    for name, count in (("a", 20), ("b", 200), ("c", 40)):
        write(name, "".join(f"{name}{n:03}\tyes\n" for n in range(count)))

    def prepared(train, weights, tokenizer=byte_tokenizer, **options):
        data = DataOptions(list(train), weights=weights, **options)
        return prepare(data, TokenizerOptions(vocab_size=300), tmp_path / "cache", tokenizer)

    return prepared


def mixture_of(cache):
    return Mixture(cache, lambda part: Sequences(part, cache.template.tokenizer, 16, packed=False))


def contexts(mixture, tokenizer, first, count, seed=0):
    return [tokenizer.decode(row[1:5].tolist()) for row in mixture.shuffled(seed, first, count).inputs]


def test_each_source_has_its_share_and_its_own_epochs(prepared, byte_tokenizer):
    data = prepared("ab", [30, 70])
    mixture = mixture_of(data.train)
    drawn = contexts(mixture, byte_tokenizer, 0, 190)
    ours = collections.Counter(text for text in drawn if text[0] == "a")
    assert list(ours.values()) == [3] * 19  # One of 20 is held out.
    assert len(set(drawn) - set(ours)) == 133
    assert {text for text in drawn[: len(mixture)] if text[0] == "a"} == set(ours) and len(mixture) == 64
    held = [byte_tokenizer.decode(cache.bare(0)[0].tolist()) for cache in data.val.caches.values()]
    assert [text[0] for text in held] == ["a", "b"] and not set(held) & set(drawn)


def test_a_batch_depends_on_the_seed_and_its_place_alone(prepared, byte_tokenizer):
    mixture, again = (mixture_of(prepared("abc", weights).train) for weights in ([1, 7, 2], [0.1, 0.7, 0.2]))
    whole = contexts(mixture, byte_tokenizer, 10**12, 12)
    assert whole == contexts(again, byte_tokenizer, 10**12, 5) + contexts(again, byte_tokenizer, 10**12 + 5, 7)
    assert whole != contexts(mixture, byte_tokenizer, 10**12, 12, seed=1)


def test_the_shares_hold_at_every_point(prepared):
    cache = prepared("a", None).train

    @hypothesis.settings(max_examples=25)
    @hypothesis.given(st.lists(st.floats(0.001, 100), min_size=2, max_size=5))
    def check(weights):
        mixture = mixture_of(MixedCache(dict.fromkeys("vwxyz"[: len(weights)], cache), weights))
        counts = np.zeros(len(weights), int)
        for number in range(100):
            source, before = mixture.place(number)
            assert before == counts[source]
            counts[source] += 1
            assert np.abs(counts - (number + 1) * np.array(weights) / sum(weights)).max() < len(weights) - 1 + 1e-9

    check()


def test_one_weighted_source_is_no_mixture(prepared):
    assert prepared("b", [3], None).train.fingerprint == prepared("b", None, None).train.fingerprint


def test_what_validates(prepared, write):
    write("d/train.tsv", "d\t1\n")
    write("d/val.tsv", "d\t2\nd\t3\nd\t4\n")

    def sizes(val):
        return {
            name: (len(cache), float(share))
            for (name, cache), share in zip(val.caches.items(), val.shares, strict=True)
        }

    assert sizes(prepared("ad", [1, 3]).val) == {"a": (1, 0.25), "d": (3, 0.75)}
    assert sizes(prepared("ab", [1, 3], val=["c", "d"]).val) == {"c": (40, 0.25), "d": (3, 0.75)}
    assert sizes(prepared("abd", [1, 3, 1], val=["c", "d"]).val) == {"c": (40, 0.5), "d": (3, 0.5)}
    assert len(prepared("ab", [1, 3], val="c").val) == 40


def test_one_tokenizer_and_template_serve_all_sources(prepared, write):
    talk = [{"role": "user", "content": "zzzz zzzz"}, {"role": "assistant", "content": "zzzz"}]
    write("t", json.dumps({"messages": talk}))
    write("x", "Plain text.")
    data = prepared("xat", [1, 1, 1], None)
    assert data.template.has_roles and data.template.kind == "pairs"
    is_learnt = {letter: min(data.tokenizer.encode(letter)) >= FIXED_PIECES for letter in "Pyzq"}
    assert is_learnt == {"P": True, "y": True, "z": True, "q": False}


@pytest.mark.parametrize(
    ("train", "weights", "message"),
    [
        ("abc", [1, 2], "2 numbers, but -train has 3 sources"),
        ("ab", [1, 0], "above 0"),
        ("ab", [1, float("nan")], "above 0"),
        ("ab", 0.3, "above 0"),
        ("a.", [1, 1], "in two sources"),
    ],
)
def test_refusals(train, weights, message, prepared):
    with pytest.raises(UserError, match=message):
        prepared(train, weights)


@pytest.mark.parametrize("flags", [["-weights", "1", "2", "3"], ["-gin", "data.weights = [1, 2, 3]"]])
def test_the_flag_and_the_binding_reach_the_data(flags, prepared, capsys):
    assert main(["prepare", "-train", "a", "b", *flags]) == 2
    assert "has 3 numbers" in capsys.readouterr().err
