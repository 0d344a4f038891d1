"""Rows of prompts and their answers, for the objectives that weigh each answer as a whole."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from reloom.data.cache import TokenCache
from reloom.data.notes import counted
from reloom.data.sequences import mix, permute
from reloom.data.truncation import fit

_OPEN_ROWS = 64  # In which an example looks for room.


class Answers(NamedTuple):
    """As a `Batch`, but a row may be several sequences end to end, and answers may branch from one prompt."""

    inputs: Any
    targets: Any
    positions: Any  # Those of each branch go on from the prompt's.
    mask: Any
    lengths: Any
    branches: Any  # int32: which of its prompt's answers a token is in, from 1. It is 0 in the prompt.
    slots: Any  # int32: which of its row's answers.


class Piece(NamedTuple):
    """A prompt, with the answers that share one reading of it."""

    prompt: Sequence[int]
    answers: Sequence[Sequence[int]]
    weights: Sequence[float] = ()  # Of each answer's tokens, if not 1.


Row = Sequence[tuple[int, Piece]]  # Each with the sequence that it lies in.


@dataclasses.dataclass(frozen=True)
class RowLayout:
    length: int  # Of a sequence.
    packed: bool  # Whether prompts may share a sequence.
    branches: int  # How many answers may share a prompt.
    sequences: int = 1  # In a row, which devices and micro-batches never divide.

    @property
    def width(self) -> int:
        return self.sequences * self.length

    @property
    def slots(self) -> int:
        """The most answers in a row."""
        return max(8, self.width // 16 * 2)

    def room(self, prompt: int, answers: Sequence[int]) -> tuple[int, int]:
        """The most tokens of a prompt, and of each of its answers. Neither is cut to less than half of a sequence."""
        kept = min(prompt, max(self.length + 1 - max(answers), self.length // 2))
        return kept, self.length + 1 - kept

    def cut(self, prompt: int, answers: Sequence[int]) -> list[tuple[slice, int]]:
        """The answers of each piece, and the positions that it takes."""
        pieces = list[tuple[slice, int]]()
        for index, size in enumerate(answers):
            if pieces and index - pieces[-1][0].start < self.branches and pieces[-1][1] + size <= self.length:
                pieces[-1] = slice(pieces[-1][0].start, index + 1), pieces[-1][1] + size
            else:
                pieces.append((slice(index, index + 1), prompt - 1 + size))
        return pieces if self.packed else [(span, self.length) for span, _ in pieces]

    def pack(self, examples: Iterable[Sequence[int]], most: int) -> list[list[tuple[int, list[int]]]]:
        """Given the sizes of each example's pieces: for each row, up to `most` examples and their pieces' sequences."""
        rows, rooms = list[list[tuple[int, list[int]]]](), list[list[int]]()
        for example, sizes in enumerate(examples):
            for row in itertools.count(max(0, len(rows) - _OPEN_ROWS)):
                if row == len(rows):
                    rows.append([])
                    rooms.append([self.length] * self.sequences)
                free, places = list(rooms[row]), []
                for size in sizes:
                    places.append(free.index(max(free)))
                    free[places[-1]] -= size
                if min(free) >= 0 and len(rows[row]) < most:
                    rows[row].append((example, places))
                    rooms[row] = free
                    break
                assert rows[row], "every example fits an empty row"
        return rows

    def batch(self, rows: Sequence[Row], pad: int) -> Answers:
        shape = len(rows), self.width
        inputs, targets = (np.full(shape, pad, np.int32) for _ in range(2))
        positions, branches, slots = (np.zeros(shape, np.int32) for _ in range(3))
        mask, lengths = np.zeros(shape, np.float32), np.zeros(len(rows), np.int32)
        for row, pieces in enumerate(rows):
            ends, slot = list(range(0, self.width, self.length)), itertools.count()
            for sequence, (prompt, answers, weights) in pieces:
                # Each answer starts with the prompt's last token, which predicts its first.
                for branch, ids in enumerate([prompt, *([prompt[-1], *answer] for answer in answers)]):
                    span = row, slice(ends[sequence], ends[sequence] + len(ids) - 1)
                    inputs[span], targets[span], branches[span] = ids[:-1], ids[1:], branch
                    positions[span] = np.arange(len(ids) - 1) + (len(prompt) - 1) * bool(branch)
                    if branch:
                        mask[span], slots[span] = weights[branch - 1] if weights else 1, next(slot)
                    ends[sequence] += len(ids) - 1
                    lengths[row] += len(ids) - 1
        return Answers(inputs, targets, positions, mask, lengths, branches, slots)

    def pieces(self, cache: TokenCache) -> list[list[tuple[slice, int]]]:
        """Those of each of a cache's examples, once it is cut to fit."""

        def of(prompt: int, *answers: int) -> list[tuple[slice, int]]:
            kept, most = self.room(prompt, answers)
            return self.cut(kept, [min(size, most) for size in answers if size])

        return list(itertools.starmap(of, cache.feedback_lengths().tolist()))

    def holding(self, caches: Iterable[TokenCache]) -> "RowLayout":
        """With one sequence to a row if every example fits that, which halves the smallest step."""
        sizes = (sum(size for _, size in pieces) for cache in caches for pieces in self.pieces(cache))
        return dataclasses.replace(self, sequences=1) if max(sizes) <= self.length else self


def fitted_prompt(cache: TokenCache, index: int, room: int) -> list[int]:
    if len(ids := cache.feedback_ids(index)[0]) <= room:
        return ids
    return fit(cache.template, cache.rated(index).prompt, room).frame.ids


def shuffled(seed: int, first: int, count: int, size: int) -> list[int]:
    """Places `first` to `first + count` of an endless order that holds each of `range(size)` once an epoch."""
    return [permute(number % size, size, mix(seed, number // size)) for number in range(first, first + count)]


def spread(size: int, most: int | None) -> list[int]:
    count = min(size, most or size)
    return [index * size // count for index in range(count)]


class RatedRows:
    """A cache's good and bad answers, packed once. A chosen answer has an even slot, and its rejected one the next."""

    def __init__(self, cache: TokenCache, layout: RowLayout, most: int | None = None) -> None:
        """It takes `most` examples at most, evenly spread."""
        self._cache, self.layout, self.length = cache, layout, layout.length
        self._pieces, self._lengths = layout.pieces(cache), cache.feedback_lengths()
        order = np.random.RandomState(0).permutation(spread(len(cache), most)).tolist()  # A file may be sorted.
        sizes = [[size for _, size in self._pieces[example]] for example in order]
        self._rows = [[(order[k], places) for k, places in row] for row in layout.pack(sizes, layout.slots // 2)]
        self.fill = sum(map(sum, sizes)) / (len(self) * layout.width)
        cut = int(np.sum(self._lengths[:, 0] + self._lengths[:, 1:].max(1) > layout.length + 1))
        note = f"Cut the prompt's start or an answer's end in {counted(cut, 'example')}, for -max_length {self.length}."
        self.notes = [note] * bool(cut)

    def __len__(self) -> int:
        return len(self._rows)

    def ordered(self, indices: Iterable[int]) -> Answers:
        return self._batch([self._row(index) for index in indices])

    def mismatched(self, indices: Iterable[int]) -> Answers:
        """The same prompts, each with another's answer. For rows of single answers."""

        def swapped(index: int) -> Row:
            pieces = [piece for _, piece in self._row(index)]
            others = [pieces[-1] if pieces[1:] else self._row(index - 1)[0][1], *pieces[:-1]]
            return [
                (0, Piece(prompt, [other.answers[0][: self.length + 1 - len(prompt)]]))
                for (prompt, *_), other in zip(pieces, others, strict=True)
            ]

        return self._batch(list(map(swapped, indices)))

    def labels(self, indices: Sequence[int]) -> np.ndarray:
        """For each row and slot: 1 for a good answer, -1 for a bad one, and otherwise 0."""
        labels = np.zeros((len(indices), self.layout.slots), np.float32)
        for row, index in zip(labels, indices, strict=True):
            signs = [sign for example, _ in self._rows[index] for sign in self._signs(example)]
            row[: len(signs)] = signs
        return labels

    def _signs(self, example: int) -> list[int]:
        return [1, -1] if self._lengths[example, 2] else [1 if self._cache.rated(example).label else -1]

    def _row(self, index: int) -> Row:
        row = list[tuple[int, Piece]]()
        for example, places in self._rows[index]:
            _, *answers = self._cache.feedback_ids(example)
            kept, most = self.layout.room(int(self._lengths[example, 0]), list(map(len, answers)))
            prompt, answers = fitted_prompt(self._cache, example, kept), [ids[:most] for ids in answers]
            row += zip(places, (Piece(prompt, answers[span]) for span, _ in self._pieces[example]), strict=True)
        return row

    def _batch(self, rows: Sequence[Row]) -> Answers:
        return self.layout.batch(rows, self._cache.template.tokenizer.special.pad)
