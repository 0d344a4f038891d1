"""Warm-up and decay. As in Trax, a schedule is a function of the step, which counts from 1."""

import math
from collections.abc import Callable

from reloom.checks import require_positive
from reloom.config.registry import configurable
from reloom.errors import UserError

Schedule = Callable[[int], float]


def _warm_then_decay(
    peak: float, steps: int, warmup_steps: int, decay_share: float, floor: float, shape: Callable[[float], float]
) -> Schedule:
    if not (peak > 0 and 0 <= decay_share <= 1 and 0 <= floor <= 1):
        raise UserError(
            f"the schedule has learning_rate = {peak}, decay_share = {decay_share} and floor = {floor}. "
            "Set the rate above 0, and the other two from 0 to 1."
        )
    warmup = min(warmup_steps, steps // 2)  # A short trial still reaches the peak and leaves it.
    decay_start = max(warmup, steps * (1 - decay_share))

    def rate(step: int) -> float:
        if step <= warmup:
            return peak * step / warmup
        progress = min(1.0, max(0.0, (step - 1 - decay_start) / max(1, steps - decay_start)))
        return peak * (floor + (1 - floor) * shape(progress))

    return rate


@configurable
def warmup_linear(
    learning_rate: float, steps: int, warmup_steps: int = 0, decay_share: float = 1.0, floor: float = 0.0
) -> Schedule:
    """Rises, holds, and over the last `decay_share` of the run falls in a line to `floor` times the peak."""
    return _warm_then_decay(learning_rate, steps, warmup_steps, decay_share, floor, lambda progress: 1 - progress)


@configurable
def warmup_cosine(
    learning_rate: float, steps: int, warmup_steps: int = 0, decay_share: float = 1.0, floor: float = 0.1
) -> Schedule:
    """The same, falling along half a cosine."""
    return _warm_then_decay(
        learning_rate, steps, warmup_steps, decay_share, floor, lambda progress: (1 + math.cos(math.pi * progress)) / 2
    )


@configurable
def warmup_rsqrt(
    learning_rate: float, steps: int, warmup_steps: int = 0, timescale: int = 50, decay_share: float = 0.5
) -> Schedule:
    """`warmup_linear`, also falling as 1 / sqrt(step) after `timescale` steps: one peak suits short and long runs."""
    require_positive("warmup_rsqrt", timescale=timescale)
    linear = _warm_then_decay(learning_rate, steps, warmup_steps, decay_share, 0.0, lambda progress: 1 - progress)
    return lambda step: linear(step) * math.sqrt(timescale / max(step, timescale))
