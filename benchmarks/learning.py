"""Each small preset learns real text in 200 steps, and the Reformer goes on to 600."""

import tempfile

from benchmarks import harness, runs
from benchmarks.harness import Result


def _bits_per_byte(preset: str, steps: int, data: list[object]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-config", preset, "-steps", steps, "-gin", "run.samples = 0"]
        return runs.reloom("train", "-dir", folder, *flags, *data)["val_bits_per_byte"]


def measure(quick: bool) -> list[Result]:
    dialogues = [("reformer", 600, 0.82)] + [
        (name, 200, 2.0) for name in ("reformer", "relm", "gpt2", "hybrid", "trax_reformer")
    ]
    results = [
        Result(
            f"Dialogue, {preset}, {steps} steps",
            _bits_per_byte(preset, steps, runs.dialogue()),
            "bits/byte",
            at_most=target,
        )
        for preset, steps, target in ([("gpt2", 5, 2.0)] if quick else dialogues)
    ]
    korean: list[object] = ["-train", harness.corpora() / "korean" / "ChatbotData.csv"]
    steps = 5 if quick else 200
    results.append(
        Result(f"Korean, relm, {steps} steps", _bits_per_byte("relm", steps, korean), "bits/byte", at_most=2)
    )
    return results


if __name__ == "__main__":
    harness.main("learning", measure)
