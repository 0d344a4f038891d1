import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from reloom.cli.main import COMMANDS, main
from reloom.store.run_folder import RunFolder

TABS = "".join(f"What follows {i}?\tIt is {i + 1}.\n" for i in range(100))


@pytest.fixture(autouse=True)
def pairs_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(TABS)


def prepare(capsys, *arguments):
    status = main(["prepare", "-json", *map(str, arguments)])
    out, err = capsys.readouterr()
    return status, json.loads(out) if out else None, err


def test_it_leaves_a_tokenizer_and_a_cache_that_a_second_run_reuses(capsys):
    first = status, result, err = prepare(capsys, "-train", "a.txt", "-vocab_size", 300)
    assert (status, result["kind"], result["vocab_size"]) == (0, "pairs", 300)
    assert (result["train"]["examples"], result["val"]["examples"]) == (95, 5)
    assert "Held out 5 of 100" in err
    assert RunFolder("train").read_tokenizer().vocab_size == 300
    written = {path: path.stat().st_mtime_ns for path in Path("train/cache").glob("*/*")}
    assert written
    assert prepare(capsys, "-train", "a.txt", "-vocab_size", 300) == first
    assert {path: path.stat().st_mtime_ns for path in Path("train/cache").glob("*/*")} == written


def test_changed_data_and_flags_take_effect(capsys):
    prepare(capsys, "-train", "a.txt", "-vocab_size", 300)
    Path("a.txt").write_text(TABS * 2)
    result = prepare(capsys, "-train", "a.txt", "-vocab_size", 280, "-format", "lines")[1]
    assert (result["kind"], result["train"]["examples"]) == ("text", 190)
    assert RunFolder("train").read_tokenizer().vocab_size == 280


def test_another_runs_tokenizer(capsys):
    first = prepare(capsys, "-train", "a.txt", "-vocab_size", 300)[1]
    assert prepare(capsys, "-train", "a.txt", "-dir", "other", "-tokenizer", "train/bpe.model")[1] == first


@pytest.mark.parametrize("source", [".", "*", "**/*"])
def test_the_run_folder_never_becomes_data(source, capsys):
    expected = prepare(capsys, "-train", "a.txt", "-dir", "first")[1]
    Path("first/notes.txt").write_text("Not\tdata\n")
    assert [prepare(capsys, "-train", source)[1] for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-train", "absent.txt"], "absent.txt does not exist"),
        (["-train", "a.txt", "-vocab_size", 10], "minimum is 262"),
        (["-train", "a.txt", "-tokenizer", "a.txt"], "no SentencePiece model"),
        (["-train", "a.txt", "-dir", "a.txt"], "-dir"),
        (["-train", "a.txt", "-columns", "q,a"], "a.txt, line 1"),
    ],
)
def test_mistakes_get_a_message(arguments, message, capsys):
    status, result, err = prepare(capsys, *arguments)
    assert (status, result) == (2, None)
    assert message in err


def test_a_folder_in_use_is_left_alone(capsys):
    with RunFolder("train").claim():
        assert prepare(capsys, "-train", "a.txt")[0] == 2
    assert not Path("train/cache").exists()


def test_prepare_inspect_and_help_import_neither_jax_nor_trax():
    commands = [["prepare", "-train", "a.txt"], ["prepare", "-config", "gpt2", "-train", "a.txt"], ["inspect", "a.txt"]]
    commands += [["--help"], ["-help"], ["train", "-help"], *([name, "--help"] for name in COMMANDS)]
    program = f"""
import sys
from reloom.cli.main import main
for command in {commands}:
    try:
        status = main(command)
    except SystemExit as stop:
        status = stop.code
    heavy = {{"jax", "trax", "tensorflow"}} & set(sys.modules)
    assert status == 0 and not heavy, (command, status, heavy)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
