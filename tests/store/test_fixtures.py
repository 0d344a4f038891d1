"""What released formats wrote must keep its meaning. If these fail, fix the code and leave the fixtures alone."""

import json
import shutil
from pathlib import Path

import pytest

from reloom.cli.main import main
from tests.fixtures import observing

pytestmark = pytest.mark.integration

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDED = {
    f"{file.parent.name}/{name}": values
    for file in sorted(FIXTURES.glob("version_*/recorded.json"))
    for name, values in json.loads(file.read_text()).items()
}
RUNS = [name for name, values in RECORDED.items() if "resumed" in values]


@pytest.fixture
def recorded(folder, tmp_path, monkeypatch):
    """Also moves into a copy of the fixtures of that version."""
    monkeypatch.chdir(shutil.copytree((FIXTURES / folder).parent, tmp_path / "copy"))
    return RECORDED[folder]


@pytest.mark.parametrize("folder", RECORDED)
def test_it_gives_the_same_greedy_tokens(recorded):
    assert observing.generated(recorded["flags"]) == recorded["generate"]
    assert observing.chatted(recorded["flags"]) == recorded["chat"]


@pytest.mark.parametrize("folder", RECORDED)
def test_it_gives_the_same_scores(recorded):
    scores = observing.scores(recorded["flags"] + recorded["evaluate_flags"])
    assert {name: scores[name] for name in recorded["evaluate"]} == pytest.approx(recorded["evaluate"], rel=1e-5)


@pytest.mark.parametrize("folder", RUNS)
def test_its_original_command_resumes_it_to_the_same_losses(folder, recorded):
    losses = observing.resumed_losses(Path(folder).name, recorded["train_flags"])
    assert losses == pytest.approx(recorded["resumed"], rel=1e-5)


@pytest.mark.parametrize("folder", ["version_1/run", "version_2/run", "version_3/run"])
def test_its_folder_alone_resumes_it(recorded):
    assert observing.resumed_losses("run", []) == pytest.approx(recorded["resumed"], rel=1e-5)


@pytest.mark.parametrize("folder", ["version_1/run", "version_2/run"])
def test_it_resumes_from_its_saved_config(recorded):
    losses = observing.resumed_losses("run", ["-config", "run/config.gin"])
    assert losses == pytest.approx(recorded["resumed"], rel=1e-5)


@pytest.mark.parametrize("folder", ["version_1/run"])
def test_it_resumes_without_its_saved_config(recorded):
    Path("run/config.gin").unlink()
    assert observing.resumed_losses("run", recorded["train_flags"]) == pytest.approx(recorded["resumed"], rel=1e-5)


@pytest.mark.parametrize("folder", ["version_1/own_block_bundle"])
def test_a_bundle_with_its_own_block_still_needs_trust(recorded, capsys):
    assert main(["generate", "-dir", "own_block_bundle", "-prompt", "Hello"]) == 2
    assert "-trust_code" in capsys.readouterr().err
