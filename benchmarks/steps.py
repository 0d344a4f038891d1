"""Training steps against stock Trax, `transformers` and plain ReLM. Reloom's side is the real `train` command."""

import functools
import random
import shutil
import statistics
import string
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import harness, runs
from benchmarks.harness import Result


class Peer(NamedTuple):
    worker: tuple[object, ...]
    speed_target: float
    memory_target: float | None = None


class Workload(NamedTuple):
    config: str
    vocabulary: int
    steps: int
    peers: dict[str, Peer]


def _reformer(vocabulary: int, trax: tuple[float, float], transformers: float | None) -> Workload:
    peers = {"stock Trax": Peer(("trax_reformer", vocabulary, 4096), *trax)}
    if transformers:
        peers["transformers"] = Peer(("transformers_step", "reformer", vocabulary, 1, 4096), transformers)
    return Workload("reformer", vocabulary, 4, peers)


WORKLOADS = {
    "Reformer": _reformer(8192, (1.9, 0.65), 1.8),
    "Reformer, vocabulary 32768": _reformer(32768, (2.0, 0.5), None),
    "ReLM": Workload("relm", 8192, 12, {"plain equations": Peer(("plain_relm", 8192, 4, 512), 2.0)}),
    "GPT-2": Workload("gpt2", 8192, 12, {"transformers": Peer(("transformers_step", "gpt2", 8192, 4, 512), 1.15)}),
}


def _write_words(path: Path) -> None:
    """One document, so that rows are full, with enough different words to fill any of the vocabularies."""
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(30_000)]
    path.write_text(" ".join(chance.choices(words, k=150_000)))


def _compare(name: str, workload: Workload, scratch: Path, rounds: int) -> list[Result]:
    prepared, folder = scratch / f"prepared {name}", scratch / "run"
    config = harness.ROOT / "benchmarks" / "configs" / f"{workload.config}.gin"
    flags = ["-config", config, "-train", scratch / "words.txt", "-vocab_size", workload.vocabulary]
    assert runs.reloom("prepare", "-dir", prepared, *flags)["vocab_size"] == workload.vocabulary

    def ours() -> dict[str, float]:
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(prepared, folder)
        result = runs.reloom(
            "train", "-dir", folder, *flags, "-steps", workload.steps + 1, "-gin", "run.report_every = 1"
        )
        speed = statistics.median(line["tokens_per_second"] for line in runs.metrics(folder)[1:])
        return {
            "tokens_per_second": speed,
            "peak_megabytes": result["peak_megabytes"],
            "flops": result["flops_per_token"],
        }

    sides: dict[str, Callable[[], dict[str, Any]]] = {"Reloom": ours}
    for peer_name, peer in workload.peers.items():
        module, *arguments = peer.worker
        sides[peer_name] = functools.partial(
            harness.run_worker, f"benchmarks.workers.{module}", *arguments, workload.steps
        )
    figures = harness.alternate({**sides, "machine": lambda: {"gflops": runs.matmul_gflops()}}, rounds)
    own, results = figures["Reloom"], []
    for side in sides:
        results.append(Result(f"{name}: {side}, speed", figures[side]["tokens_per_second"], "tokens/s"))
        results.append(Result(f"{name}: {side}, peak memory", figures[side]["peak_megabytes"], "MB"))
    for peer_name, peer in workload.peers.items():
        speed, memory = (own[key] / figures[peer_name][key] for key in ("tokens_per_second", "peak_megabytes"))
        results.append(Result(f"{name}: speed over {peer_name}", speed, "x", at_least=peer.speed_target))
        results.append(Result(f"{name}: memory over {peer_name}", memory, "x", at_most=peer.memory_target))
    rate = figures["machine"]["gflops"]
    share = own["flops"] * own["tokens_per_second"] / 1e9 / rate
    return [*results, Result(f"{name}: model FLOPs over the matmul's {rate:.0f} GFLOP/s", share, at_least=0.65)]


def measure(quick: bool) -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        _write_words(Path(scratch) / "words.txt")
        chosen = {"ReLM": WORKLOADS["ReLM"]} if quick else WORKLOADS
        return [r for name, load in chosen.items() for r in _compare(name, load, Path(scratch), 1 if quick else 3)]


if __name__ == "__main__":
    harness.main("steps", measure)
