"""Time to quality on Tiny Shakespeare: the whole command, from an empty folder and a cold compilation cache."""

import statistics
import tempfile
from pathlib import Path

from benchmarks import harness, runs
from benchmarks.harness import Result

TRAINING_CHARACTERS = 1_003_854
NANOGPT_GFLOP = 19_200  # Its CPU recipe took 123 s where JAX multiplied matrices at 156 GFLOP/s.
PRESETS = {"shakespeare": (1.45, 1), "shakespeare_best": (1.40, 6)}


def measure(quick: bool) -> list[Result]:
    text = (harness.corpora() / "shakespeare" / "input.txt").read_text()
    allowance = NANOGPT_GFLOP / statistics.median(runs.matmul_gflops() for _ in range(3))
    results = [Result("nanoGPT's CPU recipe, scaled to this machine", allowance, "s")]
    with tempfile.TemporaryDirectory() as scratch:
        train, val = Path(scratch) / "train.txt", Path(scratch) / "val.txt"
        train.write_text(text[:TRAINING_CHARACTERS])
        val.write_text(text[TRAINING_CHARACTERS:])
        for preset, (target, multiple) in PRESETS.items():
            for seed in range(1 if quick else 3):
                folder = Path(scratch) / f"{preset}-{seed}"
                flags = ["-dir", folder, "-config", preset, "-train", train, "-val", val, "-seed", seed]
                seconds = runs.reloom("train", *flags, *["-steps", 20] * quick)["seconds"]
                score = runs.reloom("evaluate", "-dir", folder, "-val", val, "-checkpoint", "latest")
                characters = len(text) - TRAINING_CHARACTERS
                assert score["bytes"] == characters
                nats = score["loss"] * score["tokens"] / characters
                results.append(Result(f"{preset}, seed {seed}", nats, "nats/char", at_most=target))
                results.append(
                    Result(f"{preset}, seed {seed}: time", seconds, "s", at_most=round(multiple * allowance, 1))
                )
    return results


if __name__ == "__main__":
    harness.main("shakespeare", measure)
