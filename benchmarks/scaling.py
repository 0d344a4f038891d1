"""Estimates the memory of one device for the full-size presets, fully sharded over 1 to 256 devices."""

import math

import jax

from benchmarks import harness
from benchmarks.harness import Result
from reloom.config.layering import load_config
from reloom.config.settings import tokenizer_options
from reloom.parallel.mesh import make_mesh
from reloom.parallel.sharding import weight_spec
from reloom.training.plan import Plan, make_plan

DEVICES = (1, 4, 8, 32, 256)


def _plan(preset: str, *bindings: str) -> Plan:
    config = load_config(preset, bindings)
    return make_plan(config, tokenizer_options(config).vocab_size, make_mesh(devices=jax.devices()[:1]))


def _state_bytes(plan: Plan, devices: int) -> float:
    def share(name: str, shape: tuple[int, ...]) -> float:
        return 1 / devices if "fsdp" in weight_spec(name, shape, {"fsdp": devices, "tensor": 1}) else 1

    return sum(4 * math.prod(x.shape) * share(name, x.shape) for name, x in plan.trainer.named_arrays().items())


def measure(quick: bool) -> list[Result]:
    results = []
    for preset in ("gpt2",) if quick else ("reformer_large", "relm_large", "gpt2_124m"):
        plan = _plan(preset)
        # A step's own memory is about linear in its rows. Its constant part, whole gradients, is an upper bound.
        four, eight = (_plan(preset, f"run.batch_size = {rows}").trainer.temporary_bytes() for rows in (4, 8))
        for devices in DEVICES:
            rows = max(1, plan.settings.batch_size // devices)
            state, step = _state_bytes(plan, devices), four + (eight - four) * (rows - 4) / 4
            results.append(Result(f"{preset}, {devices} device(s): weights and optimizer", state / 1e9, "GB"))
            results.append(
                Result(f"{preset}, {devices} device(s) of {rows} row(s): in all", (state + step) / 1e9, "GB")
            )
    return results


if __name__ == "__main__":
    harness.main("scaling", measure)
