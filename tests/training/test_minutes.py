"""`-minutes`, on a clock that only steps advance."""

import math
import types

import numpy as np
import pytest

import reloom
from reloom.errors import UserError
from reloom.evaluation.loss import Evaluator
from reloom.store.loading import read_weights
from reloom.training import loop, meter
from reloom.training.trainer import Trainer
from tests.runs import PAIRS, TRAINING
from tests.tiny import tiny_config

pytestmark = pytest.mark.integration


class StopAt(reloom.Callback):
    def __init__(self, step):
        self._step = step

    def on_report(self, status, metrics):
        if status.step == self._step:
            status.stop()


@pytest.fixture
def pace(monkeypatch):
    clock, one_step = types.SimpleNamespace(now=0.0, real=3.0, discarded=3.0), Trainer.one_step

    def timed(trainer, batch, key, rate, *others):
        clock.now += clock.discarded if math.isnan(rate) else clock.real
        return one_step(trainer, batch, key, rate, *others)

    def read():
        clock.now += 1e-6
        return clock.now

    monkeypatch.setattr(Trainer, "one_step", timed)
    for module in (loop, meter):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=read))
    return clock


@pytest.fixture
def train(tmp_path):
    config = tmp_path / "tiny.gin"
    config.write_text(tiny_config("gpt2") + TRAINING + "sizes.n_layers = 1\nsizes.dropout = 0.1\nrun.warmup_steps = 3")
    return lambda name, **flags: reloom.train(tmp_path / name, config=config, train=PAIRS, val=PAIRS, **flags)


def test_the_warm_up_corrects_the_total_and_a_resume_at_any_pace_keeps_it(train, pace, capsys):
    pace.discarded = 4.0
    train("timed", minutes=1, callbacks=[StopAt(7)])
    printed = capsys.readouterr().err
    assert printed.index("about 60 s for 15 steps of 4 s") < printed.index("Step 1/15")
    pace.real = pace.discarded = 0.5
    timed, counted = train("timed", minutes=1), train("counted", steps=20)
    assert timed.step == 20
    assert [line["learning_rate"] for line in timed.history] == [line["learning_rate"] for line in counted.history]
    np.testing.assert_equal(read_weights(timed.dir, "latest").weights, read_weights(counted.dir, "latest").weights)
    assert [train("timed", minutes=minutes).step for minutes in (1, 1.1)] == [20, 22]


def test_steps_already_taken_keep_their_rates_when_the_first_timing_was_far_off(train, pace):
    pace.real = 30.0
    timed = train("timed", minutes=1)
    counted = train("counted", steps=timed.step)
    assert timed.step == 10
    assert [line["learning_rate"] for line in timed.history] == [line["learning_rate"] for line in counted.history]


def test_minutes_win_over_a_configs_length_and_the_steps_flag_wins_over_them(train, pace):
    assert train("short", minutes=0.001, gin="run.epochs = 5").step == 1
    assert train("short", steps=2, gin="run.minutes = 1").step == 2


def test_a_fine_tune_leaves_room_for_its_evaluations_but_no_more_than_a_tenth(train, pace, monkeypatch):
    def slow(evaluator, weights):
        pace.now += cost
        return score(evaluator, weights)

    score, source = Evaluator.score_excerpt, train("source", steps=1).dir
    monkeypatch.setattr(Evaluator, "score_excerpt", slow)
    for cost, steps in ((3, 19), (100, 18)):
        assert train(f"tuned{cost}", minutes=1, init_from=source, gin="run.eval_every = 50").step == steps


def test_the_time_on_record_sums_over_resumes_and_leaves_out_compiling(train, pace, monkeypatch):
    def slow(evaluator, weights):
        pace.now += 1000 * (evaluator._compiled is None)
        compile_evaluation(evaluator, weights)

    compile_evaluation, pace.discarded = Evaluator.compile, 1000.0
    monkeypatch.setattr(Evaluator, "compile", slow)
    train("run", steps=1)
    times = [line["elapsed_seconds"] for line in train("run", steps=2).history]
    assert times == pytest.approx([3, 6], abs=0.01)


@pytest.mark.parametrize("flags", [{"minutes": 1, "steps": 5}, {"minutes": 0}, {"minutes": math.nan}])
def test_an_unclear_length_is_refused(train, flags):
    with pytest.raises(UserError, match="minutes"):
        train("run", **flags)
