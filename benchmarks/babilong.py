"""BABILong (Kuratov and others, 2024): a bAbI story is scattered through prose, and a question about it follows.

It takes the steps of docs/recall.md, with the first half of a novel as filler. The test stories stand in its other
half and in Tiny Shakespeare, which repeat in the longest texts. Beyond 8,192 tokens a text holds one story, and is
asked each of its questions whose answer still holds at its end. The stories with the most such questions go first.
"""

import argparse
import dataclasses
import itertools
import random
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import reloom
from benchmarks import harness, runs
from benchmarks.harness import Result
from reloom.api.model import Model
from reloom.cli.main import main
from reloom.data.scattering import among, sentences

TARGETS = {1: 95, 2: 50, 5: 80}
# Each task's run: the tasks that it trains on, and its steps. Task 2 is slow to start without task 1's look-up.
RUNS = {1: ((1, 2), 600), 2: ((1, 2), 600), 5: ((5,), 300)}
QUESTIONS = {512: 200, 8192: 100, 131_072: 100, 1_048_576: 40}
LONGEST_FOR_ONE = 8192  # A longer text is slow to read, so it is asked several questions.
_SUBJECT = re.compile(r"\b(?!Wh)[A-Z]\w+|apple|football|milk")


@dataclasses.dataclass(frozen=True)
class Question:
    facts: tuple[str, ...]  # Its story so far.
    text: str
    answer: str
    support: tuple[str, ...]

    def holds_after(self, facts: tuple[str, ...]) -> bool:
        """Whether the rest of its story leaves alone every person and thing that the answer rests on."""
        later = _SUBJECT.findall(" ".join(facts[len(self.facts) :]))
        return set(_SUBJECT.findall(" ".join([self.text, *self.support]))).isdisjoint(later)


def stories(task: int, split: str) -> list[list[Question]]:
    found: list[list[Question]] = []
    for line in (harness.corpora() / "babi" / f"qa{task}-{split}.txt").read_text().splitlines():
        number, text = line.split(" ", 1)
        if number == "1":
            facts: dict[str, str] = {}
            found.append([])
        if "\t" in text:
            question, answer, support = map(str.strip, text.split("\t"))
            found[-1].append(
                Question(tuple(facts.values()), question, answer, tuple(facts[n] for n in support.split()))
            )
        else:
            facts[number] = text
    return found


def train(tasks: tuple[int, ...], steps: int, filler: list[str], run: Path) -> float:
    """The seconds that `reloom train` took."""
    short, prose, long = map(run.with_suffix, (".tsv", ".txt", ".jsonl"))
    questions = [one for task in tasks for story in stories(task, "train") for one in story]
    short.write_text("".join(f"{' '.join(one.facts)} {one.text}\t{one.answer}\n" for one in questions))
    prose.write_text(" ".join(filler))
    if main(["scatter", str(short), "-filler", str(prose), "-out", str(long)]):
        raise RuntimeError("reloom scatter failed")
    flags = ["-steps", steps, "-eval_every", steps, "-gin", "run.eval_rows = 12", "-gin", "run.samples = 0"]
    return runs.reloom("train", "-dir", run, "-config", "recall", "-train", long, *flags)["seconds"]


def trials(task: int, length: int, rng: random.Random) -> list[list[Question]]:
    """The questions for each text. They are asked at the end of the first one's story."""
    tests = stories(task, "test")
    if length <= LONGEST_FOR_ONE:
        questions = list(itertools.chain.from_iterable(tests))
        return [[one] for one in rng.sample(questions, len(questions))]
    holding = [{one.text: one for one in story if one.holds_after(story[-1].facts)} for story in tests]
    ordered = [sorted(asked.values(), key=lambda one: -len(one.facts)) for asked in holding]
    return sorted(ordered, key=len, reverse=True)


def hits(model: Model, task: int, prose: list[str], length: int, count: int) -> Iterator[bool]:
    tokenizer, rng = model.loaded.tokenizer, random.Random(length)
    sized = list(zip(prose, map(len, tokenizer.encode_batch([f" {sentence}" for sentence in prose])), strict=True))
    for asked in trials(task, length, rng):
        if count <= 0:
            return
        count -= len(asked)
        room, filler = length - len(tokenizer.encode(" ".join([*asked[0].facts, asked[0].text]))), []
        for sentence, size in itertools.islice(itertools.cycle(sized), rng.randrange(len(prose)), None):
            if (room := room - size) < 0:
                break
            filler.append(sentence)
        document = " ".join(among(filler, asked[0].facts, rng))
        answers = model.ask(document, [one.text for one in asked], temperature=0, max_tokens=8)
        yield from (answer.text == one.answer for answer, one in zip(answers, asked, strict=True))


def measure(tasks: list[int], questions: dict[int, int], folder: Path, quick: bool) -> Iterator[Result]:
    novel = sentences((harness.corpora() / "book" / "crime_and_punishment.txt").read_text(encoding="utf-8-sig"))
    unseen = novel[len(novel) // 2 :] + sentences((harness.corpora() / "shakespeare" / "input.txt").read_text())
    for task in tasks:
        taught, steps = RUNS[task]
        if not (run := folder / f"qa{'+'.join(map(str, taught))}").exists():
            seconds = train(taught, 2 if quick else steps, novel[: len(novel) // 2], run)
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
