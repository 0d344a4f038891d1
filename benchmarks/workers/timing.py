"""Timing that the step workers share."""

import json
import statistics
import time
from collections.abc import Callable

from benchmarks.harness import peak_megabytes

WIDTH, LAYERS, HEADS, D_FF, WINDOW, HASHES = 256, 4, 4, 1024, 64, 2


def report_steps(step: Callable[[], object], tokens: int, steps: int, **others: float) -> None:
    """`step` must wait for its result. The first call, which compiles, is timed only if `steps` is 0."""
    seconds, cpu_seconds = [], []
    for _ in range(steps + 1):
        started, cpu_started = time.perf_counter(), time.process_time()
        step()
        seconds.append(time.perf_counter() - started)
        cpu_seconds.append(time.process_time() - cpu_started)
    speed, cpu_speed = (tokens / statistics.median(times[1:] or times) for times in (seconds, cpu_seconds))
    speeds = {"tokens_per_second": speed, "tokens_per_cpu_second": cpu_speed}
    print(json.dumps({**speeds, "peak_megabytes": peak_megabytes(), **others}))
