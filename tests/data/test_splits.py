import glob
import json

import pytest

from reloom.data.corpus import find_parts
from reloom.data.notes import Notes
from reloom.data.options import DataOptions
from reloom.data.sources import Locations
from reloom.errors import UserError

SHARD = "-00000-of-00001.parquet"


@pytest.fixture
def parts(write):
    """Writes files into d/, and gives the names of those that train and of those that validate."""

    def parts(files, train="d", val=None):
        for file in files.split():
            write(f"d/{file}", json.dumps({"text": file}))
        [part], held = find_parts(DataOptions(train, val), Locations())
        corpora = part.corpus, held[0].corpus if held else part.validation
        return tuple(" ".join(name[2:] for name in corpus.names) if corpus else "" for corpus in corpora)

    return parts


@pytest.mark.parametrize(
    ("train", "validation", "left_out"),
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl all.jsonl"),
        ("Train.csv", "", "test.tsv"),
        ("train.txt", "dev.txt", "test.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("train-v2.0.json", "dev-v2.0.json", ""),
        ("alpaca_train_10k.json.gz", "", "alpaca_test_500.json.gz"),
        ("trainset.csv", "", "testset.csv train_test.csv"),
        ("chatTrain.json", "chatDev.json", "chatTest.json"),
        ("train.jsonl", "eval.jsonl", ""),
        ("train.jsonl", "val.jsonl", "eval.jsonl"),
        ("data.jsonl", "", "test.jsonl"),
        ("train_1.jsonl train_2.jsonl", "valid.jsonl", ""),
        ("data/train/a.txt data/train/b.txt", "data/val/a.txt", "data/test/a.txt data/test/train.txt"),
        ("en/train.jsonl fr/train.jsonl", "en/dev.jsonl", "fr/test.jsonl"),
        ("train-00000-of-00002.parquet train-00001-of-00002.parquet", "", f"test{SHARD} unsupervised{SHARD}"),
        (f"data/train_sft{SHARD}", "", f"data/train_gen{SHARD} data/test_sft{SHARD} data/test_gen{SHARD}"),
        (f"train{SHARD}", f"validation_matched{SHARD} validation_mismatched{SHARD}", f"test_matched{SHARD}"),
        (
            "train/data-00000-of-00001.arrow",
            "",
            "dataset_dict.json train/state.json train/dataset_info.json train/cache-1f.arrow "
            "test/data-00000-of-00001.arrow",
        ),
    ],
)
def test_layouts(train, validation, left_out, parts, capsys):
    assert parts(f"{train} {validation} {left_out}") == (train, validation)
    said = capsys.readouterr().err
    assert "d: training on its split train" in said
    assert ("leaving out" in said) == bool(left_out) and ("validating on" in said) == bool(validation)


@pytest.mark.parametrize(
    "files",
    [
        "a.txt night-train.txt the-test.txt",
        "test.py tests/a.py train.py",
        "billing.csv dev_questions.csv train_tickets.csv",
        "contest.jsonl restraint.jsonl",
        "notes.txt test.txt",
        "test.jsonl",
        "state.json",
        "data-00000-of-00001.arrow",
    ],
)
def test_other_folders_are_read_whole(files, parts):
    assert parts(files) == (files, "")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("dev.jsonl test.jsonl", "no train split: its splits are validation, test"),
        (f"test{SHARD}", "no train split"),
        (f"train_en{SHARD} train_fr{SHARD} test{SHARD}", "several train splits"),
    ],
)
def test_a_split_is_not_guessed(files, message, parts):
    with pytest.raises(UserError, match=message):
        parts(files)
    last = files.split()[-1]
    assert parts("", train=f"d/{last[:4]}*") == (last, "")


def test_val_replaces_the_validation_split_and_never_takes_the_train_split(parts):
    assert parts("train.jsonl test.jsonl", val="d") == ("train.jsonl", "test.jsonl")
    assert parts("val.jsonl", val="d") == ("train.jsonl", "val.jsonl")
    assert parts("", val="d/test.jsonl") == ("train.jsonl", "test.jsonl")
    assert parts("", train="d/*.jsonl") == ("train.jsonl", "val.jsonl")


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        ("train.jsonl val.jsonl test.jsonl LICENSE README.md", "d/*"),
        ("train.jsonl val.jsonl test.jsonl LICENSE", "d/*.jsonl"),
        ("train/a.txt train/b.txt dev/a.txt test/a.txt", "d/*"),
        ("train/a.txt train/b.txt dev/a.txt test/a.txt", "d/*/*"),
        ("a.txt b.txt LICENSE.txt", "d/*.txt"),
    ],
)
def test_what_a_shell_expands_acts_as_the_folder(files, pattern, parts):
    assert parts(files) == parts("", train=sorted(glob.glob(pattern)))


def test_chosen_files_train_but_a_test_split_only_if_named_twice(parts):
    files = "train.jsonl dev.jsonl test.jsonl"
    assert parts(files, train=["d/train.jsonl", "d/dev.jsonl"]) == ("train.jsonl dev.jsonl", "")
    assert parts("", train=["d/test.jsonl", "d/train.jsonl"]) == ("train.jsonl", "")
    assert parts("", train=["d/train.jsonl", "d/test.jsonl", "d/test.jsonl"]) == ("train.jsonl test.jsonl", "")


@pytest.mark.parametrize("key", ["split", "Set", "meta.split"])
def test_a_key_divides_a_file_as_names_divide_a_folder(key, write, capsys):
    def read(splits, **options):
        write("a.csv", f"q,a,{key}\n" + "".join(f"{split}?,a,{split}\n" for split in splits.split()))
        [part], held = find_parts(DataOptions("a.csv", **options), Locations())
        corpora = part.corpus, held[0].corpus if held else part.validation
        return [[pair.texts[0][:-1] for pair in corpus.read(Notes())] for corpus in corpora if corpus]

    assert read("Test TRAIN dev spare") == [["TRAIN"], ["dev"]]
    assert read("test train") == [["train"]]
    assert read("test train", val="a.csv") == [["train"], ["test"]]
    assert read("test train dev", keep=f"{key}=test") == [["test"]]
    assert read("test dev", ignore=key) == [["test", "dev"]]
    assert read("left right") == [["left", "right"]]
    assert "look too good" not in capsys.readouterr().err
