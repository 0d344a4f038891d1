"""Finds how much of the validation data is in the training data too."""

import itertools
from collections.abc import Iterable, Iterator

from reloom.data.examples import Conversation, Document, Example, Pair
from reloom.data.grouping import normalised

_MOST = 2**17  # Examples and lines, from the start of the validation data.
_SHORTEST_LINE = 32  # Shorter ones recur by chance.
_LINES_BY_CHANCE = 0.05  # As do some long ones, such as headings.


class Overlap:
    """An example counts if training has it whole, or as the start of a conversation. Text counts by its lines."""

    def __init__(self, validation: Iterable[Example]) -> None:
        self._examples: set[int] = set()
        self._lines: set[int] = set()
        for example in itertools.takewhile(lambda _: len(self._examples) + len(self._lines) < _MOST, validation):
            if isinstance(example, Document):
                self._lines.update(_lines(example))
            else:
                self._examples.update(_answers(example)[-1:])
        self._totals = len(self._examples), len(self._lines)

    def watch(self, training: Iterable[Example]) -> Iterator[Example]:
        """Passes the examples on, so that the comparison needs no pass of its own."""
        for example in training:
            if isinstance(example, Document):
                self._lines.difference_update(_lines(example) if self._lines else ())
            elif self._examples:
                self._examples.difference_update(_answers(example))
            yield example

    def counts(self) -> dict[str, tuple[int, int]]:
        """How many different examples and lines are shared, and of how many."""
        examples, lines = self._totals
        return {"examples": (examples - len(self._examples), examples), "lines": (lines - len(self._lines), lines)}

    def warning(self, is_of_val: bool = True) -> str:
        """Empty if there is nothing to warn of. Without `is_of_val`, it is of a source's own validation split."""
        examples, lines = self._totals
        if shared := examples - len(self._examples):
            found = f"{shared:,} of {examples:,} validation examples"
        elif (shared := lines - len(self._lines)) > _LINES_BY_CHANCE * lines:
            found = f"{shared:,} of {lines:,} lines of the validation text"
        else:
            return ""
        instead = "leave out -val" if is_of_val else "name only the train split's files"
        return (
            f"the training data also holds {found}, so validation will look too good. "
            f"Remove them from one side, or {instead} to have a share held out."
        )


def _lines(document: Document) -> Iterator[int]:
    lines = document.text.split("\n")
    return map(hash, lines if len(lines) == 1 else [line for line in lines if len(line) >= _SHORTEST_LINE])


def _answers(example: Pair | Conversation) -> list[int]:
    """For each answer, a hash of the turns up to it."""
    if isinstance(example, Pair):  # The commonest by far.
        return [hash(normalised(example.texts))]
    found, before = [], 0
    for start, (question, answer) in enumerate(itertools.pairwise(example.messages)):
        exchange = hash(normalised((question.content, answer.content)))
        before = hash((before, exchange)) if start else exchange
        found += [before] * answer.scored
    return found
