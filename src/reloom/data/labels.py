"""Tells a labelling task from other data: its answers are a short list, which the model stores as its choices."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from reloom.data.examples import Document, Example
from reloom.data.holdout import normalised

MOST_LABELS = 1000
_LONGEST_LABEL, _MEAN_WORDS = 100, 5
_QUESTIONS_PER_LABEL = 4  # On average. With fewer, the answers are facts.
_MOST_SINGLES = 0.05  # The share of answers that occur once estimates how often the next will be new (Good, 1953).
_SENTENCE = re.compile(r"\s.*[.!?]$|[。！？]$")  # A model that learns sentences may put their words together anew.
_REMEMBERED = 2**17  # Examples, so that memory does not follow the corpus.


class AnswerCounts(NamedTuple):
    """Plain JSON. It is empty if some answer cannot be a label."""

    counts: dict[str, int]  # How many different questions have each answer.
    size: int = 0  # The bytes of all the contexts.


def count_answers(examples: Iterable[Example]) -> AnswerCounts:
    """It reads no further than the first example that rules labels out."""
    counts, seen, size = collections.Counter[str](), set[int](), 0
    for example in examples:
        if isinstance(example, Document):
            return AnswerCounts({})
        size += sum(len(text.encode()) for text in example.texts[:-1])
        answers = [message for message in example.messages if message.scored]
        if any(x.extra or len(x.content) > _LONGEST_LABEL or len(x.content.strip().splitlines()) != 1 for x in answers):
            return AnswerCounts({})
        if (key := hash(normalised(example.texts))) not in seen:
            counts.update(answer.content for answer in answers)
            seen.update([key] if len(seen) < _REMEMBERED else [])
        if len(counts) > MOST_LABELS:
            return AnswerCounts({})
    return AnswerCounts(dict(counts), size)


def choices_of(parts: Sequence[AnswerCounts], inherited: Sequence[str] = ()) -> tuple[str, ...]:
    """Empty unless these are labels. A source's `inherited` choices stay if most of the answers are among them."""
    if not (parts and all(part.counts for part in parts)):
        return ()
    spellings = sum((collections.Counter(part.counts) for part in parts), collections.Counter[str]())
    counts = collections.Counter[str]()
    for text, count in spellings.items():
        counts[text.strip()] += count
    labels = {text.strip(): text for text, _ in reversed(spellings.most_common())}  # With the usual spaces round it.
    known, total = {text.strip(): text for text in inherited}, counts.total()
    if 2 * sum(counts[label] for label in known) >= total:
        return tuple(sorted((known | labels).values()))
    is_short = sum(len(label.split()) for label in counts) <= _MEAN_WORDS * len(counts)
    is_closed = sum(count == 1 for count in counts.values()) <= _MOST_SINGLES * total
    is_list = 2 <= len(counts) <= total / _QUESTIONS_PER_LABEL
    are_replies = 2 * sum(bool(_SENTENCE.search(label)) for label in counts) > len(counts)
    return tuple(sorted(labels.values())) if is_short and is_closed and is_list and not are_replies else ()
