"""Training examples for recall: the facts of a short example, scattered among the sentences of a long text."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

# The stop of a title, as in "Dr. Watson", ends no sentence.
_SENTENCE_END = re.compile(r"(?:(?<=[.!?])|(?<=[.!?][\"'”’]))(?<!\b[DMS][rst]\.)(?<!\bMrs\.) ")
_MOST_FILLER = 6  # Sentences for each question. More teach little more, and take longer.
_LONGEST_FILLER = 16  # Words of one sentence.
_MOST_DECOYS = 0.3
_MOST_WORDS = 300  # Of a story with its filler, so that several fit a sequence of 1,024 tokens.


class _Example(NamedTuple):
    facts: list[str]
    question: str
    answer: str


def flowed(text: str) -> str:
    """With one space for each run of white space, so that a word is the same token wherever its line breaks."""
    return " ".join(text.split())


def sentences(text: str) -> list[str]:
    """A line's end counts as a space."""
    return [sentence for sentence in _SENTENCE_END.split(flowed(text)) if sentence]


def among(filler: Sequence[str], facts: Sequence[str], rng: random.Random) -> list[str]:
    """`filler` with `facts` at random places, both in their order."""
    mixed = list(filler)
    for count, place in enumerate(sorted(rng.randint(0, len(filler)) for _ in facts)):
        mixed.insert(place + count, facts[count])
    return mixed


def scattered(
    examples: Sequence[tuple[str, str]], filler: Sequence[str], count: int, seed: int = 0
) -> Iterator[dict[str, Any]]:
    """Conversations with `count` answers in all. An example is some facts and then a question, and its answer."""
    rng, stories, order = random.Random(seed), _stories(examples), list[list[_Example]]()
    while count > 0:
        order = order or rng.sample(stories, len(stories))
        story = order.pop()[:count]
        count -= len(story)
        yield {"messages": list(_turns(story, filler, rng))}


def _stories(examples: Sequence[tuple[str, str]]) -> list[list[_Example]]:
    """Neighbours that begin with the same facts go together. Only answers teach, so more to a text save time.

    No text repeats a question with its answer, or the model would learn to copy that, which a document cannot offer.
    """
    stories: list[list[_Example]] = []
    for context, answer in examples:
        *facts, question = sentences(context)
        example, last = _Example(facts, question, answer), stories[-1] if stories else []
        goes_on = last and facts[: len(last[-1].facts)] == last[-1].facts
        is_repeat = (question, answer) in [(one.question, one.answer) for one in last]
        if goes_on and not is_repeat and _words([*last, example]) <= _MOST_WORDS * 2 // 3:
            last.append(example)
        else:
            stories.append([example])
    return stories


def _words(story: Sequence[_Example]) -> int:
    return len(" ".join([*story[-1].facts, *(f"{one.question} {one.answer}" for one in story)]).split())


def _turns(story: Sequence[_Example], filler: Sequence[str], rng: random.Random) -> Iterator[dict[str, str]]:
    told, room = 0, (_MOST_WORDS - _words(story)) // len(story)
    for facts, question, answer in story:
        start = rng.randrange(len(filler))
        prose = _with_decoys(filler[start : start + rng.randint(1, _MOST_FILLER)], facts, question, rng)
        opening = prose[0].split()[-1]  # A text's first word has no space before it, so it would be another token.
        fitting = sum(words <= room for words in itertools.accumulate(len(sentence.split()) for sentence in prose))
        yield {"role": "user", "content": " ".join([opening, *among(prose[:fitting], facts[told:], rng), question])}
        yield {"role": "assistant", "content": answer}
        told = len(facts)


def _with_decoys(prose: Sequence[str], facts: Sequence[str], question: str, rng: random.Random) -> list[str]:
    """A book uses the words of a question and its facts in other ways too. A few sentences seldom would."""
    pools = [words for text in (question, " ".join(facts)) if (words := re.findall(r"\w+", text))]
    share = rng.uniform(0, _MOST_DECOYS) if pools else 0

    def swapped(word: re.Match[str]) -> str:
        return rng.choice(rng.choice(pools)) if rng.random() < share else word[0]

    return [re.sub(r"\w+", swapped, " ".join(sentence.split()[-_LONGEST_FILLER:])) for sentence in prose]
