import json
import subprocess
import sys

import pytest

from reloom.errors import UserError
from reloom.store.bundle import write_bundle
from reloom.store.run_folder import FORMAT_VERSION, RunFolder
from tests.store import samples
from tests.store.samples import CONFIG, contents, flip_bit, record, recorded_folder, state, tokenizer, truncate

HOLD_FOLDER = """
import sys
from reloom.store.run_folder import RunFolder
with RunFolder(sys.argv[1]).claim():
    print(sorted({"jax", "tensorflow", "trax"} & set(sys.modules)), flush=True)
    sys.stdin.read()
"""


def refusal_of(path):
    with pytest.raises(UserError) as refusal, RunFolder(path).claim():
        pass
    return str(refusal.value)


def test_reading_creates_nothing(tmp_path):
    folder = RunFolder(tmp_path / "run")
    assert (folder.read_record(), folder.read_tokenizer()) == (None, None)
    assert not (tmp_path / "run").exists()


def test_the_record_config_and_tokenizer_come_back(tmp_path):
    recorded_folder(tmp_path)
    folder = RunFolder(tmp_path)
    assert folder.read_record() == record()
    assert folder.read_spec().settings.text() == (tmp_path / "config.gin").read_text() == CONFIG.text()
    assert folder.read_tokenizer().fingerprint == tokenizer().fingerprint
    assert {path.name for path in tmp_path.iterdir()} == {"bpe.model", "config.gin", "run.json", "template.json"}


def test_the_users_own_files_are_never_overwritten(tmp_path):
    own = {"config.gin": "# mine", "run-config.gin": "# mine too", "bpe.model": "another tokenizer"}
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    folder = recorded_folder(tmp_path)
    samples.recorded_folder(tmp_path, samples.OTHER_CONFIG)
    assert {name: (tmp_path / name).read_text() for name in own} == own
    assert folder.read_spec().settings.by_key() == {"run.steps": 9}
    assert folder.read_tokenizer().fingerprint == tokenizer().fingerprint


def test_the_working_folder_gains_no_default_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert recorded_folder(".").read_spec().settings.text() == CONFIG.text()
    assert not (tmp_path / "config.gin").exists()


def test_a_prepared_tokenizer_can_be_replaced_until_there_is_a_checkpoint(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_tokenizer(tokenizer(280))
    assert folder.read_record() is None
    folder.write_tokenizer(tokenizer())
    recorded_folder(tmp_path)
    (tmp_path / "checkpoints" / "5").mkdir(parents=True)
    with pytest.raises(UserError, match="another tokenizer"):
        folder.write_tokenizer(tokenizer(280))
    assert folder.read_tokenizer().fingerprint == tokenizer().fingerprint


@pytest.mark.parametrize("name", ["bpe.model", "run.json"])
@pytest.mark.parametrize("damage", [flip_bit, truncate])
def test_a_damaged_file_is_named(tmp_path, name, damage):
    folder = recorded_folder(tmp_path)
    damage(tmp_path / name)
    with pytest.raises(UserError, match=name):
        folder.read_tokenizer()


def test_a_second_writer_is_refused_until_the_first_ends(tmp_path):
    with RunFolder(tmp_path / "run").claim():
        assert "another run is using" in refusal_of(tmp_path / "run")
    with RunFolder(tmp_path / "run").claim() as folder:
        assert folder.path.is_dir()


def test_a_killed_run_leaves_no_lock_and_holding_one_needs_no_jax(tmp_path):
    command = [sys.executable, "-c", HOLD_FOLDER, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert holder.stdout.readline() == "[]\n"
            assert "another run is using" in refusal_of(tmp_path)
        finally:
            holder.kill()
    with RunFolder(tmp_path).claim() as folder:
        assert folder.read_record() is None


def test_a_bundle_is_refused_untouched(tmp_path):
    write_bundle(tmp_path, samples.stored(state(0), 0, "text"))
    before = contents(tmp_path)
    assert "-init_from" in refusal_of(tmp_path)
    assert contents(tmp_path) == before


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": "reloom-run", "format_version": FORMAT_VERSION + 1}))
    assert "Upgrade Reloom" in refusal_of(tmp_path)


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints/100/model.pt", "run.json"])
def test_another_programs_results_are_refused_untouched(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"epoch": 1}\n')
    before = contents(tmp_path)
    assert "another" in refusal_of(tmp_path)
    assert contents(tmp_path) == before


def test_a_file_is_not_a_folder(tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "is a file" in refusal_of(tmp_path / "notes")


@pytest.mark.parametrize("path", ["", "gs://", "ftp://localhost/run"])
def test_unusable_names_are_refused(path):
    with pytest.raises(UserError, match="folder"):
        RunFolder(path)
