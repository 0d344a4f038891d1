"""How long a user waits: for help, for Trax's import, and for a resumed run's first step."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness, runs
from benchmarks.harness import Result


def _seconds(*arguments: object, until: str = "", cache: str = "") -> dict[str, float]:
    """Until the process prints a line that starts with `until`. What it does later, such as exiting, is not timed."""
    environment = {**os.environ, **harness.ENVIRONMENT, "PYTHONPATH": str(harness.ROOT / "src"), "RELOOM_CACHE": cache}
    started = time.perf_counter()
    command = [sys.executable, "-u", *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=harness.ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout
        next(line for line in process.stdout if line.startswith(until))
        seconds = time.perf_counter() - started
        process.kill()
    return {"seconds": seconds}


def measure(quick: bool) -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["-dir", Path(scratch) / "run"]
        first_run = runs.reloom("train", *flags, *["-steps", 2] * quick, cache=Path(scratch))
        resume = ["train.py", *flags, "-steps", 10_000, "-gin", "run.report_every = 1"]
        sides = {
            "base": lambda: _seconds("-c", "import tensorflow, jax; print('done')", until="done"),
            "trax": lambda: _seconds("-c", "import reloom.compat; print('done')", until="done"),
            "help": lambda: _seconds("train.py", "--help", until="usage"),
            "resume": lambda: _seconds(*resume, until="Step", cache=scratch),
        }
        seconds = {name: side["seconds"] for name, side in harness.alternate(sides, 1 if quick else 5).items()}
    right = sum(sample["model"] == sample["expected"] for sample in first_run["samples"])
    return [
        Result("python train.py, from a cold start", first_run["seconds"], "s"),
        Result("Its validation accuracy", first_run["val_accuracy"]),
        Result(f"Its right responses, of {len(first_run['samples'])}", right),
        Result("--help", seconds["help"], "s"),
        Result("Importing TensorFlow and JAX", seconds["base"], "s"),
        Result("Importing Trax, over that", seconds["trax"] / seconds["base"], "x", at_most=1.3),
        Result("A resumed run's first step, over that", seconds["resume"] / seconds["base"], "x", at_most=1.6),
    ]


if __name__ == "__main__":
    harness.main("startup", measure)
