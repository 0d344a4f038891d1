"""Whole `reloom` commands, for the benchmarks that measure what a user gets."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import corpora, run_worker


def reloom(*arguments: object, cache: Path | None = None) -> dict[str, Any]:
    """The command's JSON result, with `seconds` and `peak_megabytes`. The compilation cache is cold unless given."""
    with tempfile.TemporaryDirectory() as cold:
        started = time.perf_counter()
        result = run_worker("benchmarks.workers.command", *arguments, env={"RELOOM_CACHE": str(cache or cold)})
        return {**result, "seconds": time.perf_counter() - started}


def metrics(folder: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def dialogue() -> list[object]:
    return ["-train", corpora() / "dialogue" / "train.tsv", "-val", corpora() / "dialogue" / "val.tsv"]


def matmul_gflops() -> float:
    return run_worker("benchmarks.workers.matmul")["gflops"]
