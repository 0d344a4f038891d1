import itertools
import json
import shutil

import numpy as np
import pytest

from reloom.cli.main import main
from reloom.compat import trax
from reloom.data.sequences import Sequences
from reloom.evaluation.loss import Evaluator, Score
from reloom.store.loading import read_weights
from tests.runs import PAIRS, read_metrics, tiny_arguments, train_tiny

GIN = """
sizes.n_layers = 1
sizes.dropout = 0.1
run.schedule = @lr_schedules.constant
lr_schedules.constant.value = 0.01
"""


def train(folder, *flags, gin=""):
    return train_tiny(folder, "gpt2", *flags, gin=GIN + gin)


def status(folder, *flags, gin="", **options):
    return main(tiny_arguments(folder, "gpt2", *flags, gin=GIN + gin, **options))


def assert_same_weights(first, second):
    np.testing.assert_equal(read_weights(first, "latest").weights, read_weights(second, "latest").weights)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished") / "run")


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_traxs_loop_takes_every_step(run, monkeypatch):
    stock = trax.supervised.training.Loop
    run_steps = stock.run
    monkeypatch.setattr(stock, "run", lambda loop, n_steps: run_steps(loop, n_steps - 2))
    assert status(run, "-steps", 9) == 0
    assert [line["step"] for line in read_metrics(run)] == [1, 2, 3, 4, 5, 6, 7]


def test_bpe_dropout_ends_after_three_quarters_of_a_resumed_run(run, monkeypatch):
    rates, shuffled = {}, Sequences.shuffled

    def recorded(sequences, seed, first, count, noise, bpe_dropout):
        rates[first] = bpe_dropout
        return shuffled(sequences, seed, first, count, noise, bpe_dropout)

    monkeypatch.setattr(Sequences, "shuffled", recorded)
    assert status(run, "-steps", 8, gin="run.bpe_dropout = 0.1") == 0
    assert [rate for rate, _ in itertools.groupby(rates[first] for first in sorted(rates))] == [0.1, 0]
    rows = min(rates) // 4  # In each of the four steps before.
    assert min(first for first, rate in rates.items() if not rate) == 6 * rows


def test_a_run_folder_holds_what_the_manual_says(finished):
    metrics = read_metrics(finished)
    assert [line["step"] for line in metrics] == [1, 2, 3, 4]
    assert {"train_loss", "learning_rate", "tokens_per_second", "val_loss", "val_accuracy", "val_bits_per_byte"} <= set(
        metrics[-1]
    )
    assert (finished / "bpe.model").exists() and (finished / "checkpoints" / "4").is_dir()
    assert "block.norm = 'layer'" in (finished / "config.gin").read_text()
    assert b"metrics/bits_per_byte" in next((finished / "eval").glob("*tfevents*")).read_bytes()
    assert b"training/tokens_per_second" in next((finished / "train").glob("*tfevents*")).read_bytes()


def test_neither_resuming_nor_evaluating_changes_the_weights(finished, tmp_path):
    train(tmp_path / "run", "-steps", 2, "-eval_every", 1)
    train(tmp_path / "run", "-eval_every", 3, "-gin", "run.attention_kernel = 'portable'")
    assert_same_weights(tmp_path / "run", finished)
    losses = [[line["train_loss"] for line in read_metrics(folder)] for folder in (tmp_path / "run", finished)]
    assert losses[0] == losses[1]


def test_a_finished_run_is_left_alone_and_its_saved_config_resumes_it(run, finished, capsys):
    assert main(["train", "-dir", str(run), "-config", str(run / "config.gin"), "-json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 4
    assert_same_weights(run, finished)


@pytest.mark.parametrize(
    ("flags", "pairs", "difference"),
    [
        (["-gin", "run.model = @ReLM"], PAIRS, "run.model: was @GPT2, is now @ReLM"),
        (["-gin", "sizes.n_heads = 4"], PAIRS, "sizes.n_heads: was 2, is now 4"),
        (["-gin", "GPT2Block.n_heads = 4"], PAIRS, "GPT2Block.n_heads: was None, is now 4"),
        (["-gin", "block.activation = 'relu'"], PAIRS, "block.activation: was None, is now 'relu'"),
        (["-vocab_size", "280"], PAIRS, "tokenizer.vocab_size: was 300, is now 280"),
        ([], PAIRS[1:], "training data: was 40 examples"),
    ],
)
def test_a_resume_with_another_model_tokenizer_or_data_is_refused(run, capsys, flags, pairs, difference):
    config = (run / "config.gin").read_text()
    assert status(run, *flags, pairs=pairs) == 2
    assert difference in capsys.readouterr().err
    assert (run / "config.gin").read_text() == config


def test_training_into_the_working_folder_keeps_the_users_config(tmp_path, monkeypatch):
    arguments = tiny_arguments(tmp_path / "config", gin=GIN)
    text = (tmp_path / "config.gin").read_text()
    monkeypatch.chdir(tmp_path)
    assert main([*arguments, "-dir", "."]) == 0
    assert (tmp_path / "config.gin").read_text() == text
    assert read_weights(tmp_path).step == 4


def test_length_in_epochs(tmp_path):
    metrics = read_metrics(train(tmp_path / "run", "-batch_size", 4, gin="run.epochs = 2\ndata.max_length = 48"))
    rows = 23
    assert metrics[-1]["step"] == -(-2 * rows // 4)


def test_early_stopping_keeps_the_best(tmp_path, monkeypatch, capsys):
    scores = iter([3.0, 1.0, 2.0, 2.0])
    monkeypatch.setattr(Evaluator, "score", lambda self, weights: Score(next(scores), 0, 1, 1))
    for _ in range(2):
        folder = train(
            tmp_path / "run", "-steps", 50, "-eval_every", 1, gin="run.patience = 2\nrun.keep_checkpoints = 1"
        )
        assert (read_weights(folder, "best").step, read_weights(folder, "latest").step) == (2, 4)
    assert "Stopped early" in capsys.readouterr().err


def test_a_run_that_stays_non_finite_stops_with_1_and_keeps_its_checkpoint(run, finished, capsys):
    assert status(run, "-steps", 50, "-checkpoint_every", 2, gin="lr_schedules.constant.value = 1e30") == 1
    assert "diverged" in capsys.readouterr().err
    assert_same_weights(run, finished)


def test_fine_tuning_takes_the_model_and_tokenizer_of_its_source(run, tmp_path, capsys):
    (tmp_path / "new.tsv").write_text("".join(f"{answer}\t{question}\n" for question, answer in PAIRS))
    tuned = tmp_path / "tuned"
    arguments = [
        "train",
        "-init_from",
        run,
        "-dir",
        tuned,
        "-train",
        tmp_path / "new.tsv",
        "-max_length",
        32,
        "-gin",
        "run.samples = 0",
    ]
    assert main([*map(str, arguments), "-steps", "1"]) == 0
    source, result = read_weights(run), read_weights(tuned)
    assert result.tokenizer.fingerprint == source.tokenizer.fingerprint
    changes = [np.abs(result.weights[name] - weight).max() for name, weight in source.weights.items()]
    assert 0 < max(changes) < 2e-4
    shutil.rmtree(run)
    assert main([*map(str, arguments), "-steps", "2"]) == 0
    assert main([*map(str, arguments), "-steps", "2", "-init_from", "other"]) == 2
    assert "is now 'other'" in capsys.readouterr().err


def test_fine_tuning_into_a_trained_run_is_refused(run, capsys):
    assert status(run, "-init_from", run) == 2
    assert "needs another -dir" in capsys.readouterr().err


def test_fine_tuning_is_strict_unless_a_pattern_allows_more(finished, tmp_path, capsys):
    for flags in ([], ["-dry_run"]):
        assert status(tmp_path / "run", "-init_from", finished, *flags, gin="sizes.d_ff = 8") == 2
        assert "blocks.0.mlp.up.kernel" in capsys.readouterr().err
    assert (
        status(
            tmp_path / "run",
            "-init_from",
            finished,
            gin="sizes.d_ff = 8\nrun.init_skip = ['*.mlp.up.*', '*.down.kernel']",
        )
        == 0
    )
    assert "Skipped: blocks.0.mlp.down.kernel, blocks.0.mlp.up.bias, blocks.0.mlp.up.kernel." in capsys.readouterr().err


def test_dry_run_sizes_the_step_and_writes_nothing(finished, tmp_path, capsys):
    assert status(tmp_path / "run", "-dry_run", "-json") == 0
    sizes = json.loads(capsys.readouterr().out)
    assert sizes["parameters"] == sum(weight.size for weight in read_weights(finished).weights.values())
    assert sizes["flops_per_token"] == 6 * 16 * (48 + 16 + 2 * 32 + 384) + 3 * 4 * 16 * 24
    assert sizes["step_bytes"] > sizes["state_bytes"] == 12 * sizes["parameters"] + 4
    assert not (tmp_path / "run").exists()


def test_evaluate_scores_every_token_once_at_any_batch_size(finished, tmp_path, capsys):
    pairs = [*PAIRS, ("A long one?", "Très long. " * 30)]
    (tmp_path / "val.tsv").write_text("".join(f"{c}\t{r}\n" for c, r in pairs), encoding="utf-8")
    results = []
    for size in ("1", "7", "64"):
        assert (
            main(["evaluate", "-dir", str(finished), "-val", str(tmp_path / "val.tsv"), "-batch_size", size, "-json"])
            == 0
        )
        results.append(json.loads(capsys.readouterr().out))
    assert results[0] == pytest.approx(results[1], rel=1e-5) and results[0] == pytest.approx(results[2], rel=1e-5)
    result, tokenizer = results[0], read_weights(finished).tokenizer
    assert result["tokens"] == sum(len(tokenizer.encode(response)) + 1 for _, response in pairs)
    assert (result["bytes"], result["examples"], result["step"]) == (sum(len(r.encode()) for _, r in pairs), 41, 4)
    assert result["bits_per_byte"] == pytest.approx(result["loss"] * result["tokens"] / np.log(2) / result["bytes"])


def test_evaluate_agrees_with_the_runs_own_validation(finished, capsys):
    assert main(["evaluate", "-dir", str(finished), "-json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(
        read_metrics(finished)[-1]["val_loss"], rel=1e-5
    )


@pytest.mark.exhaustive
def test_the_encoder_decoder_trains_and_resumes_on_plain_text(tmp_path, capsys):
    (tmp_path / "story.txt").write_text("The tide was out, and nobody had seen the ferry. " * 60)
    arguments = tiny_arguments(tmp_path / "run", "encoder_decoder", gin="sizes.n_layers = 1")
    arguments = [*arguments[:5], "-train", str(tmp_path / "story.txt")]
    assert main([*arguments, "-steps", "3"]) == main([*arguments, "-steps", "6"]) == 0
    assert "<sep>[" in capsys.readouterr().err
    metrics = read_metrics(tmp_path / "run")
    assert metrics[5]["val_loss"] < metrics[2]["val_loss"]


@pytest.mark.parametrize(
    ("losses", "warnings"),
    [([3, 2, 2.02, 1.9], 0), ([3, 2, 2.06, 2.07], 1), ([3, 2, 2.5, 2.6], 2), ([0.1, 0.001, 0.002, 0.003], 0)],
)
def test_a_clear_upturn_of_the_validation_loss_names_the_best_step(tmp_path, monkeypatch, capsys, losses, warnings):
    scores = iter(losses)
    monkeypatch.setattr(Evaluator, "score", lambda self, weights: Score(next(scores), 0, 1, 1))
    for steps in (2, 4):
        train(tmp_path / "run", "-steps", steps, "-eval_every", 1)
    printed = capsys.readouterr().err
    assert printed.count("turned upward") == printed.count("The best step is 2,") == warnings
