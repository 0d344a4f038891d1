from pathlib import Path

import gin
import pytest

import reloom
from reloom import resources
from reloom.cli.main import main
from reloom.compat import tl
from reloom.config.statements import parse
from reloom.config.trax_files import for_training
from reloom.store.loading import load_model
from tests.runs import read_metrics, tiny_arguments, train_tiny


@pytest.mark.exhaustive
def test_a_gin_file_from_an_older_trax_project_trains_as_it_is(tmp_path, capsys):
    older = Path(__file__).with_name("older_project.gin")
    flags = "-config", older, "-batch_size", 4, "-gin", "run.samples = 0"
    folder = train_tiny(tmp_path / "run", "gpt2", *flags)
    warnings = capsys.readouterr().err
    assert (
        "not causal" in warnings and "pos_axial_shape" in warnings and "ignored train.eval_steps, batch_fn" in warnings
    )
    metrics = read_metrics(folder)
    assert [line["learning_rate"] for line in metrics] == pytest.approx([0.03125 * n / 4 / 2 for n in (1, 2, 3)])
    assert metrics[2]["val_loss"] < metrics[1]["val_loss"]
    loaded = load_model(folder)
    assert (loaded.tokenizer.vocab_size, loaded.model.max_len) == (290, 32)
    assert {(1, 4, 1, 4), (1, 1, 8, 12)} <= {weight.shape for weight in loaded.weights.values()}  # Axial positions.


def test_a_kind_of_positions_given_as_the_axial_shape_becomes_pos_type():
    older = "train.model = @trax.models.ReformerLM\nReformerLM.axial_pos_shape = 'fixed-base'\n"
    assert for_training(parse(older, "older.gin")).values_of("ReformerLM") == {"pos_type": "fixed-base"}


def test_the_documented_block_of_ones_own_trains(tmp_path):
    examples = resources.ROOT / "docs" / "examples"
    folder = train_tiny(tmp_path / "run", "hybrid", gin=f"include {str(examples / 'token_shift.gin')!r}\n" + SMALL)
    assert "blocks.0.mixer.out.kernel" in load_model(folder).weights
    metrics = read_metrics(folder)
    assert metrics[-1]["train_loss"] < metrics[0]["train_loss"]
    source = (examples / "token_shift.py").read_text()
    assert source in (resources.ROOT / "docs" / "blocks.md").read_text(encoding="utf-8")


SMALL = "sizes.d_model = 16\nsizes.n_layers = 2\ndata.max_length = 48\nrun.steps = 4\nrun.optimizer = @AdamW\n"


@gin.configurable
def PlainTraxBlock(d_model, mode="train"):
    return tl.Residual(tl.LayerNorm(), tl.CausalConv(d_model, 3), tl.Dropout(0.1, mode=mode))


@pytest.mark.exhaustive
def test_any_trax_layer_serves_as_a_block(tmp_path):
    blocks = "Decoder.blocks = [@PlainTraxBlock]\nsizes.n_layers = 1\nDecoder.reversible = True"
    assert main(tiny_arguments(tmp_path / "run", "hybrid", gin=blocks)) == 0
    model = load_model(tmp_path / "run").model
    assert not model.packs and not model.has_cache
    assert len(reloom.load(tmp_path / "run").generate("What follows 1?", min_tokens=3, max_tokens=3).tokens) == 3
