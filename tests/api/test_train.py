"""`reloom.train`, as a script, a notebook or a thread calls it."""

import asyncio
import json
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import reloom
from reloom.cli.main import main
from reloom.errors import UserError
from reloom.store.loading import read_weights
from reloom.training.trainer import Trainer
from tests.runs import PAIRS, TRAINING, tiny_arguments
from tests.tiny import tiny_config

GIN = "sizes.n_layers = 1\nsizes.dropout = 0.1\nrun.steps = 6\nrun.eval_every = 3\nrun.checkpoint_every = 6\n"
RECORDS = [{"context": context, "response": response} for context, response in PAIRS]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "tiny.gin"
    config.write_text(tiny_config("gpt2") + TRAINING + GIN)
    return lambda folder, **flags: reloom.train(folder, **{"config": config, "train": RECORDS, "val": PAIRS, **flags})


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken") / "run")


def assert_same_weights(first, second):
    np.testing.assert_equal(read_weights(first.dir, "latest").weights, read_weights(second.dir, "latest").weights)


class Listener(reloom.Callback):
    def __init__(self, act=lambda event, status: None):
        self.events, self.threads, self._act = [], set(), act

    def _note(self, event, status):
        self.events.append(f"{event} {status.step}")
        self.threads.add(threading.current_thread())
        self._act(self.events[-1], status)

    def on_start(self, status):
        self._note("start", status)

    def on_step(self, status, metrics):
        assert metrics["step"] == status.step and metrics["train_loss"] > 0
        self._note("step", status)

    def on_evaluation(self, status, metrics):
        assert metrics["val_loss"] > 0
        self._note("evaluation", status)

    def on_report(self, status, metrics):
        self._note("report", status)
        metrics.clear()

    def on_save(self, status):
        self._note("save", status)

    def on_end(self, status):
        self._note("end", status)


def test_records_train_as_the_command_does_on_a_file(unbroken, tmp_path, capsys):
    assert main(tiny_arguments(tmp_path / "run", "gpt2", "-json", gin=GIN)) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed.keys() == unbroken.metrics.keys()
    assert (unbroken.step, unbroken.metrics["val_loss"]) == (6, printed["val_loss"])
    assert [line["step"] for line in unbroken.history] == [1, 2, 3, 4, 5, 6]


def test_a_callback_hears_each_event_and_stops_a_run_that_resumes_exactly(train, unbroken, tmp_path, capfd):
    listener = Listener(lambda event, status: event == "report 4" and status.stop())
    run = train(tmp_path / "run", train=iter(RECORDS), callbacks=[listener], gin="run.report_every = 2")
    assert ", ".join(listener.events) == (
        "start 0, step 1, report 1, step 2, report 2, step 3, evaluation 3, report 3, save 3, "
        "step 4, report 4, save 4, end 4"
    )
    assert listener.threads == {threading.current_thread()}
    assert (run.step, run.finished, read_weights(run.dir, "latest").step) == (4, False, 4)
    assert_same_weights(train(tmp_path / "run"), unbroken)
    assert capfd.readouterr().out == ""


def test_training_does_not_seed_the_callers_generators(train, unbroken):
    draws = []
    for _ in range(2):
        train(unbroken.dir)
        draws += [random.random(), np.random.random()]
    assert len(set(draws)) == 4


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_a_callback_that_raises_loses_no_step(train, unbroken, tmp_path, failure):
    def fail(event, status):
        if event == "report 2":
            raise failure

    with pytest.raises(failure):
        train(tmp_path / "run", callbacks=[Listener(fail)])
    assert read_weights(tmp_path / "run", "latest").step == 2
    assert_same_weights(train(tmp_path / "run"), unbroken)


def test_a_notebooks_interrupt_in_the_middle_of_a_step_saves_it(train, unbroken, tmp_path, monkeypatch):
    one_step, interrupted = Trainer.one_step, threading.Event()

    def interrupt(number, frame):
        if not interrupted.is_set():
            interrupted.set()
            raise KeyboardInterrupt

    def interrupted_step(trainer, batch, key, rate, *others):
        # A signal that comes just before the main thread starts to wait does not wake it, so it may take several.
        while key[1] == 4 and not interrupted.wait(0.05):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return one_step(trainer, batch, key, rate, *others)

    async def cells():
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "run")
        assert reloom.load(tmp_path / "run", "latest").loaded.step == 4
        return train(tmp_path / "run")

    monkeypatch.setattr(Trainer, "one_step", interrupted_step)
    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        resumed = asyncio.run(cells())
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_same_weights(resumed, unbroken)
    assert [line["train_loss"] for line in resumed.history] == [line["train_loss"] for line in unbroken.history]


@pytest.mark.integration
def test_threads_train_and_load_at_once(train, unbroken, tmp_path):
    def train_and_answer(name, *gin):
        run = train(tmp_path / name, gin=gin)
        return run, run.model.generate("What follows 3?", temperature=0, max_tokens=4).tokens

    expected = unbroken.model.generate("What follows 3?", temperature=0, max_tokens=4).tokens
    with ThreadPoolExecutor(4) as pool:
        jobs = pool.submit(train_and_answer, "same"), pool.submit(train_and_answer, "wider", "sizes.d_ff = 48")
        loads = [pool.submit(reloom.load, unbroken.dir) for _ in range(6)]
        (same, answer), (wider, _) = (job.result() for job in jobs)
    assert_same_weights(same, unbroken)
    assert answer == expected
    assert wider.model.loaded.weights["blocks.0.mlp.up.kernel"].shape[1] == 48
    assert {load.result().loaded.model.n_parameters() for load in loads} == {unbroken.metrics["parameters"]}
    assert (
        read_weights(same.dir).settings.model_part().text() == read_weights(unbroken.dir).settings.model_part().text()
    )


def test_a_moved_run_still_evaluates_on_its_records_and_exports(train, tmp_path, capfd):
    run = train(tmp_path / "run")
    model = reloom.load(shutil.move(run.dir, tmp_path / "moved"))
    assert model.evaluate()["loss"] == pytest.approx(run.metrics["best_val_loss"], rel=1e-5)
    bundle = reloom.load(model.export(tmp_path / "bundle")["out"])
    assert bundle.evaluate(iter(PAIRS)) == model.evaluate()
    with pytest.raises(UserError, match="Give `val` the files"):
        bundle.evaluate()
    assert capfd.readouterr().out == ""


def test_other_records_are_refused_and_leave_the_runs_own(train, unbroken, tmp_path):
    run = shutil.copytree(unbroken.dir, tmp_path / "run")
    kept = sorted(path.name for path in (run / "records").iterdir())
    with pytest.raises(UserError, match="training data: was 40 examples"):
        train(run, train=RECORDS[1:])
    assert sorted(path.name for path in (run / "records").iterdir()) == kept


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"step": 3}, "Did you mean steps?"),
        ({"learning_rate": 0.1}, "gin=['NAME = VALUE']"),
        ({"steps": "3"}, "steps takes a whole number, not str"),
        ({"batch_size": np.int64(6)}, "Use batch_size=4 or 8"),
        ({"train": RECORDS[0]}, "Put it in a list"),
        ({"train": iter([])}, "holds no records"),
        ({"train": [RECORDS[0], 7]}, "record 2 of train"),
        ({"train": [{"text": {1, 2}}]}, "it holds a set"),
        ({"train": ["Once upon a time"]}, "Strings are paths"),
        ({"train": "my-steps/-val.txt"}, "my-steps/-val.txt does not exist"),
        ({"callbacks": [Listener]}, "instances of subclasses of reloom.Callback"),
    ],
)
def test_mistakes_are_explained_in_pythons_terms(train, tmp_path, flags, message):
    with pytest.raises(UserError) as refusal:
        train(tmp_path / "run", **flags)
    assert message in str(refusal.value)


def test_a_mixture_reports_each_source_and_resumes_exactly(train, tmp_path, capsys):
    (general := tmp_path / "general.tsv").write_text("".join(f"Before {n}?\t{n - 1}\n" for n in range(200)))
    flags = {"train": [RECORDS, general], "val": None, "weights": [25, 75]}
    whole = train(tmp_path / "whole", **flags)
    own, other = (whole.metrics[key] for key in whole.metrics if key.startswith("val_loss/"))
    assert own != other and whole.metrics["val_loss"] == pytest.approx(0.25 * own + 0.75 * other)
    said = capsys.readouterr().err
    assert f"loss {other:.4f} on {general}" in said and f"{general}: 75% (about" in said
    train(tmp_path / "run", **flags, callbacks=[Listener(lambda event, status: event == "step 2" and status.stop())])
    with pytest.raises(UserError, match=r"with weights 0\.25 0\.75 .* with weights 0\.5 0\.5"):
        train(tmp_path / "run", **flags | {"weights": [1, 1]})
    assert_same_weights(train(tmp_path / "run", **flags), whole)
    figures = whole.model.evaluate()
    assert figures["loss"] == pytest.approx(whole.metrics["best_val_loss"], rel=1e-5) and f"loss/{general}" in figures
