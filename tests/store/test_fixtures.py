"""What format version 1 wrote must keep opening. If these fail, mend the code and leave the fixtures alone."""

import json
import shutil
from pathlib import Path

import pytest

from reloom.cli.main import main
from reloom.store.loading import load_model
from tests.runs import read_metrics
from tests.store.samples import assert_identical

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version_1"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "copy"))


def test_the_run_and_the_bundle_open_as_the_same_model():
    run, bundle = load_model("run"), load_model("bundle")
    assert_identical(run.weights, bundle.weights)
    assert run.tokenizer.fingerprint == bundle.tokenizer.fingerprint
    assert (run.step, run.kind, run.model.name) == (bundle.step, bundle.kind, "FastReformer")


def test_the_bundle_still_scores_what_it_scored_then(capsys):
    assert main(["evaluate", "-dir", "bundle", "-val", "pairs.tsv", "-json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(read_metrics("run")[-1]["val_loss"], abs=1e-4)


def test_the_run_resumes_from_its_saved_config(capsys):
    before = read_metrics("run")
    assert main(["train", "-dir", "run", "-config", "run/config.gin", "-steps", "6"]) == 0
    assert "Resuming from step 4" in capsys.readouterr().err
    after = read_metrics("run")
    assert after[:4] == before
    assert after[-1]["step"] == 6
    assert after[-1]["val_loss"] < before[-1]["val_loss"]
