"""Preset `book`: memory and time against length, and memory against depth. Draws its plot beside its results.

Steps run on one core and are timed by its CPU time, which other work on the machine disturbs least.
"""

import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import harness, runs
from benchmarks.harness import Result

MEMORY_TARGETS = {1_048_576: 8.0}
MODELS = {"FastReformer": ["run.activation_megabytes = 0"]} | {
    f"ReLM, {policy!r}": ["run.model = @ReLM", f"recompute.mixer = {policy!r}", f"recompute.mlp = {policy!r}"]
    for policy in ("all", "disk")
}
Curves = dict[str, dict[int, dict[str, Any]]]


def _step(steps: int, length: int, *bindings: str) -> dict[str, Any]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # The worker inherits it.
    try:
        arguments = steps, "book", f"data.max_length = {length}", *bindings
        return harness.run_worker("benchmarks.workers.bare_step", *arguments)
    finally:
        os.sched_setaffinity(0, cores)


def _draw(curves: Curves) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    memory, time = figure.subplots(1, 2)
    for model, points in curves.items():
        memory.plot(list(points), [point["peak_megabytes"] / 1000 for point in points.values()], "o-", label=model)
        time.plot(list(points), [1e6 / point["tokens_per_cpu_second"] for point in points.values()], "o-")
    lengths = sorted({length for points in curves.values() for length in points})
    for axes, label in ((memory, "peak resident memory (GB)"), (time, "CPU microseconds per token")):
        axes.set(xscale="log", xlabel="tokens in a sequence", ylabel=label, ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.set_xticks(lengths, [f"{length // 1024}K" for length in lengths])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    memory.legend()
    harness.RESULTS.mkdir(exist_ok=True)
    figure.savefig(harness.RESULTS / "long-context.png", dpi=100)


def _learning(quick: bool) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        book = harness.corpora() / "book" / "crime_and_punishment.txt"
        sizes = ["-max_length", 8192, "-steps", 2 if quick else 60, "-eval_every", 20]
        runs.reloom("train", "-dir", folder, "-config", "book", "-train", book, *sizes)
        lines = runs.metrics(Path(folder))
    scored = [
        Result(f"The novel, step {x['step']}: validation loss", x["val_loss"], "nats") for x in lines if "val_loss" in x
    ]
    return [Result("The novel, step 1: training loss", lines[0]["train_loss"], "nats"), *scored]


def measure(quick: bool) -> list[Result]:
    lengths = {1024: 1, 4096: 1} if quick else {8192: 4, 131_072: 0}
    curves: Curves = {}
    results = []
    for model, bindings in MODELS.items():
        curves[model] = {length: _step(steps, length, *bindings) for length, steps in lengths.items()}
        short, long = (point["tokens_per_cpu_second"] for point in curves[model].values())
        results.append(
            Result(f"{model}: time per token, {max(lengths):,} over {min(lengths):,}", short / long, "x", at_most=1.3)
        )
    for length in () if quick else MEMORY_TARGETS:
        curves["FastReformer"][length] = _step(0, length)
    for model, points in curves.items():
        for length, point in points.items():
            peak, target = point["peak_megabytes"] / 1000, MEMORY_TARGETS.get(length)
            results.append(Result(f"{model}, {length:,} tokens: peak memory", peak, "GB", at_most=target))
            results.append(Result(f"{model}, {length:,} tokens: speed", point["tokens_per_cpu_second"], "tokens/CPU s"))
            # The time that a step waits for its disk shows only here.
            results.append(Result(f"{model}, {length:,} tokens: by the clock", point["tokens_per_second"], "tokens/s"))
    length = 4096 if quick else 65_536
    sizes = [_step(-1, length, f"sizes.n_layers = {depth}", *MODELS["FastReformer"]) for depth in (4, 16)]
    shallow, deep = (size["temporary_bytes"] - size["weight_bytes"] for size in sizes)
    results.append(Result("Temporary memory, 16 layers over 4", deep / shallow, "x", at_most=1.2))
    _draw(curves)
    return results + _learning(quick)


if __name__ == "__main__":
    harness.main("long_context", measure)
