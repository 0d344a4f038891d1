"""Training examples for recall: the facts of a short example, scattered among the sentences of a long text."""

import random
import re
from collections.abc import Iterator, Sequence

# The stop of a title, as in "Dr. Watson", ends no sentence.
_SENTENCE_END = re.compile(r"(?:(?<=[.!?])|(?<=[.!?][\"'”’]))(?<!\b[DMS][rst]\.)(?<!\bMrs\.) ")
_MOST_FILLER = 6  # Sentences in one example. More teach little more, and take longer.
_LONGEST_FILLER = 16  # Words of one sentence.
_MOST_DECOYS = 0.3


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
) -> Iterator[dict[str, str]]:
    """Each example is a context, whose last sentence is the question, and its answer."""
    rng, order = random.Random(seed), list[tuple[str, str]]()
    for _ in range(count):
        order = order or rng.sample(examples, len(examples))
        context, answer = order.pop()
        *facts, question = sentences(context)
        start = rng.randrange(len(filler))
        prose = _with_decoys(filler[start : start + rng.randint(1, _MOST_FILLER)], facts, question, rng)
        opening = prose[0].split()[-1]  # A text's first word has no space before it, so it would be another token.
        yield {"prompt": " ".join([opening, *among(prose, facts, rng), question]), "completion": answer}


def _with_decoys(prose: Sequence[str], facts: Sequence[str], question: str, rng: random.Random) -> list[str]:
    """A book uses the words of a question and its facts in other ways too. A few sentences seldom would."""
    pools = [words for text in (question, " ".join(facts)) if (words := re.findall(r"\w+", text))]
    share = rng.uniform(0, _MOST_DECOYS) if pools else 0

    def swapped(word: re.Match[str]) -> str:
        return rng.choice(rng.choice(pools)) if rng.random() < share else word[0]

    return [re.sub(r"\w+", swapped, " ".join(sentence.split()[-_LONGEST_FILLER:])) for sentence in prose]
