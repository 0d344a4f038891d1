"""The time to trace and compile a training step of 24 layers, against one of 4."""

import json
import sys
import time

from benchmarks import harness
from benchmarks.harness import Result

PRESETS = ("gpt2_124m", "reformer_large", "relm_large")


def compile_step(preset: str, layers: str) -> float:
    from reloom.config.layering import load_config
    from reloom.training.plan import make_plan
    from reloom.training.resolving import resolve

    config = load_config(preset, [f"sizes.n_layers = {layers}", "run.batch_size = 1"])
    import reloom.training.loop  # noqa: F401  Importing is no part of compiling.

    started = time.perf_counter()
    make_plan(resolve(config).spec, 8192).trainer.temporary_bytes()
    return time.perf_counter() - started


def measure(quick: bool) -> list[Result]:
    results = []
    for preset in ("gpt2",) if quick else PRESETS:
        shallow, deep = (harness.run_worker("benchmarks.depth", "worker", preset, n)["seconds"] for n in (4, 24))
        results.append(Result(f"{preset}, 4 layers", shallow, "s"))
        results.append(Result(f"{preset}, 24 layers over 4", deep / shallow, "x", at_most=1.5))
    return results


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        print(json.dumps({"seconds": compile_step(*sys.argv[2:])}))
    else:
        harness.main("depth", measure)
