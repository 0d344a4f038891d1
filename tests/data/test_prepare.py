import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from reloom import resources
from reloom.data import cache
from reloom.data.corpus import Corpus, data_sources
from reloom.data.entries import cached, file_digest
from reloom.data.examples import Conversation
from reloom.data.holdout import CorpusStats
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import encode_sources, prepare
from reloom.data.sequences import Sequences
from reloom.data.sources import Locations
from reloom.data.tokenizer import SAMPLE_CHARACTERS, train_tokenizer
from reloom.errors import UserError

PAIRS = [(f"What follows {i}?", f"It is {i + 1}.") for i in range(200)]
TABS = "".join(f"{context}\t{response}\n" for context, response in PAIRS)


@pytest.fixture
def run(tmp_path):
    def run(train, folder="cache", options=None, **data):
        return prepare(DataOptions(train=train, **data), options or TokenizerOptions(), tmp_path / folder)

    return run


def texts(tokenizer, tokens):
    return [tuple(map(tokenizer.decode, tokens.bare(index)[:2])) for index in range(len(tokens))]


def test_pairs_are_held_out_from_all_over_and_unseen_by_the_tokenizer(write, run, capsys, monkeypatch):
    monkeypatch.setattr(cache, "_BATCH_CHARACTERS", 100)
    tokenizer, train, val = run(write("a.txt", TABS))
    held = texts(tokenizer, val)
    assert [PAIRS.index(pair) // 20 for pair in held] == list(range(10))
    assert texts(tokenizer, train) == [pair for pair in PAIRS if pair not in held]
    assert "Held out 10 of 200 examples" in capsys.readouterr().err
    altered = "".join(f"zebra\tzebra {pair}\n" if pair in held else "\t".join(pair) + "\n" for pair in PAIRS)
    assert run(write("b.txt", altered)).tokenizer.files() == tokenizer.files()


@pytest.mark.parametrize("size", [2000, 40_960, 100_000])
def test_a_document_is_held_out_from_its_tail(size, write, run, monkeypatch):
    monkeypatch.setattr(cache, "_BATCH_CHARACTERS", 5000)
    head, tail = ("one two\n" * size)[: size * 9 // 10], ("zebra " * size)[: size // 10]
    tokenizer, train, val = run(write("a.txt", head + tail), holdout=0.1)
    assert (train.kind, texts(tokenizer, train), texts(tokenizer, val)) == ("text", [("", head)], [("", tail)])
    assert len(tokenizer.encode("zebra")) == 5


@pytest.mark.parametrize("content", ["a\tb\n", "a\tb\nc\td\ne\tf\ng\th\n", "x"])
def test_tiny_data_validates_on_itself_and_says_so(content, write, run, capsys):
    _, train, val = run(write("a.txt", content))
    assert train.fingerprint == val.fingerprint
    err = capsys.readouterr().err
    assert "validation uses the training data" in err
    assert "Lowered the vocabulary from 2,048" in err


def test_mixed_data_is_prompted_as_pairs(write, run, capsys):
    _, train, val = run([write("a.txt", TABS), write("b.txt", "Prose.")], val=write("c.txt", "More prose."))
    assert (train.kind, val.kind, len(train)) == ("pairs", "text", 201)
    err = capsys.readouterr().err
    assert "mixes 200 pairs and 1 document" in err
    assert "the validation data is text" in err


def test_a_warm_cache_reads_nothing_and_repeats_its_notes(write, run, capsys, monkeypatch, tmp_path):
    cold = run(write("a.txt", "\n" + TABS))
    said = capsys.readouterr().err
    monkeypatch.delattr(Corpus, "read")
    shutil.move("a.txt", "moved.txt")
    warm = run("moved.txt")
    assert capsys.readouterr().err == said.replace("a.txt", "moved.txt")
    resumed = prepare(DataOptions(train="moved.txt"), TokenizerOptions(), tmp_path / "cache", cold.tokenizer)
    assert cold.train.fingerprint == warm.train.fingerprint == resumed.train.fingerprint


def test_the_cache_follows_content_tokenizer_and_format(write, run, tmp_path, byte_tokenizer):
    def fingerprint(name, tokenizer=byte_tokenizer, folder="cache", **data):
        return encode_sources(name, DataOptions(**data), tokenizer, tmp_path / folder).fingerprint

    first = fingerprint(write("a.txt", TABS))
    assert fingerprint(write("b.tsv", TABS.encode("utf-16")), folder="elsewhere") == first
    others = [fingerprint("a.txt", format="lines"), fingerprint("a.txt", columns="2,1")]
    others += [fingerprint("a.txt", run("a.txt").tokenizer), fingerprint(write("a.txt", TABS.replace("7", "8")))]
    assert len({first, *others}) == 5


def test_a_file_that_changes_while_it_is_read_leaves_no_wrong_cache(write, run, monkeypatch):
    def train_and_edit(*arguments):
        write("a.txt", TABS * 2)
        return train_tokenizer(*arguments)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"a\.txt changed"):
        patch.setattr("reloom.data.prepare.train_tokenizer", train_and_edit)
        run(write("a.txt", TABS))
    assert len(run(write("a.txt", TABS)).train) == 190


def test_a_book_among_short_examples_is_never_held_out(write, run):
    write("book.txt", "It was late. " * 400)
    lines = TABS.splitlines(keepends=True)
    for place in range(1, 5):
        names = [write("a.txt", "".join(lines[:place])), "book.txt", write("b.txt", "".join(lines[place:20]))]
        _, train, val = run(names, holdout=0.5)
        assert (len(train), len(val), val.n_pairs) == (11, 10, 10)


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_a_damaged_cache_is_rebuilt(damage, write, run, tmp_path, capsys):
    def batch():
        tokenizer, train, _ = run("a.txt")
        return Sequences(train, tokenizer, 32).shuffled(0, 0, 99).inputs.tolist()

    write("a.txt", TABS)
    expected = batch()
    for path in sorted((tmp_path / "cache").glob("*/*")):
        if content := path.read_bytes():
            path.unlink()
            if damage != "delete":
                path.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "flip" else b""))
            assert batch() == expected
            assert "damaged" in capsys.readouterr().err


def test_an_entry_is_built_once_and_never_by_halves(tmp_path):
    builds = []

    def build(folder):
        builds.append((folder / "file").write_text("x"))
        if len(builds) == 1:
            raise KeyboardInterrupt
        return {"done": True}

    with pytest.raises(KeyboardInterrupt):
        cached(tmp_path, "thing", 1, build)
    assert not list(tmp_path.glob("thing*/*"))
    with ThreadPoolExecutor(4) as pool:
        entries = list(pool.map(lambda _: cached(tmp_path, "thing", 1, build), range(4)))
    assert (len(builds), [entry.facts for entry in entries]) == (2, [{"done": True}] * 4)


def test_a_remembered_digest_does_not_outlive_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr("reloom.data.entries._REHASH_BYTES", 0)
    path = tmp_path / "big"
    path.write_text("one")
    first = file_digest(path)
    assert file_digest(path) == first
    path.write_text("other")
    assert file_digest(path) != first


def test_a_large_corpus_is_sampled_evenly_and_by_seed(write, run, monkeypatch):
    stats = CorpusStats((Conversation(("question", "answer")) for _ in range(50_000)), 30_000, seed=0)
    assert 600 < len(stats.sample) <= 1000
    assert {index // 5000 for index, *_ in stats.sample} == set(range(10))
    monkeypatch.setitem(SAMPLE_CHARACTERS, "bpe", 2000)
    write("a.txt", TABS)
    models = [run("a.txt", f"c{i}", TokenizerOptions(seed=seed)).tokenizer.files() for i, seed in enumerate([0, 0, 1])]
    assert models[0] == models[1] != models[2]


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 0},
        {"format": "xml"},
        {"columns": "a,b,c"},
        {"encoding": "klingon"},
        {"encoding": "zip"},
        {"holdout": 1},
        {"train": []},
    ],
    ids=str,
)
def test_impossible_options_are_named(options):
    with pytest.raises(UserError, match=next(iter(options))):
        DataOptions(**options)


def test_the_sample_is_the_default_and_its_validation_is_new(run):
    tokenizer, train, val = run(None)
    assert not {context for context, _ in texts(tokenizer, train)} & {context for context, _ in texts(tokenizer, val)}
    made = runpy.run_path(str(resources.ROOT / "data" / "make_sample.py"))["make_sample"]()
    assert {name: (resources.ROOT / "data" / name).read_text() for name in made} == made
    assert sum(map(len, made.values())) < 500_000


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("is_clone", [False, True])
def test_the_sample_validates_only_the_sample(is_clone, newline, write, run, tmp_path, monkeypatch):
    for name in (resources.SAMPLE_TRAIN, resources.SAMPLE_VAL):
        write(f"clone/{name}", (resources.ROOT / name).read_bytes().replace(b"\n", newline))
    if is_clone:
        monkeypatch.setattr(resources, "ROOT", tmp_path / "clone")
    else:
        monkeypatch.chdir("clone")
    assert data_sources(DataOptions(), Locations())[1].endswith(resources.SAMPLE_VAL)
    write(f"clone/{resources.SAMPLE_TRAIN}", TABS)
    assert [len(part) for part in run(None)[1:]] == [190, 10]
    write(f"clone/{resources.SAMPLE_VAL}", "my\town\n")
    assert [len(part) for part in run(None)[1:]] == [200, 1]


@pytest.mark.parametrize(
    ("name", "kind", "examples"),
    [("dialogue", "pairs", 12_274), ("korean", "pairs", 11_823), ("book", "text", 2), ("shakespeare", "text", 2)],
)
def test_real_corpora_need_no_flags(name, kind, examples, corpora, run):
    _, train, val = run(str(corpora / name))
    assert (train.kind, len(train) + len(val)) == (kind, examples)


def test_the_example_that_a_run_shows_keeps_both_ends_of_each_part(cache_of, byte_tokenizer):
    from reloom.data.prepare import Prepared
    from reloom.data.sequences import Sequences
    from reloom.training.summary import _framed_example

    cache = cache_of([(f"Read {'x' * 900} Why?", f"As {'y' * 900} so.")])
    shown = _framed_example(Prepared(byte_tokenizer, cache, cache), Sequences(cache, byte_tokenizer, 2048))
    assert all(part in shown for part in ("<start>Read x", "x Why?<sep>[As y", "y so.<end>]")) and len(shown) < 1300
