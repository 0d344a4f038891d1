"""Kills training with SIGKILL at random moments, resumes it, and compares the end with an unbroken run's.

Some of the kills hit one of two processes. The runs save every few steps, in the background, so many kills land
inside a save while training goes on.
"""

import collections
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Result
from reloom.store.run_folder import RunFolder

ENDLESS = 10**6  # No run may finish before its kill. The schedule below does not depend on the length.
PATIENCE_SECONDS = 600
CONFIG = """
run.model = @FastReformer
sizes.d_model = 64
sizes.n_layers = 2
sizes.n_heads = 2
sizes.d_ff = 128
sizes.dropout = 0.1
data.max_length = 64
tokenizer.vocab_size = 512
run.batch_size = 4
run.schedule = @multifactor
multifactor.factors = 'constant * linear_warmup * rsqrt_decay'
multifactor.constant = 0.01
multifactor.warmup_steps = 5
run.report_every = 1
run.checkpoint_every = 3
run.eval_every = 10
run.eval_rows = 8
run.samples = 0
mesh.fsdp = -1
"""


class Run:
    def __init__(self, folder: Path, processes: int) -> None:
        self.folder, self.processes = folder, processes
        self._log = folder.with_suffix(".log")
        self._hosts: list[subprocess.Popen[bytes]] = []
        folder.with_suffix(".gin").write_text(CONFIG)

    def start(self, steps: int = ENDLESS) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", "reloom", "train", "-dir", str(self.folder), "-steps", str(steps)]
        command += ["-config", str(self.folder.with_suffix(".gin")), "-coordinator", address]
        command += ["-processes", str(self.processes), "-process_id"]
        environment = {**os.environ, **harness.ENVIRONMENT, "PYTHONPATH": str(harness.ROOT / "src")}
        environment |= {"RELOOM_PEER_TIMEOUT": "10", "RELOOM_CACHE": str(self.folder.parent / "cache")}
        with self._log.open("w") as log:
            options = {"cwd": harness.ROOT, "env": environment, "stdout": log, "stderr": log}
            self._hosts = [subprocess.Popen([*command, str(i)], **options) for i in range(self.processes)]

    def kill(self, host: int) -> list[int]:
        """Returns the exit statuses of the other hosts, which must end by themselves."""
        victim = self._hosts.pop(host)
        victim.kill()
        victim.wait()
        return [survivor.wait(PATIENCE_SECONDS) for survivor in self._hosts]

    def finish(self, steps: int) -> tuple[dict, list]:
        """Returns the checksum of each array of the weights and the optimizer, and every line's step and losses."""
        self.start(steps)
        if any(host.wait(PATIENCE_SECONDS) for host in self._hosts):
            raise RuntimeError(f"training failed:\n{self._log.read_text()}")
        manifest = json.loads((self.folder / "checkpoints" / str(steps) / "manifest" / "checkpoint.json").read_text())
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return manifest["arrays"], [(line["step"], line["train_loss"], line.get("val_loss")) for line in lines]

    def close(self) -> None:
        for host in self._hosts:
            host.kill()
            host.wait()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline or any(host.poll() is not None for host in self._hosts):
                raise RuntimeError(f"training ended or stalled before it could be killed:\n{self._log.read_text()}")
            time.sleep(0.02)

    def reported_step(self) -> int:
        return max((report["step"] for report in RunFolder(self.folder).metrics.read()), default=0)

    def saved_step(self) -> int:
        return max((int(path.name) for path in self.folder.glob("checkpoints/*") if path.name.isdecimal()), default=0)

    def is_saving(self) -> bool:
        return any(self.folder.glob("checkpoints/*.orbax-checkpoint-tmp*"))


def kill_once(run: Run, chance: random.Random, tally: collections.Counter) -> None:
    reported, saved = run.reported_step(), run.saved_step()
    run.start()
    if run.processes == 1 and chance.random() < 0.2:  # During start-up: preparing, restoring or compiling.
        moment = time.monotonic() + chance.uniform(0, 8)
        run.wait_until(lambda: time.monotonic() > moment or run.reported_step() > reported)
    else:
        target = reported + chance.randint(1, 6)
        run.wait_until(lambda: run.reported_step() >= target)
        time.sleep(chance.uniform(0, 0.3))
    statuses = run.kill(chance.randrange(run.processes))
    tally["kills"] += 1
    tally["inside a save"] += run.is_saving() and run.reported_step() != reported  # Not an earlier kill's leavings.
    tally["checkpoints lost"] += run.saved_step() < saved
    tally["bad exits"] += sum(status != 1 for status in statuses)


def trial(processes: int, kills: int) -> collections.Counter:
    chance, tally = random.Random(processes), collections.Counter[str]()
    with tempfile.TemporaryDirectory() as root:
        unbroken, broken = (Run(Path(root, name), processes) for name in ("unbroken", "broken"))
        try:
            for _ in range(kills):
                kill_once(broken, chance, tally)
            steps = broken.reported_step() + 5
            (arrays, lines), (right_arrays, right_lines) = broken.finish(steps), unbroken.finish(steps)
        finally:
            unbroken.close()
            broken.close()
        tally["checkpoints lost"] += len(list(broken.folder.glob("checkpoints/*.damaged*")))
    tally["arrays"] += sum(arrays[name] != right for name, right in right_arrays.items())
    tally["lines"] += len(set(lines) ^ set(right_lines)) + len(lines) - len(set(lines))
    return tally


def measure(quick: bool) -> list[Result]:
    alone, in_pairs = (2, 1) if quick else (23, 7)
    with ThreadPoolExecutor() as pool:  # Most of the time goes on starting processes, which uses one core.
        tally = sum(pool.map(trial, (1, 2), (alone, in_pairs)), collections.Counter[str]())
    return [
        Result("kills", tally["kills"], at_least=None if quick else 30),
        Result("kills of one process in two", in_pairs),
        Result("kills inside a save", tally["inside a save"]),
        Result("checkpoints lost or damaged", tally["checkpoints lost"], at_most=0),
        Result("final arrays unlike the unbroken run's", tally["arrays"], at_most=0),
        Result("metrics lines missing, repeated or different", tally["lines"], at_most=0),
        Result("survivors that did not exit with 1", tally["bad exits"], at_most=0),
    ]


if __name__ == "__main__":
    harness.main("kills", measure)
