"""Kills training with SIGKILL at random moments, resumes it, and compares the end with an unbroken run's.

The runs save every few steps, in the background, so many kills land inside a save while training goes on. Each folder
takes a few kills and is then finished, so that first saves get their share. The bucket is the tests' stand-in.
"""

import argparse
import collections
import contextlib
import dataclasses
import json
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Result
from benchmarks.workers import forked
from reloom.environment import prepare_process
from reloom.store.run_folder import RunFolder

STEPS = 45
KILLS_PER_FOLDER = 5
PATIENCE_SECONDS = 600
SHARED = """
data.max_length = 64
run.batch_size = 4
run.warmup_steps = 5
run.learning_rate = 0.0005
run.report_every = 1
run.checkpoint_every = 3
run.keep_checkpoints = 2
run.eval_every = 10
run.eval_rows = 8
run.samples = 0
mesh.fsdp = -1
"""
SIZES = "sizes.d_model = 64\nsizes.n_heads = 2\nsizes.d_ff = 128\nsizes.dropout = 0.1\ntokenizer.vocab_size = 512\n"
REFORMER = SIZES + "run.model = @FastReformer\nsizes.n_layers = 2\n"
LLAMA = SIZES + "run.model = @Llama\nsizes.n_layers = 1\n"
ADAPTERS = "lora.rank = 4\nlora.dropout = 0.1\n"


@dataclasses.dataclass(frozen=True)
class Part:
    kills: int
    config: str
    is_fine_tune: bool = False
    is_remote: bool = False
    processes: int = 1


PARTS = {
    "disk": Part(35, LLAMA),
    "reformer": Part(15, REFORMER),
    "adapters": Part(45, ADAPTERS, is_fine_tune=True),
    "bucket": Part(45, "", is_fine_tune=True, is_remote=True),
    "bucket_adapters": Part(55, ADAPTERS, is_fine_tune=True, is_remote=True),
    "two_processes": Part(5, REFORMER, processes=2),
}


class Forked:
    """As much of `subprocess.Popen` as a run uses."""

    def __init__(self, *arguments: object) -> None:
        self._process = multiprocessing.get_context("forkserver").Process(target=forked.run, args=arguments)
        self._process.start()
        self.kill = self._process.kill

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise TimeoutError
        return self._process.exitcode


class Run:
    def __init__(self, root: Path, name: str, part: Part) -> None:
        self._root, self._part, self._log = root, part, root / f"{name}.log"
        self.folder = root / "objects" / "mocked" / name  # Where the stand-in keeps gs://mocked/NAME.
        (config := root / f"{name}.gin").write_text(SHARED + part.config)
        self._arguments = ["train", "-dir", f"gs://mocked/{name}" if part.is_remote else str(self.folder)]
        self._arguments += ["-config", str(config), "-steps", str(STEPS), "-train", str(root / "pairs.txt")]
        self._arguments += ["-init_from", str(self.folder.with_name("source"))] * part.is_fine_tune
        self._hosts: list[Forked | subprocess.Popen[bytes]] = []

    def start(self) -> None:
        self._stale = self._drafts()
        if self._part.processes == 1:
            self._hosts = [Forked(self._arguments, self._log, self._root)]
            return
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", "reloom", *self._arguments, "-coordinator", address]
        command += ["-processes", str(self._part.processes), "-process_id"]
        with self._log.open("w") as log:  # A forked process would skip the handlers with which hosts take their leave.
            self._hosts = [
                subprocess.Popen([*command, str(i)], stdout=log, stderr=log) for i in range(self._part.processes)
            ]

    def kill(self, host: int) -> tuple[int, list[int]]:
        """Returns its exit status, and those of the other hosts, which must end by themselves."""
        victim = self._hosts.pop(host)
        victim.kill()
        return victim.wait(), [survivor.wait(PATIENCE_SECONDS) for survivor in self._hosts]

    def finish(self) -> tuple[dict, list]:
        """Returns the checksum of each array of the weights and the optimizer, and every line's step and losses."""
        self.start()
        self.wait_until(lambda: False)
        manifest = json.loads((self.folder / "checkpoints" / str(STEPS) / "manifest" / "checkpoint.json").read_text())
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        arrays = manifest["arrays"] | {"frozen": manifest["frozen"]}
        return arrays, [(line["step"], line["train_loss"], line.get("val_loss")) for line in lines]

    def close(self) -> None:
        for host in self._hosts:
            host.kill()
            host.wait()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Or until the run has finished."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition() and (statuses := {host.poll() for host in self._hosts}) != {0}:
            if time.monotonic() > deadline or statuses - {0, None}:
                raise RuntimeError(f"training failed or stalled:\n{self._log.read_text()}")
            time.sleep(0.01)

    def reported_step(self) -> int:
        return max((report["step"] for report in RunFolder(self.folder).metrics.read()), default=0)

    def saved_step(self) -> int:
        marked = (mark.parent.name for mark in self.folder.glob("checkpoints/*/commit_success.txt"))
        return max((int(name) for name in marked if name.isdecimal()), default=0)

    def is_saving(self) -> bool:
        """What an earlier kill left does not count."""
        return bool(self._drafts() - self._stale)

    def _drafts(self) -> set[tuple[Path, int]]:
        """Checkpoints and frozen weights that Orbax has begun and not marked as whole."""
        found = set()
        with contextlib.suppress(FileNotFoundError):
            for path in (*self.folder.glob("checkpoints/[0-9]*"), *self.folder.glob("checkpoints/frozen/*")):
                if ".old." not in path.name and not (path / "commit_success.txt").exists():
                    found.add((path, path.stat().st_mtime_ns))
        return found


def kill_once(run: Run, part: Part, chance: random.Random, tally: collections.Counter) -> bool:
    """False if the run finished first."""
    reported, saved, kind = run.reported_step(), run.saved_step(), chance.random()
    run.start()
    if kind < 0.2 and part.processes == 1:  # During start-up: preparing, restoring or compiling.
        moment = time.monotonic() + chance.uniform(0, 2)
        run.wait_until(lambda: time.monotonic() > moment or run.reported_step() > reported)
    elif kind < 0.6:
        run.wait_until(run.is_saving)
        time.sleep(chance.uniform(0, 0.1))
    else:
        target = reported + chance.randint(1, 6)
        run.wait_until(lambda: run.reported_step() >= target)
        time.sleep(chance.uniform(0, 0.2))
    saved = max(saved, run.saved_step())
    status, survivors = run.kill(chance.randrange(part.processes))
    if not status:
        return False
    tally["kills"] += 1
    tally["inside a save"] += run.is_saving()
    tally["inside a first save"] += run.is_saving() and not run.saved_step()
    tally["checkpoints lost"] += run.saved_step() < saved
    tally["bad exits"] += sum(status != 1 for status in survivors)
    return True


def trial(root: Path, name: str, part: Part, kills: int) -> collections.Counter:
    chance, tally = random.Random(name), collections.Counter[str]()
    with contextlib.closing(Run(root, f"{name}-unbroken", part)) as unbroken:
        right_arrays, right_lines = unbroken.finish()
    while tally["kills"] < kills:
        tally["folders"] += 1
        with contextlib.closing(Run(root, f"{name}-{tally['folders']}", part)) as run:
            for _ in range(min(KILLS_PER_FOLDER, kills - tally["kills"])):
                if not kill_once(run, part, chance, tally):
                    break
            arrays, lines = run.finish()
        tally["checkpoints lost"] += len(list(run.folder.glob("checkpoints/*.damaged*")))
        tally["arrays"] += sum(arrays[key] != right for key, right in right_arrays.items())
        tally["lines"] += len(set(lines) ^ set(right_lines)) + len(lines) - len(set(lines))
    return tally


def measure(names: list[str], quick: bool) -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        os.environ.update(harness.ENVIRONMENT, PYTHONPATH=str(harness.ROOT / "src"), RELOOM_PEER_TIMEOUT="10")
        os.environ.update(RELOOM_CACHE=str(root / "cache"), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
        prepare_process()
        multiprocessing.set_forkserver_preload(forked.PRELOADED)
        (root / "pairs.txt").write_text("".join(f"What follows {n}?\tIt is {n + 1}.\n" for n in range(400)))
        if any(PARTS[name].is_fine_tune for name in names):
            with contextlib.closing(Run(root, "source", Part(0, LLAMA))) as source:
                source.finish()
        tallies = {name: trial(root, name, PARTS[name], 1 if quick else PARTS[name].kills) for name in names}
    tally = sum(tallies.values(), collections.Counter[str]())
    return [
        Result("kills", tally["kills"], at_least=200 if len(names) == len(PARTS) and not quick else None),
        *(Result(f"kills, {name}", tallies[name]["kills"]) for name in names),
        Result("kills inside a save", tally["inside a save"]),
        Result("kills inside a run's first save", tally["inside a first save"]),
        Result("checkpoints lost or damaged", tally["checkpoints lost"], at_most=0),
        Result("final arrays unlike the unbroken run's", tally["arrays"], at_most=0),
        Result("metrics lines missing, repeated or different", tally["lines"], at_most=0),
        Result("survivors that did not exit with 1", tally["bad exits"], at_most=0),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kills")
    parser.add_argument("--quick", action="store_true", help="one kill in each part, to check that the benchmark runs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    args = parser.parse_args()
    label = ["kills", *args.parts * (len(args.parts) < len(PARTS)), *["quick"] * args.quick]
    harness.publish(".".join(label), measure(args.parts, args.quick))
