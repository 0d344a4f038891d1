"""Banking77 from scratch: `reloom train` with its defaults, and `reloom predict`, beside TF-IDF with a linear SVM.

Reloom holds 5% of the training file out, to calibrate on. The SVM trains on all of it, with words and pairs of words,
and runs of 2 to 5 characters. Settings were chosen on a quarter of the training file.
"""

import csv
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

from benchmarks import harness, runs
from benchmarks.harness import Result
from reloom.evaluation.classes import calibration_error


def columns(path: Path, *names: str) -> list[np.ndarray]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [np.array([row[name] for row in rows]) for name in names]


def scores(name: str, expected: np.ndarray, given: np.ndarray, at_least: float | None = None) -> list[Result]:
    return [
        Result(f"{name}: right", 100 * np.mean(expected == given), "%", at_least=at_least),
        Result(f"{name}: macro F1", f1_score(expected, given, average="macro")),
    ]


def svm(corpus: Path) -> list[Result]:
    started = time.perf_counter()
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    model = make_pipeline(make_union(words, characters), LinearSVC())
    model.fit(*columns(corpus / "train.csv", "text", "category"))
    seconds = Result("SVM: training", time.perf_counter() - started, "s")
    texts, expected = columns(corpus / "test.csv", "text", "category")
    return [*scores("SVM", expected, model.predict(texts)), seconds]


def reloom(corpus: Path, seed: int, quick: bool) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        run, out, name = Path(folder, "run"), Path(folder, "out.csv"), f"Seed {seed}"
        data = "-train", corpus / "train.csv", "-columns", "text,category"
        trained = runs.reloom("train", "-dir", run, *data, "-seed", seed, *["-steps", 20] * quick)
        predicted = runs.reloom("predict", "-dir", run, corpus / "test.csv", "-out", out)
        expected, given, written = columns(out, "category", "prediction", "confidence")
    confidences, right = written.astype(float), expected == given
    is_sure = confidences >= 0.9
    return [
        *scores(name, expected, given, at_least=91.5),
        Result(f"{name}: labels that do not exist", int(np.isin(given, expected, invert=True).sum()), at_most=0),
        Result(f"{name}: calibration error", calibration_error(confidences.tolist(), right.tolist())),
        Result(f"{name}: answers with a confidence of 0.9 or more", 100 * is_sure.mean(), "%"),
        Result(f"{name}: of those, right", 100 * right[is_sure].sum() / max(1, is_sure.sum()), "%"),
        Result(f"{name}: train, {trained['step']} steps", trained["seconds"], "s", at_most=300),
        Result(f"{name}: predict", predicted["seconds"], "s"),
    ]


def measure(quick: bool) -> list[Result]:
    corpus = harness.corpora() / "banking"
    return svm(corpus) + [result for seed in range(1 if quick else 3) for result in reloom(corpus, seed, quick)]


if __name__ == "__main__":
    harness.main("banking", measure)
