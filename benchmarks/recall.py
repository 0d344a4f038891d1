"""How many facts each architecture recalls from among real prose, against the length.

Each preset is trained by `reloom train` on sequences of 512 tokens, then asked through `reloom serve`: to go on with
a text, to answer in a conversation, and with a key of one word. A fact counts only if its whole value comes back.
"""

import argparse
import itertools
import json
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import reloom
from benchmarks import facts, harness, runs
from benchmarks.facts import Fact, WordFact, exchange
from benchmarks.harness import Result
from benchmarks.serving import CHAT, COMPLETIONS, Call, post, server
from reloom.data.scattering import among

TRAINED, STEPS, LINES_PER_TURN = 512, 400, 4
TRIALS = {128: 16, 512: 16, 8192: 8, 131_072: 4, 1_048_576: 2}
TOKENS_PER_FACT = {"text": 52, "conversation": 72, "one-word key": 52}  # Enough to state it, ask for it and answer.
# The longest that each is asked at. Full attention is too slow beyond 8,192, and a position table ends at 512.
LONGEST = {"recall": 1_048_576, "reformer": 1_048_576, "delta": 1_048_576, "llama": 8192}
LONGEST |= dict.fromkeys(["gpt2", "relm", "hybrid", "encoder_decoder", "trax_reformer"], TRAINED)
Curves = dict[str, dict[str, list[tuple[int, int, int]]]]  # By model and task: length, recalled, asked.


def train(preset: str, prose: list[str], folder: Path, steps: int) -> None:
    lessons = [*facts.documents(prose, 3000), *facts.conversations(prose, 3000, seed=1)]
    lessons += facts.documents(prose, 1000, seed=2, kind=WordFact)
    (folder / "facts.jsonl").write_text("".join(json.dumps(lesson) + "\n" for lesson in lessons))
    sizes = ["-max_length", TRAINED, "-batch_size", 6, "-steps", steps, "-eval_every", steps, "-gin", "run.samples = 0"]
    runs.reloom("train", "-dir", folder / "run", "-config", preset, "-train", folder / "facts.jsonl", *sizes)


def passage(prose: list[str], tokens: int, count: Callable[[str], int], rng: random.Random) -> list[str]:
    """Consecutive lines of at most this many tokens. The prose starts again when it runs out."""
    lines = []
    for line in itertools.islice(itertools.cycle(prose), rng.randrange(len(prose)), None):
        if (tokens := tokens - count(line)) < 0:
            break
        lines.append(line)
    return lines


def _ask(port: int, path: str, **body: Any) -> dict[str, Any]:
    with post(port, Call(path, {"temperature": 0, **body})) as response:
        answer = json.load(response)
    if response.status != 200 or answer["choices"][0].get("prompt_was_cut"):
        raise RuntimeError(f"The prompt was not read whole: {answer}")
    return answer["choices"][0]


def in_text(port: int, lines: list[str], asked: list[Fact], encode: Callable[[str], list[int]]) -> Iterator[bool]:
    """Each prompt extends the one before, so the server reads the passage once."""
    text = "\n".join(lines)
    for fact in asked:
        written = _ask(port, COMPLETIONS, prompt=encode(f"{text}\n{fact.cue}"), max_tokens=10)["text"]
        yield written.startswith(f" {fact.value}.")
        text += f"\n{fact.restatement}"


def in_conversation(port: int, lines: list[str], asked: list[Fact]) -> Iterator[bool]:
    starts = range(0, len(lines), LINES_PER_TURN)
    turns = [turn for start in starts for turn in exchange("\n".join(lines[start : start + LINES_PER_TURN]))]
    for fact in asked:
        turns += exchange(fact.question, fact.statement)
        written = _ask(port, CHAT, messages=turns[:-1], max_tokens=24)["message"]["content"]
        yield written.endswith(f" {fact.value}.")


def ask_all(
    folder: Path, prose: list[str], trials: dict[int, int], tasks: Iterable[str] = TOKENS_PER_FACT
) -> dict[str, list[tuple[int, int, int]]]:
    tokenizer = reloom.load(folder).loaded.tokenizer
    sizes = {line: len(tokenizer.encode(f"{line}\n")) for line in prose}
    per_turn = 7  # Two roles' marks, and "Go on."
    counts: dict[str, Callable[[str], int]] = {
        "text": sizes.__getitem__,
        "one-word key": sizes.__getitem__,
        "conversation": lambda line: sizes[line] + -(-per_turn // LINES_PER_TURN),
    }
    curves: dict[str, list[tuple[int, int, int]]] = {task: [] for task in tasks}
    window = max(trials) * 9 // 8 if max(trials) > TRAINED else TRAINED
    with server(str(folder), "-max_length", window, "-history", window, "-slots", 1) as (port, _):
        for task, curve in curves.items():
            for length, repeats in trials.items():
                if length > 8192 and 4 * curve[-1][1] < curve[-1][2]:
                    break  # Long prompts are slow, and under a quarter came back from a shorter one.
                rng, hits = random.Random(length), list[bool]()
                for _ in range(repeats):
                    kind = WordFact if task == "one-word key" else Fact
                    stated = kind.several(min(8, length // TOKENS_PER_FACT[task]), rng)
                    filler = passage(prose, length - len(stated) * TOKENS_PER_FACT[task], counts[task], rng)
                    lines = among(filler, [fact.statement for fact in stated], rng)
                    asked = rng.sample(stated, len(stated))
                    if task != "conversation":
                        hits += in_text(
                            port, lines, asked, lambda text: [tokenizer.special.start, *tokenizer.encode(text)]
                        )
                    else:
                        hits += in_conversation(port, lines, asked)
                curve.append((length, sum(hits), len(hits)))
                print(f"  {task}, {length:,} tokens: {sum(hits)} of {len(hits)}", flush=True)
    return curves


def measure(presets: list[str], quick: bool) -> list[Result]:
    """Presets that are not run now keep the curves of an earlier run."""
    prose = facts.lines_of((harness.corpora() / "book" / "crime_and_punishment.txt").read_text(encoding="utf-8-sig"))
    kept = harness.RESULTS / ("recall.quick" if quick else "recall")
    kept.mkdir(parents=True, exist_ok=True)
    for preset in presets[: 1 if quick else None]:
        print(preset, flush=True)
        trials = {128: 1, 8192: 1} if quick else {n: count for n, count in TRIALS.items() if n <= LONGEST[preset]}
        with tempfile.TemporaryDirectory() as folder:
            train(preset, prose[: len(prose) // 2], Path(folder), 2 if quick else STEPS)
            (kept / f"{preset}.json").write_text(json.dumps(ask_all(Path(folder) / "run", prose, trials)))
    curves = {name: json.loads(path.read_text()) for name in LONGEST if (path := kept / f"{name}.json").exists()}
    return [
        Result(f"{model}, {task}, {length:,} tokens", 100 * recalled / asked, f"% of {asked}")
        for model, tasks in curves.items()
        for task, curve in tasks.items()
        for length, recalled, asked in curve
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recall")
    parser.add_argument("--presets", nargs="+", choices=list(LONGEST), default=list(LONGEST))
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that the benchmark runs")
    args = parser.parse_args()
    try:
        harness.publish("recall.quick" if args.quick else "recall", measure(args.presets, args.quick))
    except harness.MissingCorporaError as error:
        print(f"Skipped: {error}.")
