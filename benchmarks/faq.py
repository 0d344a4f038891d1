"""An FAQ with no flag: SmolLM2-135M-Instruct learns it, and is then asked greedily. A right answer has the key word.

The shop's FAQ is among the corpora, with its own, reworded and general questions. Settings were chosen on another, the
hotel's in `data/hotel.tsv`, which is model-written too.
"""

import collections
import csv
import json
import tempfile
from pathlib import Path

from benchmarks import harness, runs
from benchmarks.harness import Result

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Question = tuple[str, str, str]  # Its kind, its text and the key word.


def _shop() -> tuple[list[object], list[Question]]:
    folder = harness.corpora() / "faq"
    asked = map(json.loads, (folder / "questions.jsonl").read_text().splitlines())
    return [folder / "faq.csv"], [(x["kind"], x["question"], x["contains"]) for x in asked]


def _hotel() -> tuple[list[object], list[Question]]:
    path = Path(__file__).parent / "data" / "hotel.tsv"
    _, *rows = csv.reader(path.read_text().splitlines(), delimiter="\t")
    asked = [("own", row[0], row[2]) for row in rows] + [("reworded", x, row[2]) for row in rows for x in row[3:]]
    return [path, "-columns", "question,answer"], asked


def ask(run: Path, questions: list[Question]) -> list[str]:
    prompts = run.with_name("prompts.txt")
    prompts.write_text("".join(f"{text}\n" for _, text, _ in questions))
    given = runs.reloom("generate", "-dir", run, "-prompts", prompts, "-temperature", 0, "-max_tokens", 48)
    return [completion["text"] for completion in given["completions"]]


def measure(quick: bool) -> list[Result]:
    results = []
    for name, (data, questions) in {"Shop": _shop(), "Hotel": _hotel()}.items():
        questions = questions[:: 12 if quick else 1]
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder, "run")
            trained = runs.reloom("train", "-init_from", MODEL, "-dir", run, "-train", *data, *["-steps", 2] * quick)
            answers = ask(run, questions)
        right = collections.defaultdict(list)
        for (kind, _, key), answer in zip(questions, answers, strict=True):
            right[kind].append(key.lower() in answer.lower())
        results += [Result(f"{name}: {kind}, of {len(x)}", sum(x), "right") for kind, x in right.items()]
        results.append(Result(f"{name}: drift", 100 * trained["drift"], "%"))
        results.append(Result(f"{name}: the whole command, {trained['step']} steps", trained["seconds"], "s"))
    return results


if __name__ == "__main__":
    harness.main("faq", measure)
