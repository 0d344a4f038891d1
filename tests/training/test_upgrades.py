"""A run that began before its preset gained settings goes on as it was, with its original command."""

import shutil

import pytest

import reloom
from reloom import resources
from reloom.cli.main import main
from reloom.config import statements, upgrades
from reloom.config.layering import load_config
from reloom.training.plan import make_plan
from reloom.training.summary import warn_of_surprises
from tests.runs import PAIRS, read_metrics

TINY = ["sizes.d_model = 16", "sizes.d_ff = 32", "tokenizer.vocab_size = 300", "run.samples = 0"]
TINY += ["data.max_length = 48", "run.batch_size = 4", "run.report_every = 1"]


def train(folder, steps, *flags):
    data = folder.with_name("pairs.tsv")
    data.write_text("".join(f"{context}\t{response}\n" for context, response in PAIRS))
    arguments = ["-dir", folder, "-train", data, "-steps", steps, *flags, *(f"-gin={binding}" for binding in TINY)]
    assert main(["train", "-config", "reformer", *map(str, arguments)]) == 0
    return reloom.load(folder).loaded.model.config


def test_old_runs_keep_their_model_and_new_ones_get_the_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as before:
        read = statements.read
        before.setattr(statements, "read", lambda *args: read(*args).where(lambda b: not upgrades.is_upgrade(b)))
        old = train(tmp_path / "old", 1)
    assert old.positions == "axial"
    assert train(tmp_path / "old", 2) == old
    assert [line["step"] for line in read_metrics(tmp_path / "old") if "train_loss" in line] == [1, 2]
    assert train(tmp_path / "tuned", 1, "-init_from", tmp_path / "old") == old

    new = train(tmp_path / "new", 1)
    assert (new.positions, dict(new.blocks[0].branches)["mixer"].next_values) == ("none", True)
    assert train(tmp_path / "new", 2) == new
    assert "run.token_noise = 0.0\n" in (tmp_path / "old" / "config.gin").read_text()
    assert "run.token_noise = 0.3\n" in (tmp_path / "new" / "config.gin").read_text()


@pytest.mark.parametrize("name", [resources.DEFAULT_CONFIG, *statements.preset_names()])
def test_an_upgrade_is_in_force_and_changes_every_value_that_it_binds(name):
    config = load_config(name)
    before = upgrades.as_trained(config, "")
    for binding in filter(upgrades.is_upgrade, config.bindings):
        assert config.find(binding.key) is binding
        assert not before.find(binding.key) or before.find(binding.key).value != binding.value


def test_a_copy_of_the_presets_has_upgrades_too(tmp_path):
    config = load_config(str(shutil.copytree(resources.PRESETS, tmp_path / "configs") / "relm.gin"))
    assert config.find("run.token_noise") and not upgrades.as_trained(config, "").find("run.token_noise")


def test_a_line_added_to_the_default_config_wins_over_its_upgrade(tmp_path):
    text = resources.DEFAULT_CONFIG.read_text().replace("sizes.d_ff", "FastReformer.positions = 'axial'\nsizes.d_ff")
    (tmp_path / "config.gin").write_text(text)
    assert load_config(str(tmp_path / "config.gin")).find("FastReformer.positions").value == "axial"


@pytest.mark.parametrize(
    ("bindings", "warns"),
    [([], False), (["FastReformer.attention = ['full']"], True), (["LSHBlock.next_values = False"], True)],
)
def test_a_model_left_with_no_positions_gets_a_warning(bindings, warns, caplog):
    warn_of_surprises(make_plan(load_config(resources.DEFAULT_CONFIG, bindings), 300))
    assert ("block.rotary = True" in caplog.text) == warns
    caplog.clear()
    warn_of_surprises(make_plan(load_config(resources.DEFAULT_CONFIG, [*bindings, "block.rotary = True"]), 300))
    assert not caplog.text
