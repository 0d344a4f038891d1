"""Timing that the step workers share."""

import json
import statistics
import time
from collections.abc import Callable

from benchmarks.harness import peak_megabytes

WIDTH, LAYERS, HEADS, D_FF, WINDOW, HASHES = 256, 4, 4, 1024, 64, 2


def report_steps(step: Callable[[], object], tokens: int, steps: int, **others: float) -> None:
    """`step` must wait for its result. The first call, which compiles, is timed only if `steps` is 0."""
    seconds = []
    for _ in range(steps + 1):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    speed = tokens / statistics.median(seconds[1:] or seconds)
    print(json.dumps({"tokens_per_second": speed, "peak_megabytes": peak_megabytes(), **others}))
