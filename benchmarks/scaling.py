"""What one chip holds and exchanges in a step of the full-size presets, and of a LoRA fine-tune of an 8B Llama.

It only compiles, as `train -dry_run -topology` does: with the TPU's compiler where libtpu is installed, and otherwise
with the CPU's, for as many simulated devices. Each result says which.
"""

import importlib.util
import json
import math
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Result

LLAMA_8B = {
    "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192,
    "tie_word_embeddings": False, "dtype": "bfloat16",
}  # fmt: skip
FSDP = "mesh.fsdp = -1"
CASES = (
    ("reformer_large", "v5e-8"),
    ("reformer_large", "v5e-256"),
    ("relm_large", "v5e-8"),
    ("gpt2_124m", "v5e-8"),
    ("gpt2_124m", "v5e-8", FSDP),
    ("lora", "v5e-8", FSDP),
)
HAS_LIBTPU = importlib.util.find_spec("libtpu") is not None


def size_step(preset: str, name: str, *bindings: str) -> dict:
    from reloom.config.layering import load_config
    from reloom.parallel.topology import Target, compiling_for, parse_topology
    from reloom.training.dry_run import dry_run

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
        config = load_config(preset, bindings, {"run.init_from": folder} if preset == "lora" else {})
        if HAS_LIBTPU:
            with compiling_for(parse_topology(name)) as target:
                return dry_run(config, target=target)
        import jax

        return dry_run(config, target=Target("simulated devices", jax.devices(), sys.maxsize))


def measure_case(preset: str, name: str, *bindings: str) -> list[Result]:
    from reloom.parallel.topology import parse_topology

    topology = parse_topology(name)
    devices = math.prod(topology.shape)
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "JAX_NUM_CPU_DEVICES": str(devices),
        # The programs never run, and a CPU's buffers are laid out before its code is optimised.
        "XLA_FLAGS": "" if HAS_LIBTPU else "--xla_backend_optimization_level=0",
    }
    sizes = harness.run_worker("benchmarks.scaling", "worker", preset, name, *bindings, env=environment)
    case = ", ".join([preset, *bindings, name if HAS_LIBTPU else f"{devices} simulated CPU devices"])
    return [
        Result(f"{case}: weights and optimizer", sizes["state_bytes"] / 1e9, "GB"),
        Result(f"{case}: in all", sizes["step_bytes"] / 1e9, "GB", at_most=topology.chip.memory_bytes / 1e9),
        Result(f"{case}: a step", sizes["flops_per_step"] / 1e12, "TFLOP"),
        *(Result(f"{case}: {kind}", size / 1e9, "GB") for kind, size in sizes["collective_bytes"].items()),
    ]


def measure(quick: bool) -> list[Result]:
    return [result for case in ([("gpt2", "v5e-8", FSDP)] if quick else CASES) for result in measure_case(*case)]


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        print(json.dumps(size_step(*sys.argv[2:])))
    else:
        harness.main("scaling", measure)
