"""Turns a token cache into sequences of one length. Any sequence of any epoch can be made directly."""

import collections
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from reloom.data.bpe_dropout import BpeDropout
from reloom.data.cache import Ragged, TokenCache, unpack
from reloom.data.notes import counted
from reloom.data.options import MIN_LENGTH
from reloom.data.packing import Items, Layout, Plan, conversation_pieces
from reloom.data.tokenizer import Tokenizer
from reloom.data.truncation import fit, pair_room
from reloom.errors import UserError

_MASK = (1 << 64) - 1
_ROUNDS = 6
_CLEAN_EPOCHS, _RISING_EPOCHS = 3, 6
T = TypeVar("T")


def mix(*values: int) -> int:
    """Hashes integers to 64 well-mixed bits, with the SplitMix64 finaliser."""
    state = 0
    for value in values:
        state = (state + value + 0x9E3779B97F4A7C15) & _MASK
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state


def permute(index: int, size: int, key: int) -> int:
    """Where a permutation of `range(size)`, chosen by `key`, sends `index`.

    A Feistel network permutes the next power of four; applying it until the result is in range permutes `size`.
    """
    bits = ((size - 1).bit_length() + 1) // 2
    low = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & low
        for round_ in range(_ROUNDS):
            left, right = right, (left + mix(key + (right * _ROUNDS + round_))) & low
        index = left << bits | right
        if index < size:
            return index


def noise_in(epoch: int, most: float) -> float:
    """The share of inputs to replace in an epoch, counted from 0. It does not depend on how long the run will be."""
    return most * min(max((epoch + 1 - _CLEAN_EPOCHS) / _RISING_EPOCHS, 0), 1)


def with_noise(inputs: np.ndarray, share: float, key: int, tokenizer: Tokenizer) -> np.ndarray:
    """Replaces tokens of text by random ones. Padding and the marks of roles stay."""
    random, is_text = np.random.RandomState(key % 2**32), tokenizer.byte_counts > 0  # Its stream never changes.
    others = random.choice(np.flatnonzero(is_text), inputs.shape)
    return np.where(is_text[inputs] & (random.random_sample(inputs.shape) < share), others, inputs)


class Batch(NamedTuple):
    """NumPy arrays as they are made here, and JAX arrays once they are on the devices."""

    inputs: Any  # int32 [sequences, length]
    targets: Any  # int32 [sequences, length]: the token after each input.
    positions: Any  # int32 [sequences, length]: restarts at 0 with each example, and is 0 on padding.
    mask: Any  # float32 [sequences, length]: 1 where the target is scored.
    lengths: Any  # int32 [sequences]: real positions, which come first.


class _Segment(NamedTuple):
    tokens: list[int] | np.ndarray  # All but the last are inputs, and all but the first are targets.
    scored: slice | np.ndarray  # Which of the targets.


class Sequences:
    """The sequences of a cache.

    packed: whether examples may share a sequence.
    text_as_pairs: frames text as half a sequence of context and half a sequence of response, for an encoder-decoder.
    scoring: the further sequences of a pair's long response do not repeat its prompt, as they do in training.
    """

    def __init__(
        self,
        cache: TokenCache,
        tokenizer: Tokenizer,
        length: int,
        packed: bool = True,
        text_as_pairs: bool = False,
        scoring: bool = False,
    ) -> None:
        if length < MIN_LENGTH:
            raise UserError(f"A sequence of {length} tokens is too short. Give -max_length {MIN_LENGTH} or more.")
        self.length = length
        self._cache, self._tokenizer = cache, tokenizer
        self._layout = Layout(length, bool(packed), bool(text_as_pairs), bool(scoring))
        self._pieces: Ragged | None
        self._pieces, counts = conversation_pieces(cache, length, text_as_pairs) if cache.n_framed else (None, {})
        self._plan = Plan(Items(cache, self._pieces, self._layout))
        self.scored_examples = len(cache)
        self.fill = self._plan.counts["positions"] / (self._plan.sequences * length)
        self.long_pairs = self._plan.counts["split_responses"]  # Those whose response needs further sequences.
        self.counts = Counter(self._plan.counts) + Counter(counts)
        self.notes = _notes(self.counts, length)

    def __len__(self) -> int:
        return self._plan.sequences

    def shuffled(self, seed: int, first: int, count: int, noise: float = 0.0, bpe_dropout: float = 0.0) -> Batch:
        """Sequences `first` to `first + count` of an endless stream that holds every sequence once an epoch."""
        sequences, numbers = [], range(int(first), int(first) + count)
        for number in numbers:
            epoch, index = divmod(number, len(self))
            key = mix(int(seed), epoch)
            segments = self._sequence(permute(index, len(self), key), key)
            sequences.append(self._respelt(segments, bpe_dropout, mix(key, index)) if bpe_dropout else segments)
        batch = self._batch(sequences)
        for inputs, number in zip(batch.inputs, numbers, strict=True):
            if share := noise_in(number // len(self), noise):
                inputs[:] = with_noise(inputs, share, mix(int(seed), number), self._tokenizer)
        return batch

    def ordered(self, indices: Iterable[int]) -> Batch:
        """Those sequences, the same every time. An index past the end gives a sequence of padding."""
        count = self._plan.sequences
        return self._batch([self._sequence(int(index), None) if index < count else () for index in indices])

    def scored_bytes(self, batch: Batch) -> int:
        return int(self._tokenizer.byte_counts[batch.targets[batch.mask > 0]].sum())

    @functools.cached_property
    def _bpe_dropout(self) -> BpeDropout:
        return BpeDropout(self._tokenizer)

    def _respelt(self, segments: Iterable[_Segment], rate: float, key: int) -> Iterator[_Segment]:
        """With BPE dropout. What no longer fits the sequence is left out."""
        random, room = np.random.RandomState(key % 2**32), self.length
        for tokens, scored in segments:
            pieces = self._bpe_dropout.spell(np.asarray(tokens[1:]), rate, random)
            is_scored = np.zeros(len(pieces), bool)
            is_scored[scored] = True
            targets = list(itertools.chain.from_iterable(pieces))[:room]
            yield _Segment([tokens[0], *targets], is_scored.repeat(list(map(len, pieces)))[:room])
            room -= len(targets)

    def _batch(self, sequences: Sequence[Iterable[_Segment]]) -> Batch:
        shape = (len(sequences), self.length)
        inputs, targets = (np.full(shape, self._tokenizer.special.pad, np.int32) for _ in range(2))
        positions, mask = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        lengths, counting = np.zeros(len(sequences), np.int32), np.arange(self.length, dtype=np.int32)
        for sequence, segments in enumerate(sequences):
            end = 0
            for tokens, scored in segments:
                ids = np.array(tokens, np.int32)
                start, end = end, end + len(tokens) - 1
                inputs[sequence, start:end], targets[sequence, start:end] = ids[:-1], ids[1:]
                positions[sequence, start:end] = counting[: end - start]
                mask[sequence, start:end][scored] = 1
            lengths[sequence] = end
        return Batch(inputs, targets, positions, mask, lengths)

    def _sequence(self, sequence: int, key: int | None) -> Iterator[_Segment]:
        if sequence < self._plan.own_sequences:
            yield from self._piece(*self._plan.owner(sequence), key)
        else:
            for example in self._plan.members(sequence):
                yield from self._piece(example, None, key)

    def _piece(self, example: int, piece: int | None, key: int | None) -> Iterator[_Segment]:
        """One of an example's own sequences or, for `piece` None, what it puts in a shared sequence."""
        if self._pieces and example >= self._cache.n_bare:
            ids, scored = unpack(self._pieces[example - self._cache.n_bare])
            yield _Segment(ids, scored[1:])
            return
        layout, length, template = self._layout, self.length, self._cache.template
        context, response, is_pair = self._cache.bare(example)
        draw = 0 if key is None or is_pair else mix(key, example)  # Moves a document's cuts each epoch.
        if layout.text_as_pairs and piece is not None:
            start, end = _slide(piece, layout.half, len(response) + 1, draw)
            history = [*context[-layout.history :].tolist(), *response[max(0, start - layout.history) : start].tolist()]
            prompt = template.wrap(history[-layout.history :], is_answered=True).ids
            yield self._segment(prompt, response[start:], 0, len(prompt) - 1 + end - start)
            return
        frame = template.wrap(context[-length:].tolist(), is_pair or layout.text_as_pairs)
        if len(prompt := frame.ids) + len(response) > length:
            prompt = fit(template, frame, pair_room(length, len(response))).frame.ids
        size = len(prompt) + len(response)
        if size <= length:
            yield self._segment(prompt, response, 0, size)
        elif is_pair and not layout.scoring:
            stride = length + 1 - len(prompt) - layout.overlap
            start = stride * (-(-(size - length) // stride) if piece is None else piece)
            tokens, _ = self._segment(prompt, response[start:], 0, min(size - start, length))
            yield _Segment(tokens, slice(len(prompt) - 1 + layout.overlap * bool(start), None))
        elif piece is not None and not layout.packed:
            yield self._segment(prompt, response, *_slide(piece, length, size, draw))
        else:
            # The cuts turn round the example as if it were a ring. So each piece keeps its size, and its place
            # in the plan; the one that passes the end goes on with the beginning, as a segment of its own.
            offset, span = (size - size % length, size % length) if piece is None else (piece * length, length)
            start = (offset + draw % length) % size
            yield self._segment(prompt, response, start, min(start + span, size))
            if start + span > size:
                yield self._segment(prompt, response, 0, start + span - size)

    def _segment(self, prompt: list[int], response: np.ndarray, start: int, end: int) -> _Segment:
        """Positions `start` to `end` of prompt, response and end token, without copying the rest."""
        first, last = max(0, start - len(prompt)), max(0, end + 1 - len(prompt))
        tokens = prompt[start : end + 1] + response[first:last].tolist()
        if last > len(response):
            tokens.append(self._tokenizer.special.end)
        return _Segment(tokens, slice(max(0, len(prompt) - 1 - start), None))


def _slide(piece: int, stride: int, size: int, draw: int) -> tuple[int, int]:
    """The bounds of one of the fewest pieces that cover `size`, shifted within the room that the last one leaves."""
    start = piece * stride - draw % (-size % stride + 1)
    return max(0, start), min(size, start + stride)


def _notes(counts: Counter[str], length: int) -> list[str]:
    notes = []
    if counts["cut_contexts"]:
        notes.append(
            f"Cut the start of {counted(counts['cut_contexts'], 'context')} "
            f"({counted(counts['cut_context_tokens'], 'token')}) to fit -max_length {length}."
        )
    if counts["split_conversations"]:
        notes.append(
            f"Split {counted(counts['split_conversations'], 'long conversation')} at turns, "
            f"to fit -max_length {length}. Each answer is scored once, after the system turn and some history."
        )
    if counts["cut_prompts"]:
        notes.append(
            f"Cut the question or system turn before {counted(counts['cut_prompts'], 'answer')} "
            f"to fit -max_length {length}."
        )
    for name, noun in (("split_responses", "long response"), ("split_documents", "long document")):
        if counts[name]:
            notes.append(f"Split {counted(counts[name], noun)} over sequences of {length:,} tokens, dropping nothing.")
    return notes


class Prefetcher(Iterator[T]):
    def __init__(self, make: Callable[[int], T], start: int, depth: int) -> None:
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="reloom-prefetch")
        self._orders = (self._worker.submit(make, index) for index in itertools.count(start))
        self._pending = collections.deque(itertools.islice(self._orders, max(1, depth)))

    def __next__(self) -> T:
        if not self._pending:
            raise StopIteration
        self._pending.append(next(self._orders))
        return self._pending.popleft().result()

    def close(self) -> None:
        self._pending.clear()
        self._worker.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def prefetch(make: Callable[[int], T], start: int, depth: int = 2) -> Prefetcher[T]:
    """Yields `make(start)`, `make(start + 1)`... from a thread. An error is raised where its item was due."""
    return Prefetcher(make, start, depth)
