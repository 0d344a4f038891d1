"""What release 0.1 left behind is neither refused nor changed without cause."""

import shutil

import pytest

from reloom.cli.main import main
from reloom.data.folders import data_files
from reloom.errors import UserError
from reloom.store import edited_config
from reloom.store.run_folder import Index, RunFolder
from tests.store.test_fixtures import FIXTURES


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "version_1" / "run", tmp_path / "run")


@pytest.mark.parametrize("line", ["trax.fastmath.ops.backend.name = 'jax'", "mine.helper.scale = 2"])
def test_what_the_schedule_read_before_the_model_did_is_no_edit(run, monkeypatch, line):
    monkeypatch.setattr(edited_config, "saved_bindings_in_use", lambda _text, _size, bindings: bindings)
    folder = RunFolder(run)
    text, rest = folder.read_config(), (folder.path, folder.read_record(), 300)
    edited_config.require_recorded_model(text.replace("\nsizes.", f"\n{line}\n\nsizes.", 1), *rest)
    for edited in (f"{text}{line}\n", f"{line}\n{text}"):
        with pytest.raises(UserError, match=f"remove {line}"):
            edited_config.require_recorded_model(edited, *rest)


def test_its_samples_are_no_data_after_an_upgrade(run):
    (run / "pairs.tsv").write_text("a\tb\n")
    (run / "samples.json").write_text('[{"context": "a", "model": "b", "expected": "c"}]')
    Index(RunFolder(run).path).write()
    assert data_files(str(run)) == [str(run / "pairs.tsv")]


def test_it_does_not_start_afresh_with_only_a_damaged_checkpoint_left(run):
    shutil.rmtree(run / "checkpoints")
    (run / "checkpoints" / "4.damaged").mkdir(parents=True)
    with pytest.raises(UserError, match="checkpoints are missing"), RunFolder(run).claim():
        pass


def test_preparing_data_does_not_upgrade_it(run, tmp_path):
    index = (run / "run.json").read_bytes()
    (tmp_path / "pairs.tsv").write_text("a\tb\n")
    assert main(["prepare", "-dir", str(run), "-train", str(tmp_path / "pairs.tsv")]) == 0
    assert (run / "run.json").read_bytes() == index
