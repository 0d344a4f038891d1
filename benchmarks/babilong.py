"""BABILong (Kuratov and others, 2024): a bAbI story is scattered through prose, and a question about it follows.

It takes the steps of docs/recall.md, with the first half of a novel as filler. The test stories stand in its other
half and in Tiny Shakespeare, which repeat in the longest texts. Each question has a text of its own.
"""

import argparse
import itertools
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import reloom
from benchmarks import harness, runs
from benchmarks.harness import Result
from reloom.api.model import Model
from reloom.cli.main import main
from reloom.data.scattering import among, sentences

TARGETS = {1: 95, 2: 50, 5: 80}
TAUGHT = {1: [1], 2: [1, 2], 5: [5]}  # Task 2 joins two look-ups, and task 1 teaches one of them.
QUESTIONS = {512: 200, 8192: 100, 131_072: 100, 1_048_576: 40}


class Question(NamedTuple):
    facts: tuple[str, ...]  # Its story so far.
    text: str
    answer: str


def read_questions(task: int, split: str) -> Iterator[Question]:
    facts: tuple[str, ...] = ()
    for line in (harness.corpora() / "babi" / f"qa{task}-{split}.txt").read_text().splitlines():
        number, text = line.split(" ", 1)
        facts = () if number == "1" else facts
        if "\t" in text:
            question, answer, _ = text.split("\t")
            yield Question(facts, question.strip(), answer)
        else:
            facts += (text,)


def train(task: int, filler: list[str], run: Path, quick: bool) -> float:
    """The seconds that `reloom train` took."""
    short, prose, long = map(run.with_suffix, (".tsv", ".txt", ".jsonl"))
    questions = [one for taught in TAUGHT[task] for one in read_questions(taught, "train")]
    short.write_text("".join(f"{' '.join(one.facts)} {one.text}\t{one.answer}\n" for one in questions))
    prose.write_text(" ".join(filler))
    if main(["scatter", str(short), "-filler", str(prose), "-out", str(long)]):
        raise RuntimeError("reloom scatter failed")
    return runs.reloom("train", "-dir", run, "-config", "recall", "-train", long, *["-steps", 2] * quick)["seconds"]


def hits(model: Model, task: int, prose: list[str], length: int, count: int) -> Iterator[bool]:
    tokenizer, rng = model.loaded.tokenizer, random.Random(length)
    sized = list(zip(prose, map(len, tokenizer.encode_batch([f" {sentence}" for sentence in prose])), strict=True))
    for asked in rng.sample(list(read_questions(task, "test")), count):
        room, filler = length - len(tokenizer.encode(" ".join([*asked.facts, asked.text]))), []
        for sentence, size in itertools.islice(itertools.cycle(sized), rng.randrange(len(prose)), None):
            if (room := room - size) < 0:
                break
            filler.append(sentence)
        (answer,) = model.ask(" ".join(among(filler, asked.facts, rng)), [asked.text], temperature=0, max_tokens=8)
        yield answer.text == asked.answer


def measure(tasks: list[int], questions: dict[int, int], folder: Path, quick: bool) -> Iterator[Result]:
    novel = sentences((harness.corpora() / "book" / "crime_and_punishment.txt").read_text(encoding="utf-8-sig"))
    unseen = novel[len(novel) // 2 :] + sentences((harness.corpora() / "shakespeare" / "input.txt").read_text())
    for task in tasks:
        if not (run := folder / f"qa{task}").exists():
            seconds = train(task, novel[: len(novel) // 2], run, quick)
            yield Result(f"Task {task}, training", seconds, "s", at_most=600)
        for length, count in questions.items():
            model, began = reloom.load(run, max_length=length + 1024), time.process_time()
            right = list(hits(model, task, unseen, length, count))
            print(
                f"Task {task}, {length:,}: {sum(right)} of {len(right)}, {time.process_time() - began:.0f} s",
                flush=True,
            )
            share = 100 * sum(right) / len(right)
            yield Result(f"Task {task}, {length:,} tokens", share, f"% of {len(right)}", at_least=TARGETS[task])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.babilong")
    parser.add_argument("--tasks", nargs="+", type=int, choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--questions", nargs="+", metavar="LENGTH=COUNT", help="how many to ask at each length")
    parser.add_argument("--dir", type=Path, help="keep the trained runs here, and use those that it holds")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that the benchmark runs")
    args = parser.parse_args()
    given = {int(length): int(count) for length, count in (entry.split("=") for entry in args.questions or ())}
    try:
        with tempfile.TemporaryDirectory() as temporary:
            folder = (args.dir or Path(temporary)).resolve()
            folder.mkdir(exist_ok=True)
            tasks, questions = ([1], {512: 2, 16_384: 2}) if args.quick else (args.tasks, given or QUESTIONS)
            results = measure(tasks, questions, folder, args.quick)
            harness.publish("babilong.quick" if args.quick else "babilong", list(results))
    except harness.MissingCorporaError as error:
        print(f"Skipped: {error}.")
