"""How long a user waits: for help, for an answer, for Trax's import, and for a resumed run's first step."""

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


def _generating(run: Path, scratch: str, rounds: int) -> list[Result]:
    """`generate` on a bundle of the run, to the end of its answer, with a warm compilation cache."""
    bundle = Path(scratch) / "bundle"
    runs.reloom("export", "-dir", run, "-format", "bundle", "-out", bundle, cache=Path(scratch))
    generate = ["generate", "-dir", bundle, "-prompt", "Hello", "-temperature", 0, "-max_tokens", 16]
    cold, warm = (runs.reloom(*generate, cache=Path(scratch)) for _ in range(2))
    sides = {
        "jax": lambda: _seconds("-c", "import jax; print('done')", until="done"),
        "generate": lambda: _seconds("-m", "reloom", *generate, "-json", until="{", cache=scratch),
    }
    base, ours = (side["seconds"] for side in harness.alternate(sides, rounds).values())
    return [
        Result("Importing JAX", base, "s"),
        Result("generate on a small bundle, over that", ours / base, "x", at_most=2),
        Result("Its peak memory", warm["peak_megabytes"], "MB", at_most=500),
        Result("Its first time, which compiles", cold["seconds"], "s"),
    ]


def measure(quick: bool) -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["-dir", Path(scratch) / "run"]
        first_run = runs.reloom("train", *flags, *["-steps", 2] * quick, cache=Path(scratch))
        generating = _generating(Path(scratch) / "run", scratch, 1 if quick else 5)
        resume = ["train.py", *flags, "-steps", 10_000, "-gin", "run.report_every = 1"]
        sides = {
            "trax": lambda: _seconds("-c", "import reloom.compat, trax; print('done')", until="done"),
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
        *generating,
        Result("Importing Trax through Reloom", seconds["trax"], "s"),
        Result("A resumed run, up to its first step", seconds["resume"], "s"),
    ]


if __name__ == "__main__":
    harness.main("startup", measure)
