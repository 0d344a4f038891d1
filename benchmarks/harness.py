"""What every benchmark shares: results, workers in their own processes, and the command line."""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # The `reloom` command gives itself huge pages, so peers get them too.
}


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def verdict(self) -> str:
        if self.at_least is not None:
            return f"target >= {self.at_least:g}: {'met' if self.value >= self.at_least else 'MISSED'}"
        if self.at_most is not None:
            return f"target <= {self.at_most:g}: {'met' if self.value <= self.at_most else 'MISSED'}"
        return ""


class MissingCorporaError(Exception):
    pass


def corpora() -> Path:
    folder = Path(os.environ.get("RELOOM_CORPORA", ROOT / "corpora"))
    if not folder.is_dir():
        raise MissingCorporaError("set RELOOM_CORPORA to the folder of corpora described in docs/performance.md")
    return folder


def run_worker(module: str, *arguments: object, env: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Runs `python -m module` and returns the JSON object on its last line of output."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    paths = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    environment = {**os.environ, **ENVIRONMENT, "PYTHONPATH": paths, **(env or {})}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def alternate(sides: Mapping[str, Callable[[], Mapping[str, float]]], rounds: int) -> dict[str, dict[str, float]]:
    """Runs the sides in turn, so that noise falls on all alike, and takes each figure's median."""
    runs = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    return {name: {key: statistics.median(run[name][key] for run in runs) for key in runs[0][name]} for name in sides}


def peak_megabytes() -> float:
    """This process's peak resident memory. Unlike `getrusage`, it does not inherit the parent's."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6


def publish(name: str, results: Sequence[Result]) -> None:
    width = max(len(result.name) for result in results)
    for result in results:
        print(f"{result.name:<{width}}  {result.value:>12,.4f} {result.unit:<10} {result.verdict}", flush=True)
    RESULTS.mkdir(exist_ok=True)
    rows = [dataclasses.asdict(result) for result in results]
    (RESULTS / f"{name}.json").write_text(json.dumps(rows, indent=1) + "\n")


def main(name: str, measure: Callable[[bool], Sequence[Result]]) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that the benchmark runs")
    quick = parser.parse_args().quick
    try:
        publish(f"{name}.quick" if quick else name, measure(quick))
    except MissingCorporaError as error:
        print(f"Skipped: {error}.")
