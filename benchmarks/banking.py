"""Banking77 from scratch: preset `llama` trains for five minutes, then writes the label of each test query."""

import tempfile

from benchmarks import harness, runs
from benchmarks.harness import Result


def measure(quick: bool) -> list[Result]:
    corpus, results = harness.corpora() / "banking", []
    for seed in range(1 if quick else 3):
        with tempfile.TemporaryDirectory() as folder:
            flags: list[object] = ["-dir", folder, "-columns", "text,category"]
            budget = ["-minutes", 0.05 if quick else 5, "-seed", seed]
            trained = runs.reloom("train", *flags, "-config", "llama", "-train", corpus / "train.csv", *budget)
            scores = runs.reloom("evaluate", *flags, "-val", corpus / "test.csv", "-answers", *["-limit", 20] * quick)
        results.append(Result(f"Seed {seed}, {trained['step']} steps", 100 * scores["exact_match"], "%", at_least=89))
        results.append(Result(f"Seed {seed}: the whole command", trained["seconds"], "s"))
    return results


if __name__ == "__main__":
    harness.main("banking", measure)
