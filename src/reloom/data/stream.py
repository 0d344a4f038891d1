"""Makes batches ahead of the training step."""

import collections
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

T = TypeVar("T")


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
