"""The rule for which part of a corpus validates."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

from reloom.data.examples import Document, Example
from reloom.data.grouping import Placed
from reloom.data.notes import counted
from reloom.data.shuffle import mix
from reloom.data.survey import GREAT_SHARE, MANY_DOCUMENTS, MOST_GROUPS, Survey

MIN_EXAMPLES = 10  # With fewer pairs or characters than these, all of them are needed for training.
MIN_CHARACTERS = 1000
_GREAT_GROUP = 4  # Times the mean size. A group that is this large, and a great share too, would swamp validation.
_ENDLESS = 100  # So many examples that carry on, in only a few groups, are running text rather than conversations.
_REMEDY = "Give -val to use your own."
_GOLDEN = 0x9E3779B1  # Multiplying by it spreads the CRCs of similar texts.


@dataclasses.dataclass(frozen=True)
class Holdout:
    """By default, nothing is held out."""

    note: str = ""
    is_held: Callable[[int, int], bool] | None = None  # Of an example's number and its group.
    tail: int | None = None  # Or everything from this character on,
    shifts: Mapping[int, int] = dataclasses.field(default_factory=dict)  # where a copy lies over its original.

    def __bool__(self) -> bool:
        return self.is_held is not None or self.tail is not None

    def split(self, items: Iterable[Placed]) -> Iterator[tuple[bool, Example]]:
        """Each example, and whether it validates. The one that spans the tail's start is cut in two."""
        for index, offset, group, example in items:
            if self.tail is None:
                yield self.is_held is not None and self.is_held(index, group), example
            elif (offset := offset + self.shifts.get(index, 0)) > self.tail:
                yield True, example
            elif not isinstance(example, Document) or offset + len(example.text) <= self.tail:
                yield False, example
            else:
                if cut := self.tail - offset:
                    yield False, example._replace(text=example.text[:cut])
                yield True, Document(example.text[cut:])


def choose_holdout(survey: Survey, share: float, by_group: bool = True) -> Holdout:
    """Runs of format version 1 go without `by_group`. On data with no copies or continuations, both agree."""
    if not share:
        return _nothing("data.holdout is 0")
    if survey.contents.answers or survey.examples >= MANY_DOCUMENTS:
        return _whole_groups(survey, share) if by_group else _single_examples(survey, share)
    return _tail(share, *(_without_copies(survey) if by_group else (survey.characters, {})))


def _whole_groups(survey: Survey, share: float) -> Holdout:
    sizes = survey.groups
    largest = survey.examples * max(GREAT_SHARE, _GREAT_GROUP / len(sizes))
    great = {*survey.great.values(), *(group for group, size in sizes.items() if size > largest)}
    if len(sizes) >= MOST_GROUPS:  # Among so many, chance alone gives the share and an even spread.
        note = f"Held out about {share * 100:g}% of {counted(survey.examples, 'example')} for validation. {_REMEDY}"
        return Holdout(note, lambda _, group: group * _GOLDEN % 2**32 < share * 2**32 and group not in great)
    candidates = [group for group in sizes if group not in great]
    if len(candidates) < MIN_EXAMPLES:
        if survey.followers >= _ENDLESS:
            return _tail(share, survey.characters, {})
        return _nothing(f"There is too little {'different ' * (survey.examples > len(sizes))}data to hold any out")
    count = max(1, round(len(candidates) * share))
    held = {group for place, group in enumerate(candidates) if _is_drawn(place, len(candidates), count)}
    how = ", with their copies and the rest of their conversations" * (survey.examples > len(sizes))
    return Holdout(_spread_note(sum(sizes[group] for group in held), survey, how), lambda _, group: group in held)


def _single_examples(survey: Survey, share: float) -> Holdout:
    great, candidates = list(survey.great), survey.examples - len(survey.great)
    if candidates < MIN_EXAMPLES:
        return _nothing("There is too little data to hold any out")
    count = max(1, round(candidates * share))

    def is_held(index: int, _: int) -> bool:
        return index not in great and _is_drawn(index - bisect.bisect(great, index), candidates, count)

    return Holdout(_spread_note(count, survey), is_held)


def _is_drawn(place: int, candidates: int, count: int) -> bool:
    """One is drawn from each of `count` equal stretches."""
    stretch = ((place + 1) * count - 1) // candidates
    start, end = stretch * candidates // count, (stretch + 1) * candidates // count
    return place == start + mix(stretch) % (end - start)


def _without_copies(survey: Survey) -> tuple[int, dict[int, int]]:
    """The characters of a few documents, each counted once, and how far each moves when the copies are dropped."""
    total, shifts = 0, {}
    originals: dict[tuple[int, int], int] = {}
    for index, ((group, start), (_, end)) in enumerate(itertools.pairwise([*survey.starts, (0, survey.characters)])):
        if (document := (group, end - start)) not in originals:
            originals[document], total = total, total + end - start
        shifts[index] = originals[document] - start
    return total, shifts


def _tail(share: float, characters: int, shifts: Mapping[int, int]) -> Holdout:
    if characters < MIN_CHARACTERS:
        return _nothing("There is too little data to hold any out")
    held = max(1, round(characters * share))
    note = f"Held out the last {share * 100:g}% of the text ({counted(held, 'character')}) for validation. {_REMEDY}"
    return Holdout(note, tail=characters - held, shifts=shifts)


def _spread_note(held: int, survey: Survey, how: str = "") -> str:
    return f"Held out {held:,} of {counted(survey.examples, 'example')}, evenly spread{how}, for validation. {_REMEDY}"


def _nothing(reason: str) -> Holdout:
    return Holdout(f"{reason}, so validation uses the training data and will look too good. {_REMEDY}")
