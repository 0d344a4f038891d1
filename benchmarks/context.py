"""Whether distant context lowers the loss on a novel: a Reformer against the same with local attention alone."""

import tempfile
from pathlib import Path

from benchmarks import facts, harness, recall, runs
from benchmarks.harness import Result

MODELS = {"LSH and local": ["lsh", "local"], "Local alone": ["local"]}
LONG = 32_768


def measure(quick: bool) -> list[Result]:
    text = (harness.corpora() / "book" / "crime_and_punishment.txt").read_text(encoding="utf-8-sig")
    cut, results = text.index("\n", len(text) * 3 // 4), []
    with tempfile.TemporaryDirectory() as name:
        train, val = Path(name, "train.txt"), Path(name, "val.txt")
        train.write_text(text[:cut])
        val.write_text(text[cut:])
        for model, attention in MODELS.items():
            folder = Path(name, model)
            flags = ["-gin", f"FastReformer.attention = {attention}", "-steps", 2 if quick else 300]
            flags += ["-max_length", recall.TRAINED, "-batch_size", 6]
            runs.reloom("train", "-dir", folder, "-config", "reformer", "-train", train, "-val", val, *flags)
            for length in (recall.TRAINED, 1024 if quick else LONG):
                scores = runs.reloom("evaluate", "-dir", folder, "-max_length", length, "-by_position")
                late, label = scores["by_position"][-1], f"{model}, sequences of {length:,}"
                results.append(Result(label, scores["loss"], "nats"))
                results.append(Result(f"{label}, from position {late['start']:,}", late["loss"], "nats"))
        curves = recall.ask_all(
            Path(name, next(iter(MODELS))), facts.lines_of(text), {512: 1 if quick else 8}, ["text"]
        )
    return results + [
        Result("Facts recalled, never having trained on any", 100 * hits / asked, "%")
        for _, hits, asked in curves["text"]
    ]


if __name__ == "__main__":
    harness.main("context", measure)
