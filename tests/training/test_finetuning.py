"""Fine-tuning through the command, from a tiny Llama."""

import dataclasses
import shutil

import numpy as np
import pytest

from reloom.cli.main import main
from reloom.config.layering import draft, load_config
from reloom.config.statements import bound
from reloom.store.loading import load_model, read_weights
from reloom.training import finetuning
from reloom.training.plan import make_plan
from reloom.training.resolving import resolve, spell_out
from reloom.training.summary import warn_of_surprises
from tests.reference.kernels import normal
from tests.runs import train_tiny

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("source") / "run", "llama", "-steps", 1, gin="sizes.n_layers = 4")


def tune(source, folder, *flags, data=None):
    data = data or source.with_suffix(".tsv")
    arguments = ["-init_from", source, "-dir", folder, "-train", data, "-gin", "run.samples = 0"]
    return main(["train", *map(str, [*arguments, *flags])])


def test_adapters_are_the_default_and_resume_exactly_without_their_source(source, tmp_path, capsys):
    copy, data = shutil.copytree(source, tmp_path / "source"), source.with_suffix(".tsv")
    flags = "-steps", 4, "-checkpoint_every", 2, "-gin", "lora.dropout = 0.1", "-gin", "run.frozen_dtype = 'bfloat16'"
    assert tune(copy, tmp_path / "whole", *flags, data=data) == 0
    assert "preset lora" in capsys.readouterr().err
    shutil.rmtree(copy)
    shutil.rmtree(shutil.copytree(tmp_path / "whole", tmp_path / "cut") / "checkpoints" / "4")
    assert main(["train", "-dir", str(tmp_path / "cut")]) == 0
    assert "from step 2" in capsys.readouterr().err
    whole, cut = (read_weights(tmp_path / name, "latest").weights for name in ("whole", "cut"))
    assert all(np.array_equal(whole[name], cut[name]) for name in whole)
    for name, weight in read_weights(source).weights.items():
        assert np.array_equal(whole[name], np.asarray(weight).astype(whole[name].dtype))
    assert tune(copy, tmp_path / "cut", *flags, data=data) == 0  # Its own command, although the source is gone.
    assert whole["blocks.3.mlp.down.kernel"].dtype == "bfloat16" and np.any(whole["blocks.3.mlp.down.lora_b"])
    assert tune(copy, tmp_path / "cut", *flags, "-gin", "lora.alpha = 8", data=data) == 2
    assert "lora.alpha: was 32, is now 8" in capsys.readouterr().err

    # One binding trains every weight instead, at a safe rate, from the merged model.
    full = "-steps", 1, "-gin", "lora.rank = None", "-gin", "run.learning_rate = 1e-9"
    assert tune(tmp_path / "whole", tmp_path / "full", *full, data=data) == 0
    said = capsys.readouterr().err
    assert "preset finetune" in said and "suits adapters" not in said
    merged, tuned = load_model(tmp_path / "whole"), load_model(tmp_path / "full")
    assert merged.adapter and not tuned.adapter
    for name, weight in merged.weights.items():
        np.testing.assert_allclose(tuned.weights[name], weight, atol=1e-6)


def test_a_source_in_bfloat16_is_held_so(source):
    stored = read_weights(source)
    narrow = {name: np.asarray(weight).astype("bfloat16") for name, weight in stored.weights.items()}
    config = draft(load_config(None, flags={"run.init_from": str(source)})).spec
    for weights, dtype in ((stored.weights, "float32"), (narrow, "bfloat16")):
        started, _ = finetuning.starting_from(config, dataclasses.replace(stored, weights=weights), trusted=False)
        plan = make_plan(spell_out(started).spec, stored.tokenizer.vocab_size)
        assert plan.trainer.specs["blocks.0.mlp.up.kernel"].dtype == dtype
        assert draft(load_config(None), plan.spec, has_trained=True).spec.run.frozen_dtype == dtype


def test_adapters_learn_in_proportion_to_the_source(source):
    stored, rates = read_weights(source), []
    config = draft(load_config(None, flags={"run.init_from": str(source)})).spec
    for size in (0.02, 0.2):
        weights = {name: size * normal(*weight.shape) for name, weight in stored.weights.items()}
        started, _ = finetuning.starting_from(config, dataclasses.replace(stored, weights=weights), trusted=False)
        rates.append(started.settings.values_of("Muon")["adapter_rate"])
    assert rates == pytest.approx([0.15, 1.5], rel=0.1)
    resumed = draft(load_config("lora"), spell_out(started).spec, has_trained=True).spec
    assert resumed.settings.values_of("Muon")["adapter_rate"] == rates[1]


def test_a_sources_adapters_train_on_where_they_are(source):
    stored, config = read_weights(source), draft(load_config(None, flags={"run.init_from": str(source)})).spec
    assert finetuning.starting_from(config, stored)[0].settings.by_key()["lora.layers"] == ["upper"]
    settings = stored.settings + bound({"lora.rank": 16, "lora.layers": ["*.q"]}, "the source")
    started, _ = finetuning.starting_from(config, dataclasses.replace(stored, settings=settings))
    assert started.settings.by_key()["lora.layers"] == ["*.q"]


def test_a_run_from_before_the_preset_changed_keeps_its_adapters_and_optimizer(source):
    spec = resolve(load_config("lora", flags={"run.init_from": str(source), "data.max_length": 16})).spec
    older = spec.settings.where(lambda binding: binding.key != "Muon.balance_adapters")
    saved = spec.with_settings(older + bound({"lora.layers": ["*"]}, "the older preset", "preset"))
    resumed = draft(load_config("lora"), saved, has_trained=True).spec.settings.by_key()
    assert resumed["lora.layers"] == ["*"] and "Muon.balance_adapters" not in resumed


def test_the_adapters_rate_on_every_weight_is_warned_of(source, caplog):
    bindings = ["lora.rank = None", "run.learning_rate = 0.001"]
    run = resolve(load_config(None, bindings, {"run.init_from": str(source), "data.max_length": 16}))
    warn_of_surprises(make_plan(run.spec), run)
    assert "suits adapters" in caplog.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("run.steps = 9", {"run.learning_rate": 0.001, "lora.rank": 16, "run.epochs": None, "run.steps": 9}),
        ("lora.rank = None", {"run.learning_rate": 0.0001, "lora.rank": None, "run.steps": 200}),
        ("run.learning_rate = 2e-4", {"run.learning_rate": 2e-4, "lora.rank": None, "run.warmup_steps": 10}),
        ("run.learning_rate = 2e-4\nlora.rank = 4", {"run.learning_rate": 2e-4, "lora.rank": 4, "run.epochs": 3}),
        ("include 'lora'\nlora.rank = None", {"run.learning_rate": 0.0001, "lora.rank": None}),
        ("include 'finetune'", {"run.learning_rate": 0.0001, "lora.rank": None}),
        ("sizes.dropout = 0.1", {"lora.rank": 16, "sizes.dropout": 0.1}),
    ],
)
def test_what_ones_own_config_leaves_out_comes_from_a_fine_tuning_preset(source, tmp_path, text, expected):
    (tmp_path / "mine.gin").write_text(text)
    run = resolve(load_config(tmp_path / "mine.gin", flags={"run.init_from": str(source)}))
    assert expected.items() <= run.spec.settings.by_key().items() and not run.ignored
    assert run.spec.model.dropout == expected.get("sizes.dropout", 0)
