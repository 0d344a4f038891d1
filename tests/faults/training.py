"""Starting the real command in other processes, and comparing what two runs left behind."""

from pathlib import Path

from reloom.store.checkpoints import Checkpoints
from reloom.store.run_folder import RunFolder
from reloom.store.steps import Manifest
from tests.parallel.processes import free_address
from tests.runs import read_metrics

RELOOM = ("-m", "reloom")


def cluster_flags(processes=2):
    address = free_address()
    return [["-coordinator", address, "-processes", str(processes), "-process_id", str(i)] for i in range(processes)]


def saved_steps(folder):
    return Checkpoints(RunFolder(folder)).steps()


def last_reported_step(folder):
    return max((report["step"] for report in RunFolder(folder).metrics.read()), default=0)


def is_saving(folder):
    return any(Path(folder).glob("checkpoints/*.orbax-checkpoint-tmp*"))


def assert_same_ending(folder, unbroken):
    """The checksums cover every bit of the weights and of the optimizer."""
    ours, theirs = (Manifest.read(Checkpoints(RunFolder(run)).path(saved_steps(run)[-1])) for run in (folder, unbroken))
    assert (ours.step, ours.arrays) == (theirs.step, theirs.arrays)
    assert saved_steps(folder) == saved_steps(unbroken)
    losses = [[(line["step"], line["train_loss"]) for line in read_metrics(run)] for run in (folder, unbroken)]
    assert losses[0] == losses[1]
