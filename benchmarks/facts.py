"""Made-up facts among real prose: what the recall benchmark trains on, and what it asks."""

import dataclasses
import random
from collections.abc import Iterator
from typing import Any

from reloom.data.scattering import among

Turn = dict[str, str]
_THINGS = ("password", "number", "code", "key")
_WORDS = ("zebra", "cobalt", "walnut", "tundra", "falcon", "quartz", "lagoon", "saffron", "otter", "glacier", "mango")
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

    @classmethod
    def several(cls, count: int, rng: random.Random) -> list["Fact"]:
        return [cls.draw(rng) for _ in range(count)]

    @property
    def cue(self) -> str:
        return f"The {self.subject} is"

    @property
    def statement(self) -> str:
        return self.restatement

    @property
    def restatement(self) -> str:
        return f"{self.cue} {self.value}."

    @property
    def question(self) -> str:
        return f"What is the {self.subject}?"


class WordFact(Fact):
    """Its cue shares one word with its statement."""

    @classmethod
    def several(cls, count: int, rng: random.Random) -> list[Fact]:
        return [cls(word, Fact.draw(rng).value) for word in rng.sample(_WORDS, count)]

    @property
    def cue(self) -> str:
        return f"Recall {self.subject}"

    @property
    def statement(self) -> str:
        return f"Note {self.subject} {self.value}."


def lines_of(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip()]


def exchange(said: str, answer: str = "Go on.") -> list[Turn]:
    return [{"role": "user", "content": said}, {"role": "assistant", "content": answer}]


def _lessons(
    prose: list[str], count: int, seed: int, kind: type[Fact] = Fact
) -> Iterator[tuple[list[str], list[Fact]]]:
    """A passage that states some facts, and those facts in the order to ask for them."""
    rng = random.Random(seed)
    for _ in range(count):
        facts = kind.several(rng.randint(2, 8), rng)
        start = rng.randrange(len(prose))
        passage = among(prose[start : start + rng.randint(2, 8)], [fact.statement for fact in facts], rng)
        yield passage, rng.sample(facts, len(facts))


def documents(prose: list[str], count: int, seed: int = 0, kind: type[Fact] = Fact) -> Iterator[dict[str, Any]]:
    for passage, facts in _lessons(prose, count, seed, kind):
        yield {"text": "\n".join([*passage, *(fact.restatement for fact in facts)])}


def conversations(prose: list[str], count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    for passage, facts in _lessons(prose, count, seed):
        told = [turn for start in range(0, len(passage), 4) for turn in exchange("\n".join(passage[start : start + 4]))]
        yield {"messages": told + [turn for fact in facts for turn in exchange(fact.question, fact.statement)]}
