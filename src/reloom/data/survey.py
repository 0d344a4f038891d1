"""One pass over a corpus, to size it, find its groups and sample it."""

import random
from collections.abc import Iterable

from reloom.data.examples import PART_CHARACTERS, Conversation, Document, Example, Message, Pair, characters, continues
from reloom.data.grouping import Placed, placed
from reloom.data.template import Contents

MANY_DOCUMENTS = 100  # From here on, whole documents are held out rather than the text's tail.
GREAT_SHARE = 0.05  # A long document that is more of the corpus than this would be missed, and swamp validation.
MOST_GROUPS = 2**17  # No more are remembered, so that memory does not follow the corpus.
_THOUGHT_END = "</think>"


class Survey:
    """Counts a corpus, and draws an even, seeded sample of at most about `sample_characters` from it."""

    def __init__(self, examples: Iterable[Example], sample_characters: int, seed: int) -> None:
        self.examples = self.characters = 0
        self.followers = 0  # Examples that carry on from the one before, and are no copy of it.
        self.groups: dict[int, int] = {}  # How many examples each has, in the order they first appear.
        self.starts: list[tuple[int, int]] = []  # The group and the offset of the first few examples.
        answers = conversations = reasoning = False
        draw, rate, size = random.Random(seed).random, float(sample_characters > 0), 0
        kept: list[tuple[float, int, Placed]] = []
        long: dict[tuple[int, int], int] = {}  # The sizes of the documents in several parts that may still prove great.
        last: Placed | None = None
        for item in placed(examples):
            index, offset, group, example = item
            length = characters(example)
            self.examples, self.characters = index + 1, offset + length
            if isinstance(example, Pair):
                answers, reasoning = True, reasoning or _THOUGHT_END in example.response
            elif isinstance(example, Conversation):
                answers = conversations = True
                reasoning = reasoning or any(map(_reasons, example.messages))
            if not continues(example):
                self.followers += last is not None and group == last[2] and example.texts != last[3].texts
                start, last = offset, item
                if len(self.groups) < MOST_GROUPS or group in self.groups:
                    self.groups[group] = self.groups.get(group, 0) + 1
                if index < MANY_DOCUMENTS:
                    self.starts.append((group, offset))
            else:
                long = {other: n for other, n in long.items() if n > GREAT_SHARE * offset}
                long[index, group] = self.characters - start
            if (lot := draw()) < rate:
                if length > 2 * PART_CHARACTERS:  # Documents come in parts, but the others do not.
                    example = _excerpt(example)
                    item = index, offset, group, example
                cost = characters(example) + 16  # Tiny examples take memory too.
                kept.append((lot, cost, item))
                size += cost
                if size > sample_characters:
                    rate *= 0.8
                    kept = [entry for entry in kept if entry[0] < rate]
                    size = sum(entry[1] for entry in kept)
        self.contents = Contents(answers, conversations, reasoning)
        self.sample = [item for _, _, item in kept]
        # The group of each great document, by its number.
        self.great = dict(sorted(place for place, n in long.items() if n > GREAT_SHARE * self.characters))


def _reasons(message: Message) -> bool:
    return message.scored and (_THOUGHT_END in message.content or "reasoning_content" in message.fields)


def _excerpt(example: Example) -> Example:
    if isinstance(example, Pair):
        return Pair(example.context[-PART_CHARACTERS:], example.response[:PART_CHARACTERS])
    return Document("\t".join(text[:PART_CHARACTERS] for text in example.texts)[: 16 * PART_CHARACTERS])
