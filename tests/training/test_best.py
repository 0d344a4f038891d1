"""The best checkpoint is the latest that chance alone separates from the lowest loss."""

import numpy as np
import pytest

from reloom.evaluation.loss import Evaluator, Score
from reloom.report.runs import read_runs
from reloom.store.loading import read_weights
from tests.fixtures import observing
from tests.runs import tiny_arguments


def score(losses):
    return Score(sum(losses), 0, len(losses), 1, parts=[(loss / len(losses), 1 / len(losses)) for loss in losses])


def test_noise_is_a_tie_and_a_steady_rise_is_not():
    random = np.random.default_rng(0)

    def share_of_ties(rise):
        trials = random.normal(2, 1, (200, 64))  # Sequences differ far more than checkpoints do.
        return np.mean([score(x + random.normal(rise, 0.05, 64)).ties(score(x).parts) for x in trials])

    assert share_of_ties(0) > 0.95 and share_of_ties(0.03) < 0.02


@pytest.mark.parametrize("lower", [[], [1.0], [1.0, 3.0, 1.0]])
def test_too_few_batches_or_other_ones_never_tie(lower):
    assert not score([3.0, 1.0, 2.0]).ties(score(lower).parts)


def test_the_later_of_a_tie_is_the_best_everywhere_also_across_a_resume(tmp_path, monkeypatch):
    scores = iter([[1, 2, 3, 4], [1.2, 1.9, 3.1, 3.9], [1.1, 1.9, 3.2, 3.9], [2, 3, 4, 5], [2, 3, 4, 6]])
    monkeypatch.setattr(Evaluator, "score", lambda *_: score(next(scores)))
    for steps in (2, 5):
        settings = "run.eval_every = 1\nrun.keep_checkpoints = 1"
        result = observing.command(*tiny_arguments(tmp_path / "run", "gpt2", "-steps", steps, gin=settings))
    assert (result["best_step"], result["best_val_loss"]) == (3, pytest.approx(2.525))
    assert read_weights(tmp_path / "run").step == read_runs([str(tmp_path / "run")])[0].best["step"] == 3
