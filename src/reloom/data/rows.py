"""Turns a token cache into rows of one length. Any row of any epoch can be made directly."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from reloom.data.cache import TokenCache
from reloom.data.framing import frame_prompt
from reloom.data.notes import counted
from reloom.data.options import MIN_LENGTH
from reloom.data.packing import Layout, Plan
from reloom.data.shuffle import mix, permute
from reloom.data.tokenizer import Tokenizer
from reloom.errors import UserError


class Batch(NamedTuple):
    """NumPy arrays as they are made here, and JAX arrays once they are on the devices."""

    inputs: Any  # int32 [rows, length]
    targets: Any  # int32 [rows, length]: the token after each input.
    positions: Any  # int32 [rows, length]: restarts at 0 with each example, and is 0 on padding.
    mask: Any  # float32 [rows, length]: 1 where the target is scored.
    lengths: Any  # int32 [rows]: real positions, which come first.


class _Segment(NamedTuple):
    tokens: list[int]  # All but the last are inputs, and all but the first are targets.
    unscored: int  # Leading targets.


class Rows:
    """The rows of a cache.

    packed: whether examples may share a row.
    text_as_pairs: frames text as half a row of context and half a row of response, for an encoder-decoder.
    keep_overflow: continues a response that is longer than a row in further rows, rather than cutting it.
    """

    def __init__(
        self,
        cache: TokenCache,
        tokenizer: Tokenizer,
        length: int,
        packed: bool = True,
        text_as_pairs: bool = False,
        keep_overflow: bool = False,
    ) -> None:
        if length < MIN_LENGTH:
            raise UserError(f"A row of {length} tokens is too short. Give -max_length {MIN_LENGTH} or more.")
        self.length = length
        self._cache, self._tokenizer = cache, tokenizer
        self._layout = Layout(length, bool(packed), bool(text_as_pairs), bool(keep_overflow))
        self._plan = Plan(cache, self._layout)
        self.scored_examples = len(cache)
        self.fill = self._plan.counts["positions"] / (len(self) * length)
        self.notes = _notes(self._plan.counts, length)

    def __len__(self) -> int:
        return self._plan.rows

    def shuffled(self, seed: int, first: int, count: int) -> Batch:
        """Rows `first` to `first + count` of an endless stream that holds every row once an epoch."""
        rows = []
        for number in range(int(first), int(first) + count):
            epoch, index = divmod(number, len(self))
            key = mix(int(seed), epoch)
            rows.append(self._row(permute(index, len(self), key), key))
        return self._batch(rows)

    def ordered(self, indices: Iterable[int]) -> Batch:
        """Those rows, the same every time. An index past the end gives a row of padding."""
        return self._batch([self._row(int(index), None) if index < len(self) else () for index in indices])

    def scored_bytes(self, batch: Batch) -> int:
        return int(self._tokenizer.byte_counts[batch.targets[batch.mask > 0]].sum())

    def _batch(self, rows: Sequence[Iterable[_Segment]]) -> Batch:
        shape = (len(rows), self.length)
        inputs, targets = (np.full(shape, self._tokenizer.special.pad, np.int32) for _ in range(2))
        positions, mask = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        lengths, counting = np.zeros(len(rows), np.int32), np.arange(self.length, dtype=np.int32)
        for row, segments in enumerate(rows):
            end = 0
            for tokens, unscored in segments:
                ids = np.array(tokens, np.int32)
                start, end = end, end + len(tokens) - 1
                inputs[row, start:end], targets[row, start:end] = ids[:-1], ids[1:]
                positions[row, start:end] = counting[: end - start]
                mask[row, start + unscored : end] = 1
            lengths[row] = end
        return Batch(inputs, targets, positions, mask, lengths)

    def _row(self, row: int, key: int | None) -> Iterator[_Segment]:
        if row < self._plan.own_rows:
            yield from self._piece(*self._plan.owner(row), key)
        else:
            for example in self._plan.members(row):
                yield from self._piece(example, None, key)

    def _piece(self, example: int, piece: int | None, key: int | None) -> Iterator[_Segment]:
        """One of an example's own rows or, for `piece` None, what it puts in a shared row."""
        layout, length = self._layout, self.length
        context, response = self._cache.example(example)
        is_pair = self._cache.is_pair(example)
        draw = 0 if key is None or is_pair else mix(key, example)  # Moves a document's cuts each epoch.
        if layout.text_as_pairs and piece is not None:
            start, end = _slide(piece, layout.half, len(response) + 1, draw)
            history = [*context[-layout.history :].tolist(), *response[max(0, start - layout.history) : start].tolist()]
            prompt = frame_prompt(self._tokenizer, history[-layout.history :], "pairs")
            yield self._segment(prompt, response[start:], 0, len(prompt) - 1 + end - start)
            return
        kept = context[len(context) - layout.kept_context(len(context), len(response)) :]
        prompt = frame_prompt(self._tokenizer, kept.tolist(), "pairs" if is_pair or layout.text_as_pairs else "text")
        size = len(prompt) + len(response)
        if size <= length or (is_pair and not layout.keep_overflow):
            yield self._segment(prompt, response, 0, min(size, length))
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
        return _Segment(tokens, max(0, len(prompt) - 1 - start))


def _slide(piece: int, stride: int, size: int, draw: int) -> tuple[int, int]:
    """The bounds of one of the fewest pieces that cover `size`, shifted within the room that the last one leaves."""
    start = piece * stride - draw % (-size % stride + 1)
    return max(0, start), min(size, start + stride)


def _notes(counts: dict[str, int], length: int) -> list[str]:
    notes = []
    if counts["cut_contexts"]:
        notes.append(
            f"Cut the start of {counted(counts['cut_contexts'], 'context')} "
            f"({counted(counts['cut_context_tokens'], 'token')}) to fit -max_length {length}."
        )
    if counts["cut_responses"]:
        notes.append(
            f"Cut the end of {counted(counts['cut_responses'], 'response')} "
            f"({counted(counts['cut_response_tokens'], 'token')}) to fit -max_length {length}."
        )
    for name, noun in (("split_responses", "long response"), ("split_documents", "long document")):
        if counts[name]:
            notes.append(f"Split {counted(counts[name], noun)} over rows of {length:,} tokens, dropping nothing.")
    return notes
