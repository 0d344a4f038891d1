"""Reads a job's window into a cache of its own: at once, or in pieces, which bound memory and let other jobs go on."""

import contextlib

import numpy as np

from reloom.data.progress import progress
from reloom.generation.job import Job
from reloom.generation.logprobs import TokenLogprob
from reloom.generation.prefixes import Prefix, PrefixCache
from reloom.generation.programs import LONGEST_READ_AT_ONCE, Programs
from reloom.layers.block import Cache


class Reading:
    """`span` is the model's `extendable_span`."""

    def __init__(self, programs: Programs, span: int, job: Job, prefixes: PrefixCache | None) -> None:
        self._programs, self._span, self._job, self._prefixes = programs, span, job, prefixes
        self._tokens = job.window.tokens
        is_long = len(self._tokens) > LONGEST_READ_AT_ONCE
        self._in_pieces = span > 0 and (prefixes is not None or job.awaits_scores or is_long)
        self._exits = contextlib.ExitStack()
        self._report = self._exits.enter_context(
            progress("Reading the prompt" if is_long else None, len(self._tokens), "tokens")
        )
        self._is_borrowed = False  # From a prefix, whose cache nothing may write to.
        self._done = self._capacity = 0
        self._scores: list[TokenLogprob] = []
        self.cache: Cache = None
        self.logits: np.ndarray | None = None  # Those that follow the window, once it is all read.

    @property
    def unread(self) -> int:
        return len(self._tokens) - (self._done or self._reusable()[1])

    def close(self) -> None:
        self._exits.close()

    def advance(self) -> None:
        if not self._done:
            prefix, self._done = self._reusable()
            if prefix:
                self.cache, self._capacity, self.logits = prefix.cache, prefix.capacity, prefix.logits
                self._job.reused_tokens = self._job.reused_tokens if self._job.tokens else self._done
                self._is_borrowed = True
                self._report(self._done)
        if self._done < len(self._tokens):
            logits = self._read_piece() if self._in_pieces else self._read_all()
            self.logits = logits[-1].copy() if self._done == len(self._tokens) else None
        if self.logits is None:
            return
        if self._job.awaits_scores:
            self._job.take_scores(self._scores)
        if self._prefixes is not None and self.cache is not None:
            tokens, rewinds = np.array(self._tokens), self._done <= self._span
            self._prefixes.add(Prefix(tokens, self.cache, self._capacity, rewinds, self._done, self.logits))

    def _reusable(self) -> tuple[Prefix | None, int]:
        if self._prefixes is None or self._job.awaits_scores:
            return None, 0
        prefix, count = self._prefixes.longest(self._tokens)
        return (prefix, count) if self._in_pieces or count == len(self._tokens) else (None, 0)

    def _read_piece(self) -> np.ndarray:
        programs, start = self._programs, self._done
        piece = self._tokens[start : start + programs.piece]
        self._done += len(piece)
        capacity = programs.capacity_for(self._done if programs.scans_cache else len(self._tokens))
        if capacity != self._capacity or self._is_borrowed:
            self.cache = programs.one_row(self.cache, 0, capacity) if start else programs.empty_cache(1, capacity)
            self._capacity, self._is_borrowed = capacity, False
        logits, self.cache = programs.extend(self.cache, piece, start, every=self._job.awaits_scores)
        if self._job.awaits_scores:
            self._score(logits, start)
        self._report(len(piece))
        return logits

    def _read_all(self) -> np.ndarray:
        if self._job.awaits_scores:
            self._score(self._programs.logits(self._tokens), 0)
        logits, self.cache = self._programs.prefill(self._tokens, self._job.window.prompt_length)
        self._done = len(self._tokens)
        return np.asarray(logits)

    def _score(self, logits: np.ndarray, start: int) -> None:
        following = self._tokens[start + 1 : start + 1 + len(logits)]
        self._scores += self._job.scored(logits[: len(following)], following)
