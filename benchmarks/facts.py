"""Made-up facts among real prose: what the recall benchmark trains on, and what it asks.

python -m benchmarks.facts PROSE.txt > facts.jsonl
"""

import dataclasses
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Turn = dict[str, str]
_THINGS = ("password", "number", "code", "key")
_SYLLABLES = [start + vowel + end for start in "bdfghklmnprstvz" for vowel in "aeiou" for end in ("", "l", "n", "r")]


@dataclasses.dataclass(frozen=True)
class Fact:
    """Names and values are drawn afresh each time, so none can be learnt by heart."""

    subject: str
    value: str

    @classmethod
    def draw(cls, rng: random.Random) -> "Fact":
        name, word = ("".join(rng.choices(_SYLLABLES, k=count)) for count in (3, 2))
        return cls(f"{rng.choice(_THINGS)} of {name.title()}", f"{word}{rng.randrange(100, 1000)}")

    @property
    def cue(self) -> str:
        return f"The {self.subject} is"

    @property
    def statement(self) -> str:
        return f"{self.cue} {self.value}."

    @property
    def question(self) -> str:
        return f"What is the {self.subject}?"


def lines_of(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip()]


def among(prose: list[str], sentences: list[str], rng: random.Random) -> list[str]:
    """The lines of `prose` with `sentences` at random places, both in their order."""
    lines = list(prose)
    for count, place in enumerate(sorted(rng.randint(0, len(prose)) for _ in sentences)):
        lines.insert(place + count, sentences[count])
    return lines


def exchange(said: str, answer: str = "Go on.") -> list[Turn]:
    return [{"role": "user", "content": said}, {"role": "assistant", "content": answer}]


def _lessons(prose: list[str], count: int, seed: int) -> Iterator[tuple[list[str], list[Fact]]]:
    """A passage that states some facts, and those facts in the order to ask for them."""
    rng = random.Random(seed)
    for _ in range(count):
        facts = [Fact.draw(rng) for _ in range(rng.randint(2, 8))]
        start = rng.randrange(len(prose))
        passage = among(prose[start : start + rng.randint(2, 8)], [fact.statement for fact in facts], rng)
        yield passage, rng.sample(facts, len(facts))


def documents(prose: list[str], count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    for passage, facts in _lessons(prose, count, seed):
        yield {"text": "\n".join([*passage, *(fact.statement for fact in facts)])}


def conversations(prose: list[str], count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    for passage, facts in _lessons(prose, count, seed):
        told = [turn for start in range(0, len(passage), 4) for turn in exchange("\n".join(passage[start : start + 4]))]
        yield {"messages": told + [turn for fact in facts for turn in exchange(fact.question, fact.statement)]}


if __name__ == "__main__":
    for record in documents(lines_of(Path(sys.argv[1]).read_text(encoding="utf-8-sig")), 6000):
        print(json.dumps(record))
