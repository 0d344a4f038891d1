"""Estimates the memory of one device for the full-size presets, fully sharded over 1 to 256 devices.

It only compiles, as `-dry_run` does: each preset for one CPU device, at its own batch and at one row.
"""

import math
import os

from benchmarks import harness
from benchmarks.harness import Result

PRESETS = ("reformer_large", "relm_large", "gpt2_124m")
DEVICES = (1, 4, 8, 32, 256)


def estimate(preset: str) -> list[Result]:
    from reloom.config.layering import load_config
    from reloom.config.settings import tokenizer_options
    from reloom.parallel.sharding import partition
    from reloom.training.dry_run import dry_run
    from reloom.training.plan import make_plan

    config = load_config(preset, [])
    plan = make_plan(config, tokenizer_options(config).vocab_size)
    batch = plan.settings.batch_size
    whole, one_row = (dry_run(c)["temporary_bytes"] for c in (config, load_config(preset, ["run.batch_size = 1"])))
    results = []
    for devices in DEVICES:
        state = 0.0
        for name, array in plan.trainer.named_arrays().items():
            spec = plan.trainer.specs.get(name.split(".", 1 if name.startswith("weights.") else 2)[-1])
            is_alike = spec is not None and spec.shape == array.shape
            is_split = is_alike and "fsdp" in partition(spec.shape, spec.axes, {"fsdp": devices, "tensor": 1})
            state += math.prod(array.shape) * array.dtype.itemsize / (devices if is_split else 1)
        # A step's own memory is about linear in its rows. Its constant part, whole gradients, is an upper bound.
        rows = max(1, batch // devices)
        step = one_row + (whole - one_row) * (rows - 1) / (batch - 1)
        results += [
            Result(f"{preset}, {devices} device(s): weights and optimizer", state / 1e9, "GB"),
            Result(f"{preset}, {devices} device(s) of {rows} row(s): in all", (state + step) / 1e9, "GB"),
        ]
    return results


def measure(quick: bool) -> list[Result]:
    # Read as JAX starts. The programs never run, and their buffers are laid out before their code is optimised.
    os.environ.update(harness.ENVIRONMENT, JAX_NUM_CPU_DEVICES="1", XLA_FLAGS="--xla_backend_optimization_level=0")
    return [result for preset in (("gpt2",) if quick else PRESETS) for result in estimate(preset)]


if __name__ == "__main__":
    harness.main("scaling", measure)
