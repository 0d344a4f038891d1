"""Compiles a server's programs on a thread of their own, so that only the job that needs a new one waits for it."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from reloom.generation.programs import Programs


class Compiler:
    def __init__(self, programs: Programs, row_counts: Sequence[int], warmed: int) -> None:
        """The usual programs for up to `warmed` tokens are compiled already."""
        self._programs, self._row_counts, self._warmed = programs, row_counts, programs.capacity_for(warmed)
        self._pool = ThreadPoolExecutor(1, "compiler")
        self._started: dict[tuple[Any, ...], Future[None]] = {}

    def is_ready(self, length: int, scores: bool = False, decodes: bool = True) -> bool:
        """Starts compiling what a sequence of this length lacks."""
        programs = self._programs
        capacities = programs.capacities_to(programs.capacity_for(length))
        capacities = capacities if programs.scans_cache else capacities[-1:]
        futures = [self._start(programs.compile_reading, size, True) for size in capacities if scores]
        futures += [self._start(programs.compile_reading, size, False) for size in capacities if size > self._warmed]
        if decodes and capacities[-1] > self._warmed:
            futures += [self._start(programs.compile_decoding, capacities[-1], rows) for rows in self._row_counts]
        return all(future.done() and future.result() is None for future in futures)

    def wait(self, seconds: float) -> None:
        wait([future for future in self._started.values() if not future.done()], seconds, FIRST_COMPLETED)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _start(self, compile_one: Callable[..., None], *shape: int) -> Future[None]:
        if (compile_one, *shape) not in self._started:
            self._started[compile_one, *shape] = self._pool.submit(compile_one, *shape)
        return self._started[compile_one, *shape]
