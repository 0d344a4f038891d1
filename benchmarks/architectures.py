"""The five architectures on the dialogue corpus, each given the same time to train. Keeps their sample responses."""

import json
import tempfile
from pathlib import Path

from benchmarks import harness, runs
from benchmarks.harness import Result

PRESETS = ("reformer", "relm", "gpt2", "hybrid", "encoder_decoder")
TRIAL_STEPS = 21


def measure(quick: bool) -> list[Result]:
    seconds, results, samples = 2 if quick else 30, [], {}
    for preset in PRESETS[: 1 if quick else None]:
        with tempfile.TemporaryDirectory() as scratch:
            trial, folder, cache = Path(scratch) / "trial", Path(scratch) / "run", Path(scratch)
            flags = ["-config", preset, *runs.dialogue(), "-eval_every", 10**6, "-checkpoint_every", 10**6]
            brief = ["-steps", TRIAL_STEPS, "-gin", f"run.report_every = {TRIAL_STEPS - 1}", "-gin", "run.samples = 0"]
            runs.reloom("train", "-dir", trial, *flags, *brief, cache=cache)
            first, later = runs.metrics(trial)[:2]
            steps = round(seconds * (later["step"] - 1) / (later["elapsed_seconds"] - first["elapsed_seconds"]))
            result = runs.reloom("train", "-dir", folder, *flags, "-steps", steps, cache=cache)
        samples[preset] = result["samples"]
        results += [
            Result(f"{preset}: parameters", result["parameters"]),
            Result(f"{preset}: {steps} steps and one evaluation", result["elapsed_seconds"], "s"),
            Result(f"{preset}: validation", result["val_bits_per_byte"], "bits/byte"),
        ]
    harness.RESULTS.mkdir(exist_ok=True)
    (harness.RESULTS / "samples.json").write_text(json.dumps(samples, indent=1))
    return results


if __name__ == "__main__":
    harness.main("architectures", measure)
