"""Cuts long conversations into pieces, and decides which share a sequence. The plan is made once for a length."""

import bisect
import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reloom.data.cache import ENCODED, Ragged, RaggedWriter, TokenCache, pack
from reloom.data.entries import cached
from reloom.data.examples import Message
from reloom.data.templates.base import Encoded, Template, answered, system_turns, tail

_EXCHANGE = (Message("user", "Hello"), Message("assistant", "Yes", True))
_BLOCK_EXAMPLES = 16384  # Examples are packed a block at a time, which bounds memory.
_BLOCK_SEQUENCES = 32  # Each block ends in a part-filled sequence, so it must not have too few.
_FILES = ("members", "member_ends", "long", "long_ends")


# Cuts conversations into pieces that fit a sequence, and keeps the pieces on disk.
# A piece is a conversation in its own right, so that any template frames it as it would frame a prompt: the system
# turn, some history, and the answers that are scored here and nowhere else.


def conversation_pieces(cache: TokenCache, length: int, for_encoder: bool) -> tuple[Ragged, dict[str, int]]:
    """The pieces of all of a cache's conversations, and counts of what was split and cut."""

    def build(folder: Path) -> dict[str, int]:
        splitter = Splitter(cache.template, length, for_encoder)
        with contextlib.ExitStack() as files:
            writer = RaggedWriter(files, folder / "pieces", ENCODED)
            for index in range(cache.n_conversations):
                for piece in splitter.pieces(*cache.conversation(index)):
                    writer.add(pack(piece))
        return dict(splitter.counts)

    entry = cached(cache.root, "pieces", [cache.key, length, for_encoder], build)
    return Ragged(entry, "pieces", ENCODED), entry.facts


class Splitter:
    """An encoder reads every unscored token of an example, so `for_encoder` gives each answer a piece to itself."""

    def __init__(self, template: Template, length: int, for_encoder: bool) -> None:
        self._template, self._for_encoder = template, for_encoder
        self._size = length + 1  # The last token is a target only.
        self.counts: collections.Counter[str] = collections.Counter()
        one, two = (len(template.encode(_EXCHANGE * count).ids) for count in (1, 2))
        texts = sum(len(template.tokenizer.encode(message.content)) for message in _EXCHANGE)
        self._marker_tokens = (two - one - texts) / 2

    def pieces(self, messages: Sequence[Message], whole: Encoded) -> Iterator[Encoded]:
        answers = [index for index, message in enumerate(messages) if message.scored]
        if len(_trimmed(whole).ids) <= self._size and not (self._for_encoder and answers[1:]):
            yield _trimmed(whole)
            return
        self.counts["split_conversations"] += len(answers) > 1 and not self._for_encoder
        first = system_turns(messages)
        system, starts = messages[:first], [i for i, m in enumerate(messages) if i == first or m.role == "user"]
        # Estimated sizes choose each piece, and encoding it confirms the choice.
        texts = self._template.tokenizer.encode_batch([message.content for message in messages])
        before = [0, *itertools.accumulate(len(text) + self._marker_tokens for text in texts)]
        room = self._size - max(len(whole.ids) - before[-1], 0) - before[first]

        def earliest(tokens: float, latest: int) -> int:
            return min(bisect.bisect_left(starts, tokens, key=before.__getitem__), latest)

        done = 0
        while done < len(answers):
            answer = answers[done]
            own = bisect.bisect(starts, answer) - 1
            # History gets half of the room before later answers get any, and then whatever they leave.
            limit = before[starts[earliest(before[starts[own]] - room / 2, own)]] + room
            fitting = bisect.bisect(answers, limit, key=lambda index: before[index + 1]) - 1
            last = done if self._for_encoder else max(done, fitting)
            start, piece = earliest(before[answers[last] + 1] - room, own), None
            while before[answer] - before[starts[own]] <= 2 * self._size:
                history = [message._replace(scored=False) for message in messages[starts[start] : answer]]
                piece = _trimmed(self._template.encode([*system, *history, *messages[answer : answers[last] + 1]]))
                if len(piece.ids) <= self._size or (start, last) == (own, done):
                    break
                start, last = (start + 1, last) if start < own else (start, last - 1)
            if piece and len(piece.ids) <= self._size:
                yield piece
            else:
                near = bisect.bisect(before, before[answer] - 2 * self._size) - 1
                yield from self._cut([*system, *messages[max(starts[own], near) : answer]], messages[answer])
            done = last + 1

    def _cut(self, earlier: Sequence[Message], answer: Message) -> Iterator[Encoded]:
        """For an answer that does not fit even with its own question alone. The prompt gives way, down to a quarter."""
        earlier = [message._replace(scored=False) for message in earlier] or [Message("user", "")]
        ids, scored = self._template.encode([*earlier, answer])
        response, frame = ids[scored].tolist(), self._template.frame(earlier)
        room = max(self._size - len(response), self._size // 4 + 2)
        prompt = frame.within(room).ids
        self.counts["cut_prompts"] += len(prompt) < len(frame.ids)
        self.counts["split_responses"] += len(prompt) + len(response) > self._size
        done = 0
        while done < len(response):
            written = tail(response[max(0, done - self._size) : done], self._size // 4)
            if self._for_encoder:  # As in generation, what was written joins the context.
                known = frame._replace(context=tail(frame.context, room) + written).within(room).ids
            else:
                known = prompt + written
            part = response[done : done + self._size - len(known)]
            yield answered(known, part)
            done += len(part)


def _trimmed(encoded: Encoded) -> Encoded:
    """Without what follows the last scored token."""
    end = np.flatnonzero(encoded.scored).max(initial=0) + 1
    return Encoded(encoded.ids[:end], encoded.scored[:end])


@dataclasses.dataclass(frozen=True)
class Layout:
    length: int
    packed: bool
    text_as_pairs: bool
    keep_overflow: bool

    @property
    def half(self) -> int:
        """The targets in a sequence of text that is framed as a pair."""
        return self.length // 2

    @property
    def history(self) -> int:
        """The context in such a sequence."""
        return self.length - self.half - 1

    def kept_context(self, context: Any, response: Any) -> Any:
        """How much of its context a pair keeps, for numbers or arrays.

        The response comes first. If it cannot fit anyway, a quarter of the sequence still says what it answers.
        """
        room = self.length - 2 - response
        limit = room * (room >= 0) + self.length // 4 * (room < 0)
        return context - (context - limit) * (context > limit)


class Demand(NamedTuple):
    """What each of some examples needs."""

    own_sequences: np.ndarray  # Sequences to itself, if it is split.
    shared: np.ndarray  # Positions in a sequence that others may share.
    counts: dict[str, int]  # Totals over them all.


class Items:
    """What is packed: a cache's pairs and documents, and then the pieces of its conversations, which all fit."""

    def __init__(self, cache: TokenCache, pieces: Ragged | None, layout: Layout) -> None:
        self.cache, self.pieces, self.layout = cache, pieces, layout

    def __len__(self) -> int:
        return self.cache.n_plain + len(self.pieces or ())

    def demand(self, indices: np.ndarray) -> Demand:
        """`indices` are in ascending order."""
        plain, rest = np.split(indices, [indices.searchsorted(self.cache.n_plain)])
        own_sequences, shared, counts = _demand(self.cache, plain, self.layout)
        sizes = self.pieces.lengths(rest - self.cache.n_plain) - 1 if self.pieces else rest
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
    kept = layout.kept_context(context, response)
    size = kept + response + 1 + (is_pair | layout.text_as_pairs)
    overflows = is_pair & (size > length)
    cut = overflows & (not layout.keep_overflow)
    size[cut] = length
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
    counts = {
        "positions": size.sum(),
        "cut_contexts": (kept < context).sum(),
        "cut_context_tokens": (context - kept).sum(),
        "cut_responses": cut.sum(),
        "cut_response_tokens": (kept + response + 1 - length)[cut].sum(),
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
