"""The real command, stopped in each way that a run gets stopped, and then run again."""

import errno
import io
import os
import shutil
import signal
import sys

import pytest

from reloom.cli.main import main
from reloom.cli.signals import StopOnSignal
from reloom.store.loading import load_model
from reloom.training.callbacks import Status
from reloom.training.trainer import Trainer
from tests.faults.training import RELOOM, assert_same_ending, is_saving, last_reported_step, saved_steps
from tests.parallel.processes import launcher
from tests.runs import tiny_arguments
from tests.store import bucket
from tests.store.samples import contents, files_limited_to, flip_bit, largest_file

pytestmark = pytest.mark.integration

STEPS = 12


def arguments(folder, *flags):
    intervals = ["-steps", STEPS, "-checkpoint_every", 2, "-eval_every", STEPS]
    return tiny_arguments(folder, "reformer", *intervals, *flags, gin="sizes.dropout = 0.1")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    assert main(arguments(folder)) == 0
    return folder


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def freeze_while(process, condition):
    """Checks again once the process can no longer move, so that the fault surely lands where it is meant to."""
    while True:
        process.wait_until(condition)
        process.freeze()
        if condition():
            return
        process.popen.send_signal(signal.SIGCONT)


def test_a_kill_in_the_middle_of_a_save_loses_nothing(run, unbroken, capsys):
    with launcher() as launch:  # It ends the process with SIGKILL.
        freeze_while(launch(*RELOOM, *arguments(run), devices=4), lambda: saved_steps(run) and is_saving(run))
        assert main(arguments(run)) == 2
        assert "another run is using" in capsys.readouterr().err
        assert load_model(run).step == saved_steps(run)[-1]
    assert last_reported_step(run) > saved_steps(run)[-1]
    assert main(arguments(run)) == 0
    assert_same_ending(run, unbroken)
    assert not is_saving(run)


class Lost(io.StringIO):
    """A stream whose reader has gone, or a terminal that has hung up."""

    def __init__(self, code):
        super().__init__()
        self._code, self.is_lost = code, False

    def isatty(self):
        return self._code == errno.EIO

    def write(self, text):
        if self.is_lost:
            raise OSError(self._code, os.strerror(self._code))
        return super().write(text)


@pytest.mark.parametrize(
    ("fate", "code"),
    [(signal.SIGINT, errno.EPIPE), (signal.SIGHUP, errno.EIO), (signal.SIGTERM, None)],
    ids=["Ctrl-C under tee", "a hang-up", "SIGTERM"],
)
def test_a_signal_saves_first(run, unbroken, fate, code, monkeypatch):
    one_step, output = Trainer.one_step, Lost(code)

    def signalled(*step):
        if last_reported_step(run) == 2:
            output.is_lost = bool(code)
            signal.raise_signal(fate)
        return one_step(*step)

    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "one_step", signalled)
        patch.setattr(sys, "stdout", output)
        patch.setattr(sys, "stderr", output)
        assert main(arguments(run, "-json")) == 128 + fate
    signal.signal(signal.SIGHUP, earlier)
    assert saved_steps(run)[-1] == last_reported_step(run) == 3
    if not code:
        assert "To resume: reloom train -dir" in output.getvalue()
        assert main(arguments(run)) == 0
        assert_same_ending(run, unbroken)


def test_a_second_ctrl_c_stops_at_once():
    signals, status = StopOnSignal(), Status("run", "", 0, STEPS, True)
    signals.on_start(status)
    try:
        signal.raise_signal(signal.SIGINT)
        assert status.stop_code == signal.SIGINT + 1
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    finally:
        signals.on_end(status)


def test_a_flipped_bit_costs_only_the_steps_since_the_checkpoint_before(run, unbroken, capsys):
    shutil.copytree(unbroken, run)
    # The merged index, which holds the small arrays. Larger files also hold superseded indexes, which nothing reads.
    flip_bit(largest_file(run / "checkpoints" / str(STEPS) / "arrays" / "d"))
    assert main(arguments(run)) == 0
    assert f"step {STEPS} is damaged" in capsys.readouterr().err
    assert_same_ending(run, unbroken)


def test_a_full_disk_stops_the_run_and_keeps_its_checkpoints(run, unbroken, capsys):
    shutil.copytree(unbroken, run)
    shutil.rmtree(run / "checkpoints" / str(STEPS))
    before, command = contents(run / "checkpoints"), arguments(run)
    with files_limited_to(20_000):
        assert main(command) == 1
    assert "the disk is full" in capsys.readouterr().err
    assert before.items() <= contents(run / "checkpoints").items()
    assert saved_steps(run)[-1] == STEPS - 2


def test_a_run_on_object_storage_resumes(run, unbroken, tmp_path, monkeypatch):
    objects, remote = bucket.install(tmp_path, monkeypatch.setattr), "gs://mocked/run"
    command = arguments(run, "-dir", remote)
    assert main(command) == 0
    objects.rm(f"{remote}/checkpoints/{STEPS}/commit_success.txt")
    assert main(command) == 0
    assert_same_ending(objects.local(remote), unbroken)
    assert objects.glob(f"{remote}/**/events.out.tfevents.*")
    assert not objects.exists(f"{remote}/.run.lock")
