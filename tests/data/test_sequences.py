import collections

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reloom.data import packing
from reloom.data.bpe_dropout import BpeDropout
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import prepare
from reloom.data.sequences import Sequences, permute
from reloom.data.tokenizer import train_tokenizer


def spell(tokenizer, ids):
    marks = dict(zip(tokenizer.special, "_^|$", strict=True))
    return "".join(marks.get(token) or tokenizer.decode([token]) for token in ids)


def segments(tokenizer, batch):
    """Each example's inputs and scored targets, as text, having checked the batch's form."""
    found = []
    for inputs, targets, positions, mask, length in zip(*batch, strict=True):
        assert not positions[length:].any() and not mask[length:].any()
        assert set(inputs[length:]) <= {tokenizer.special.pad}
        starts = np.flatnonzero(positions[:length] == 0)
        for start, end in zip(starts, [*starts[1:], length], strict=False):
            assert positions[start:end].tolist() == list(range(end - start))
            assert inputs[start + 1 : end].tolist() == targets[start : end - 1].tolist()
            found.append(
                (spell(tokenizer, inputs[start:end]), spell(tokenizer, targets[start:end][mask[start:end] > 0]))
            )
    return found


def everything(rows):
    return rows.ordered(range(len(rows)))


def test_noise_rises_with_the_epochs_and_changes_only_inputs_of_text(cache_of, byte_tokenizer):
    rows = Sequences(cache_of([("abcdefgh" * 20, "stuvwxyz" * 20)] * 10), byte_tokenizer, 330)
    clean, noisy = (rows.shuffled(7, 0, 12 * len(rows), noise) for noise in (0, 0.3))
    changed = clean.inputs != noisy.inputs
    expected = [0, 0, 0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.3, 0.3, 0.3]
    assert changed.reshape(12, -1).sum(1) / 3200 == pytest.approx(expected, rel=0.15)
    assert not np.isin([clean.inputs[changed], noisy.inputs[changed]], byte_tokenizer.special).any()
    np.testing.assert_equal(clean[1:], noisy[1:])
    np.testing.assert_equal(rows.shuffled(7, 95, 2, 0.3).inputs, noisy.inputs[95:97])


def test_bpe_dropout_skips_each_merge_at_its_rate():
    tokenizer = train_tokenizer(["ab"] * 9 + ["abé"] * 5 + ["bé"], TokenizerOptions(300))
    tokens = np.array([*tokenizer.encode("abé") * 2000, *tokenizer.encode("ü"), tokenizer.special.end])
    pieces = BpeDropout(tokenizer).spell(tokens, 0.2, np.random.RandomState(0))
    counts = collections.Counter(" ".join(tokenizer.decode([token]) for token in part) for part in pieces[:2000])
    # Without its first merge, BPE reaches the same token by way of the rarer pair.
    assert counts == pytest.approx({"abé": 2000 * 0.84, "ab é": 2000 * 0.16}, rel=0.1)
    assert pieces[2000:] == tokens[2000:, None].tolist()


@pytest.mark.parametrize("length", [16, 400])
def test_bpe_dropout_keeps_the_text_and_what_is_scored(write, tmp_path, length):
    path = write("pairs.tsv", "where is the wörld\tthere is the wörld\n" * 20)
    data = prepare(DataOptions(str(path), str(path)), TokenizerOptions(300), tmp_path / "cache")
    rows = Sequences(data.train, data.tokenizer, length)
    clean, dropped = (rows.shuffled(7, 0, 4, bpe_dropout=rate) for rate in (0, 0.3))
    assert dropped.lengths.sum() > clean.lengths.sum()
    for _, scored in (found := segments(data.tokenizer, dropped)):
        assert "there is the wörld$".startswith(scored)
    assert length == 16 or found == segments(data.tokenizer, clean)
    np.testing.assert_equal(rows.shuffled(7, 2, 1, bpe_dropout=0.3).inputs, dropped.inputs[2:3])


def test_a_packed_row(cache_of, byte_tokenizer):
    rows = Sequences(cache_of([("ab", "cd"), "xé"]), byte_tokenizer, 12)
    batch = rows.ordered([0, 1])
    assert spell(byte_tokenizer, batch.inputs[0, :8]) == "^ab|cd^x"
    assert spell(byte_tokenizer, batch.targets[0, :7]) == "ab|cd$x"
    assert batch.positions.tolist() == [[0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 0, 0], [0] * 12]
    assert batch.mask.tolist() == [[0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 0], [0] * 12]
    assert batch.lengths.tolist() == [10, 0]
    assert [array.dtype for array in batch] == [np.int32, np.int32, np.int32, np.float32, np.int32]
    assert (len(rows), rows.scored_bytes(batch), rows.scored_examples, rows.notes) == (1, 5, 2, [])


@pytest.mark.parametrize(
    ("example", "options", "expected", "note"),
    [
        (("abcdefgh", "xyz"), {}, [("^fgh|xyz", "xyz$")], "start of 1 context (5 tokens)"),
        (("abc", "uvwxyz"), {}, [("^|uvwxyz", "uvwxyz$")], "start of 1 context (3 tokens)"),
        (("abc", "stuvwxyz"), {}, [("^bc|stuv", "stuvw"), ("^bc|vwxy", "xyz"), ("^bc|yz", "$")], "1 long response"),
        (("abc", "stuvwxyz"), {"scoring": True}, [("^bc|stuv", "stuvw"), ("wxyz", "xyz$")], "1 long response"),
        ("abcdefghij", {}, [("^abcdefg", "abcdefgh"), ("hij", "ij$")], "1 long document"),
        ("abcdefghij", {"packed": False}, [("^abcdefg", "abcdefgh"), ("hij", "ij$")], "1 long document"),
        (
            "abcdefghij",
            {"text_as_pairs": True},
            [("^|abc", "abcd"), ("^bcd|efg", "efgh"), ("^fgh|ij", "ij$")],
            "1 long document",
        ),
    ],
)
def test_what_does_not_fit(example, options, expected, note, cache_of, byte_tokenizer):
    rows = Sequences(cache_of([example]), byte_tokenizer, 8, **options)
    assert segments(byte_tokenizer, everything(rows)) == expected
    assert note in " ".join(rows.notes)


WORDS = st.text("abcdefghijklmnopqrstuvwxyz", min_size=1, max_size=45)


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    examples=st.lists(st.one_of(WORDS, st.tuples(WORDS | st.just(""), WORDS)), min_size=1, max_size=8),
    length=st.integers(4, 24),
    packed=st.booleans(),
    text_as_pairs=st.booleans(),
    scoring=st.booleans(),
    epoch=st.integers(0, 10**9),
)
def test_every_token_is_scored_once_an_epoch(
    examples, length, packed, text_as_pairs, scoring, epoch, cache_of, byte_tokenizer
):
    rows = Sequences(cache_of(examples), byte_tokenizer, length, packed, text_as_pairs, scoring)
    expected = collections.Counter("".join(f"{e if isinstance(e, str) else e[1]}$" for e in examples))
    for batch in (everything(rows), rows.shuffled(3, epoch * len(rows), len(rows))):
        found = segments(byte_tokenizer, batch)
        assert collections.Counter("".join(scored for _, scored in found)) == expected
        assert batch.mask.any(axis=1).all()
        assert packed or len(found) == len(rows)
        assert not text_as_pairs or all(inputs[0] == "^" and "|" in inputs for inputs, _ in found)
    assert rows.fill == everything(rows).lengths.sum() / (len(rows) * length)


@pytest.mark.parametrize("options", [{}, {"packed": False}, {"text_as_pairs": True}])
def test_cuts_move_between_epochs(options, cache_of, byte_tokenizer):
    rows = Sequences(cache_of(["abcdefghijklmnopqrstuvwxyzABCDEFGH"]), byte_tokenizer, 16, **options)
    epochs = [rows.shuffled(0, epoch * len(rows), len(rows)) for epoch in range(12)]
    assert len({frozenset(segments(byte_tokenizer, batch)) for batch in epochs}) > 3


def test_the_stream_is_a_pure_function_of_seed_and_place(cache_of, byte_tokenizer):
    cache = cache_of([(f"q{i}", f"a{i}") for i in range(100)])
    rows, again = Sequences(cache, byte_tokenizer, 16), Sequences(cache, byte_tokenizer, 16)
    first, count = 10**12 * len(rows), len(rows)
    whole = rows.shuffled(1, first, 2 * count).inputs
    np.testing.assert_array_equal(whole[7:19], again.shuffled(1, first + 7, 12).inputs)
    assert whole[:count].tolist() != whole[count:].tolist()
    assert sorted(whole[:count].tolist()) == sorted(whole[count:].tolist())
    assert whole[:count].tolist() != rows.shuffled(2, first, count).inputs.tolist()


def test_data_shorter_than_a_batch_fills_it(cache_of, byte_tokenizer):
    batch = Sequences(cache_of([("a", "b")]), byte_tokenizer, 64).shuffled(0, 0, 8)
    assert segments(byte_tokenizer, batch) == [("^a|b", "b$")] * 8


@pytest.mark.parametrize("packed", [True, False])
def test_packing_in_several_blocks_loses_nothing(packed, cache_of, byte_tokenizer, monkeypatch):
    monkeypatch.setattr(packing, "_BLOCK_EXAMPLES", 200)
    pairs = [("c" * (i * 7 % 23), f"{i}") for i in range(900)]
    rows = Sequences(cache_of([*pairs, "t" * 200]), byte_tokenizer, 64, packed)
    found = segments(byte_tokenizer, everything(rows))
    assert sorted(i for i, _ in found if "|" in i) == sorted(f"^{context}|{response}" for context, response in pairs)
    assert not packed or rows.fill > 0.95


def test_a_row_of_a_million_tokens(cache_of, byte_tokenizer):
    rows = Sequences(cache_of(["a b " * 300_000]), byte_tokenizer, 1 << 20)
    assert sorted(rows.shuffled(0, 0, 2).lengths.tolist()) == [1_200_001 - (1 << 20), 1 << 20]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_permutations(size):
    assert sorted(permute(index, size, key=5) for index in range(size)) == list(range(size))


def test_dialogue_fills_its_rows(corpora, tmp_path):
    tokenizer, train, _ = prepare(DataOptions(train=str(corpora / "dialogue/train.tsv")), TokenizerOptions(), tmp_path)
    rows = Sequences(train, tokenizer, 512)
    assert everything(rows).lengths.mean() / 512 >= 0.95
