"""Encoded examples on disk: one file of ids, and an index of where each example lies in it."""

import collections
import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np

from reloom.data.entries import Entry, digest
from reloom.data.examples import Example
from reloom.data.tokenizer import Tokenizer

_BATCH_CHARACTERS = 1 << 20
_EXAMPLE_COST = 16  # In characters, so that a batch of very short examples stays small too.
_IN_FLIGHT = 2  # While one batch is in Python, the other keeps the cores busy.
_START, _RESPONSE, _IS_PAIR = range(3)  # The index's columns. A last row marks the end.


class TokenCache:
    """`kind` is 'pairs' if any example is a pair, else 'text'."""

    def __init__(self, entry: Entry, name: str) -> None:
        facts = entry.facts[name]
        self.root = entry.folder.parent
        self.kind: str = "pairs" if facts["pairs"] else "text"
        self.n_pairs: int = facts["pairs"]
        self.n_unknown: int = facts["unknown"]
        self.fingerprint = digest([facts["dtype"], entry.digests[f"{name}.tokens"], entry.digests[f"{name}.index"]])
        self._tokens = entry.array(f"{name}.tokens", facts["dtype"])
        self._index = entry.array(f"{name}.index", "<i8").reshape(-1, 3)
        self.n_tokens = len(self._tokens)

    def __len__(self) -> int:
        return len(self._index) - 1

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Views of the context's and the response's ids. Plain text has an empty context."""
        index = range(len(self))[index]
        (start, response, _), (end, _, _) = self._index[index : index + 2].tolist()
        return self._tokens[start:response], self._tokens[response:end]

    def is_pair(self, index: int) -> bool:
        return bool(self._index[index, _IS_PAIR])

    def shapes(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Context lengths, response lengths, and which examples are pairs."""
        rows, ends = self._index[indices], self._index[indices + 1, _START]
        return rows[:, _RESPONSE] - rows[:, _START], ends - rows[:, _RESPONSE], rows[:, _IS_PAIR] > 0


class CacheWriter:
    """Encodes batches on all cores while its caller reads on, and writes them in order."""

    def __init__(self, folder: Path, name: str, tokenizer: Tokenizer) -> None:
        self.facts: dict[str, Any] = {"dtype": "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"}
        self.facts.update(pairs=0, unknown=0)
        self._tokenizer = tokenizer
        self._batch: list[Example] = []
        self._characters = self._written = 0
        self._pending: collections.deque[Future[tuple[np.ndarray, np.ndarray]]] = collections.deque()
        with contextlib.ExitStack() as stack:
            self._tokens = stack.enter_context((folder / f"{name}.tokens").open("wb"))
            self._index = stack.enter_context((folder / f"{name}.index").open("wb"))
            self._workers = stack.enter_context(ThreadPoolExecutor(_IN_FLIGHT))
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._resources:
            if error_type is None:
                self._submit()
                while self._pending:
                    self._write_oldest()
                self._index.write(np.array([self._written, self._written, 0], "<i8").data)

    def add(self, example: Example) -> None:
        self._batch.append(example)
        self._characters += len(example.text) + len(example.context or "") + _EXAMPLE_COST
        if self._characters >= _BATCH_CHARACTERS:
            self._submit()

    def _submit(self) -> None:
        if self._batch:
            self._pending.append(self._workers.submit(self._encode, self._batch))
            self._batch, self._characters = [], 0
        if len(self._pending) > _IN_FLIGHT:
            self._write_oldest()

    def _encode(self, batch: list[Example]) -> tuple[np.ndarray, np.ndarray]:
        """The batch's ids, and its rows of the index, counted from its own start."""
        contexts, texts, continued = zip(*batch, strict=True)
        if self._tokenizer.adds_space:  # It puts back the space at which a document was cut.
            texts = tuple(example.text.removeprefix(" ") if example.continued else example.text for example in batch)
        both = [""] * (2 * len(batch))
        both[::2], both[1::2] = [context or "" for context in contexts], texts
        encoded = self._tokenizer.encode_batch(both)
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        starts = (np.cumsum(lengths) - lengths).reshape(-1, 2)
        index = np.column_stack([starts, [context is not None for context in contexts]])[~np.array(continued)]
        return np.concatenate(encoded), index

    def _write_oldest(self) -> None:
        tokens, index = self._pending.popleft().result()
        index[:, [_START, _RESPONSE]] += self._written
        self._index.write(index.astype("<i8").tobytes())
        self._tokens.write(tokens.astype(self.facts["dtype"]).tobytes())
        self._written += len(tokens)
        self.facts["pairs"] += int(index[:, _IS_PAIR].sum())
        if self._tokenizer.changes:
            self.facts["unknown"] += int(np.count_nonzero(tokens == self._tokenizer.unknown_id))
