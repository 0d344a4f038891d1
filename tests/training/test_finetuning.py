"""Fine-tuning through the command, from a tiny Llama."""

import shutil

import numpy as np
import pytest

from reloom.cli.main import main
from reloom.store.loading import load_model
from reloom.store.weights import read_weights
from tests.runs import train_tiny


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("source") / "run", "llama", "-steps", 1, gin="sizes.n_layers = 4")


def tune(source, folder, *flags, data=None):
    data = data or source.with_suffix(".tsv")
    arguments = ["-init_from", source, "-dir", folder, "-train", data, "-batch_size", 4, "-gin", "run.samples = 0"]
    return main(["train", *map(str, [*arguments, *flags])])


def test_adapters_are_the_default_and_resume_exactly_without_their_source(source, tmp_path, capsys):
    copy, data = shutil.copytree(source, tmp_path / "source"), source.with_suffix(".tsv")
    flags = "-steps", 4, "-checkpoint_every", 2, "-gin", "lora.dropout = 0.1", "-gin", "run.frozen_dtype = 'bfloat16'"
    assert tune(copy, tmp_path / "whole", *flags, data=data) == 0
    assert "preset lora" in capsys.readouterr().err
    shutil.rmtree(copy)
    shutil.rmtree(shutil.copytree(tmp_path / "whole", tmp_path / "cut") / "checkpoints" / "4")
    assert tune(copy, tmp_path / "cut", *flags, data=data) == 0
    assert "from step 2" in capsys.readouterr().err
    whole, cut = (read_weights(tmp_path / name, "latest").weights for name in ("whole", "cut"))
    assert all(np.array_equal(whole[name], cut[name]) for name in whole)
    for name, weight in read_weights(source).weights.items():
        assert np.array_equal(whole[name], np.asarray(weight).astype(whole[name].dtype))
    assert whole["blocks.3.mlp.down.kernel"].dtype == "bfloat16" and np.any(whole["blocks.3.mlp.down.lora_b"])
    assert tune(copy, tmp_path / "cut", *flags, "-gin", "lora.alpha = 8", data=data) == 2
    assert "lora.alpha: was 32, is now 8" in capsys.readouterr().err

    # One binding trains every weight instead, at a safe rate, from the merged model.
    full = "-steps", 1, "-gin", "lora.rank = None", "-gin", "run.learning_rate = 1e-9"
    assert tune(tmp_path / "whole", tmp_path / "full", *full, data=data) == 0
    assert "preset finetune" in capsys.readouterr().err
    merged, tuned = load_model(tmp_path / "whole"), load_model(tmp_path / "full")
    assert merged.adapter and not tuned.adapter
    for name, weight in merged.weights.items():
        np.testing.assert_allclose(tuned.weights[name], weight, atol=1e-6)
