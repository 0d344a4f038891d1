"""One pass over a corpus to size and sample it, and the rule for which part of it validates."""

import bisect
import dataclasses
import random
from collections.abc import Iterable, Iterator

from reloom.data.examples import PART_CHARACTERS, Conversation, Document, Example, Pair, characters, continues
from reloom.data.notes import counted
from reloom.data.shuffle import mix
from reloom.data.template import Contents

MIN_EXAMPLES = 10  # With fewer pairs or characters than these, all of them are needed for training.
MIN_CHARACTERS = 1000
MANY_DOCUMENTS = 100  # From here on, whole documents are held out rather than the text's tail.
GREAT_SHARE = 0.05  # A long document that is more of the corpus than this would be missed, and swamp validation.
_THOUGHT_END = "</think>"

Placed = tuple[int, int, Example]  # The example's number, and the characters before it in the corpus.


def placed(examples: Iterable[Example]) -> Iterator[Placed]:
    index, offset = -1, 0
    for example in examples:
        index += not continues(example)
        yield index, offset, example
        offset += characters(example)


class Survey:
    """Counts a corpus, and draws an even, seeded sample of at most about `sample_characters` from it."""

    def __init__(self, examples: Iterable[Example], sample_characters: int, seed: int) -> None:
        self.examples = self.characters = 0
        answers = conversations = reasoning = False
        draw, rate, size = random.Random(seed).random, float(sample_characters > 0), 0
        kept: list[tuple[float, int, Placed]] = []
        long: dict[int, int] = {}  # The sizes of the documents in several parts that may still prove great.
        for item in placed(examples):
            index, offset, example = item
            length = characters(example)
            self.examples, self.characters = index + 1, offset + length
            if isinstance(example, Pair):
                answers, reasoning = True, reasoning or _THOUGHT_END in example.response
            elif isinstance(example, Conversation):
                answers = conversations = True
                reasoning = reasoning or any(m.scored and _THOUGHT_END in m.content for m in example.messages)
            if not continues(example):
                start = offset
            else:
                long = {other: n for other, n in long.items() if n > GREAT_SHARE * offset}
                long[index] = self.characters - start
            if (lot := draw()) < rate:
                if length > 2 * PART_CHARACTERS:  # Documents come in parts, but the others do not.
                    example = _excerpt(example)
                    item = index, offset, example
                cost = characters(example) + 16  # Tiny examples take memory too.
                kept.append((lot, cost, item))
                size += cost
                if size > sample_characters:
                    rate *= 0.8
                    kept = [entry for entry in kept if entry[0] < rate]
                    size = sum(entry[1] for entry in kept)
        self.contents = Contents(answers, conversations, reasoning)
        self.sample = [item for _, _, item in kept]
        self.great = tuple(sorted(index for index, n in long.items() if n > GREAT_SHARE * self.characters))


def _excerpt(example: Example) -> Example:
    if isinstance(example, Pair):
        return Pair(example.context[-PART_CHARACTERS:], example.response[:PART_CHARACTERS])
    return Document("\t".join(text[:PART_CHARACTERS] for text in example.texts)[: 16 * PART_CHARACTERS])


@dataclasses.dataclass(frozen=True)
class Holdout:
    """By default, nothing is held out."""

    note: str = ""
    examples: int = 0
    held: int = 0  # One example from each of this many equal stretches.
    tail: int | None = None  # Or everything from this character on.
    great: tuple[int, ...] = ()  # These always train, and `examples` does not count them.

    def __bool__(self) -> bool:
        return self.held > 0 or self.tail is not None

    def split(self, items: Iterable[Placed]) -> Iterator[tuple[bool, Example]]:
        """Each example, and whether it validates. The one that spans the tail's start is cut in two."""
        for index, offset, example in items:
            if self.tail is None:
                yield self.held > 0 and self._is_held(index), example
            elif offset > self.tail:
                yield True, example
            elif not isinstance(example, Document) or offset + len(example.text) <= self.tail:
                yield False, example
            else:
                if cut := self.tail - offset:
                    yield False, example._replace(text=example.text[:cut])
                yield True, Document(example.text[cut:])

    def _is_held(self, index: int) -> bool:
        if index in self.great:
            return False
        index -= bisect.bisect(self.great, index)
        stretch = ((index + 1) * self.held - 1) // self.examples
        start, end = stretch * self.examples // self.held, (stretch + 1) * self.examples // self.held
        return index == start + mix(stretch) % (end - start)


def choose_holdout(survey: Survey, share: float) -> Holdout:
    remedy = "Give -val to use your own."
    by_example = survey.contents.answers or survey.examples >= MANY_DOCUMENTS
    candidates = survey.examples - len(survey.great)
    if not share or (candidates < MIN_EXAMPLES if by_example else survey.characters < MIN_CHARACTERS):
        reason = "There is too little data to hold any out" if share else "data.holdout is 0"
        return Holdout(f"{reason}, so validation uses the training data and will look too good. {remedy}")
    if by_example:
        held = max(1, round(candidates * share))
        note = f"Held out {held:,} of {counted(survey.examples, 'example')}, evenly spread, for validation. {remedy}"
        return Holdout(note, candidates, held, great=survey.great)
    held = max(1, round(survey.characters * share))
    note = f"Held out the last {share * 100:g}% of the text ({counted(held, 'character')}) for validation. {remedy}"
    return Holdout(note, tail=survey.characters - held)
