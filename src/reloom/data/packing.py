"""Decides which examples share a sequence, and which need several. The plan is made once for a length."""

import bisect
import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reloom.data.cache import ENCODED, Ragged, RaggedWriter, TokenCache, pack
from reloom.data.entries import cached
from reloom.data.truncation import Splitter, pair_room

_BLOCK_EXAMPLES = 16384  # Examples are packed a block at a time, which bounds memory.
_BLOCK_SEQUENCES = 32  # Each block ends in a part-filled sequence, so it must not have too few.
_FILES = ("members", "member_ends", "long", "long_ends")


def conversation_pieces(cache: TokenCache, length: int, for_encoder: bool) -> tuple[Ragged, dict[str, int]]:
    """The pieces of all of a cache's framed conversations, and counts of what was split and cut."""

    def build(folder: Path) -> dict[str, int]:
        splitter = Splitter(cache.template, length, for_encoder)
        with contextlib.ExitStack() as files:
            writer = RaggedWriter(files, folder / "pieces", ENCODED)
            for index in range(cache.n_framed):
                for piece in splitter.pieces(*cache.framed(index)):
                    writer.add(pack(piece))
        return dict(splitter.counts)

    entry = cached(cache.root, "pieces", [cache.key, length, for_encoder], build)
    return Ragged(entry, "pieces", ENCODED), entry.facts


@dataclasses.dataclass(frozen=True)
class Layout:
    length: int
    packed: bool
    text_as_pairs: bool
    scoring: bool

    @property
    def overlap(self) -> int:
        """How much of a long response a further sequence repeats, after the prompt."""
        return self.length // 4

    @property
    def half(self) -> int:
        """The targets in a sequence of text that is framed as a pair."""
        return self.length // 2

    @property
    def history(self) -> int:
        """The context in such a sequence."""
        return self.length - self.half - 1


class Demand(NamedTuple):
    """What each of some examples needs."""

    own_sequences: np.ndarray  # Sequences to itself, if it is split.
    shared: np.ndarray  # Positions in a sequence that others may share.
    counts: dict[str, int]  # Totals over them all.


class Items:
    """What is packed: a cache's bare examples, and then the pieces of its framed ones, which all fit."""

    def __init__(self, cache: TokenCache, pieces: Ragged | None, layout: Layout) -> None:
        self.cache, self.pieces, self.layout = cache, pieces, layout

    def __len__(self) -> int:
        return self.cache.n_bare + len(self.pieces or ())

    def demand(self, indices: np.ndarray) -> Demand:
        """`indices` are in ascending order."""
        plain, rest = np.split(indices, [indices.searchsorted(self.cache.n_bare)])
        own_sequences, shared, counts = _demand(self.cache, plain, self.layout)
        sizes = self.pieces.lengths(rest - self.cache.n_bare) - 1 if self.pieces else rest
        counts["positions"] += int(sizes.sum())
        return Demand(np.concatenate([own_sequences, 0 * sizes]), np.concatenate([shared, sizes]), counts)


class Plan:
    """First come the sequences that split examples have to themselves, then the shared ones."""

    def __init__(self, items: Items) -> None:
        key = [items.cache.key, dataclasses.asdict(items.layout)]
        entry = cached(items.cache.root, "sequences", key, lambda folder: _write_plan(folder, items))
        self.counts: dict[str, int] = entry.facts
        self._members, self._member_ends, self._long, self._long_ends = (entry.array(name, "<i8") for name in _FILES)
        self.own_sequences = int(self._long_ends[-1])
        self.sequences = self.own_sequences + len(self._member_ends) - 1

    def owner(self, sequence: int) -> tuple[int, int]:
        """The example that has this sequence to itself, and which of its pieces goes there."""
        place = int(self._long_ends.searchsorted(sequence, side="right")) - 1
        return int(self._long[place]), sequence - int(self._long_ends[place])

    def members(self, sequence: int) -> list[int]:
        start, end = self._member_ends[sequence - self.own_sequences :][:2]
        return self._members[start:end].tolist()


def _demand(cache: TokenCache, indices: np.ndarray, layout: Layout) -> Demand:
    length = layout.length
    context, response, is_pair = cache.shapes(indices)
    kept = np.minimum(context, pair_room(length, response) - 2)
    size = kept + response + 1 + (is_pair | layout.text_as_pairs)
    if layout.text_as_pairs:
        split = np.where(is_pair, size > length, response + 1 > layout.half)
        own_sequences = split * -(-(response + 1) // layout.half)
        kept = np.where(split, np.minimum(context, layout.history), kept)
        size = np.where(split, kept + response + 2 + (own_sequences - 1) * (layout.history + 1), size)
        shared = size * ~split
    else:
        split = size > length
        own_sequences = split * (size // length if layout.packed else -(-size // length))
        shared = np.maximum(size - own_sequences * length, 0)
        if not layout.scoring:
            repeated = np.where(split & is_pair, kept + 1 + layout.overlap, 0)
            further = -(-(size - length) // (length - repeated)) * (repeated > 0)
            size = size + further * repeated
            own_sequences = np.where(further, further, own_sequences)
            shared = np.where(further, size - further * length, shared)
    counts = {
        "positions": size.sum(),
        "cut_contexts": (kept < context).sum(),
        "cut_context_tokens": (context - kept).sum(),
        "split_responses": (split & is_pair).sum(),
        "split_documents": (split & ~is_pair).sum(),
    }
    return Demand(own_sequences, shared, {name: int(count) for name, count in counts.items()})


def _write_plan(folder: Path, items: Items) -> dict[str, int]:
    counts: collections.Counter[str] = collections.Counter()
    with contextlib.ExitStack() as stack:
        members, member_ends, long, long_ends = (stack.enter_context((folder / name).open("wb")) for name in _FILES)
        long_ends.write(_raw([0]))
        member_ends.write(_raw([0]))
        n_own = n_members = n_shared = 0
        for start in range(0, len(items), _BLOCK_EXAMPLES):
            indices = np.arange(start, min(start + _BLOCK_EXAMPLES, len(items)))
            own_sequences, shared, block_counts = items.demand(indices)
            long.write(_raw(indices[own_sequences > 0]))
            long_ends.write(_raw(n_own + np.cumsum(own_sequences[own_sequences > 0])))
            n_own, n_shared = n_own + int(own_sequences.sum()), n_shared + int(shared.sum())
            counts.update(block_counts)
        for examples, sequence_sizes in _shared_sequences(items, n_shared):
            members.write(_raw(examples))
            member_ends.write(_raw(n_members + np.cumsum(sequence_sizes)))
            n_members += len(examples)
    return dict(counts)


def _shared_sequences(items: Items, positions: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each block, its examples sequence by sequence, and how many each sequence has."""
    layout = items.layout
    if not layout.packed:
        for start in range(0, len(items), _BLOCK_EXAMPLES):
            indices = np.arange(start, min(start + _BLOCK_EXAMPLES, len(items)))
            indices = indices[items.demand(indices).shared > 0]
            yield indices, np.ones(len(indices), np.int64)
        return
    blocks = max(1, min(-(-len(items) // _BLOCK_EXAMPLES), positions // (_BLOCK_SEQUENCES * layout.length)))
    random = np.random.RandomState(0)  # Unlike Generator's, its stream is the same in every NumPy release.
    for block in range(blocks):
        indices = np.arange(block, len(items), blocks)  # From all over the corpus, which may be sorted.
        sizes = items.demand(indices).shared
        indices, sizes = indices[sizes > 0], sizes[sizes > 0]
        # Large examples are hard to place, so they go first. The rest stay random, so that sequences are well mixed.
        order = np.lexsort([random.permutation(len(sizes)), -sizes * (sizes > layout.length // 4)])
        sequences = np.empty(len(sizes), np.int64)
        sequences[order] = _best_fit(sizes[order].tolist(), layout.length)
        sequences = random.permutation(sequences.max(initial=-1) + 1)[sequences]
        yield indices[np.argsort(sequences, kind="stable")], np.bincount(sequences)


def _best_fit(sizes: list[int], length: int) -> list[int]:
    """Puts each item in the fullest sequence that has room for it, and returns those sequences."""
    smallest, opened, sequences = min(sizes, default=0), 0, []
    gaps: list[tuple[int, int]] = []  # Free positions and sequence, in order.
    for size in sizes:
        place = bisect.bisect_left(gaps, (size, 0))
        if place < len(gaps):
            free, sequence = gaps.pop(place)
        else:
            free, sequence, opened = length, opened, opened + 1
        if free - size >= smallest:
            bisect.insort(gaps, (free - size, sequence))
        sequences.append(sequence)
    return sequences


def _raw(values: Any) -> bytes:
    return np.asarray(values, "<i8").tobytes()
