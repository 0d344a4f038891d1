"""How long a step takes, and how many steps fit `run.minutes`. Every host gets the chief's answer."""

import itertools
import math
from collections.abc import Callable

from reloom.compat import trax
from reloom.parallel import hosts
from reloom.training.plan import Plan

MOST_STEPS = 2**31 - 1
_SHARE = 0.01  # Of a run's time, the most that goes to discarded steps after the first.
_MOST_SECONDS, _MOST_SECONDS_TO_FIT = 1.0, 20.0
_MOST_TRIAL_STEPS = 1000
_EVALUATING_SHARE = 0.1  # Of `run.minutes`, the most that steps give up to evaluations.


def measure_step(rehearse: Callable[[int], float], steps: int, minutes: float | None) -> float:
    """Seconds per step. `rehearse(n)` takes `n` steps that change nothing, and returns their time."""

    def agreed(count: int) -> float:
        seconds = rehearse(count) / count
        return hosts.from_chief(lambda: seconds)

    seconds = agreed(1)  # The first is slow, so it counts only if no other can be afforded.
    for _ in range(2):
        if minutes:
            allowance = min(_SHARE * 60 * minutes, _MOST_SECONDS_TO_FIT)
        else:
            allowance = min(_SHARE * steps * seconds, _MOST_SECONDS)
        if count := int(allowance / 2 / seconds):
            seconds = agreed(count)
    return seconds


def steps_in(minutes: float, step_seconds: float) -> int:
    return max(1, round(min(60 * minutes / step_seconds, MOST_STEPS)))


def steps_with_evaluations(plan: Plan, step_seconds: float, evaluation_seconds: float) -> int:
    """Those that `run.minutes` has room for."""
    minutes = plan.settings.minutes
    assert minutes
    evaluations = math.ceil(steps_in(minutes, step_seconds) / plan.settings.eval_every)
    return steps_in(minutes - min(evaluations * evaluation_seconds / 60, _EVALUATING_SHARE * minutes), step_seconds)


def trial_steps(plan: Plan, total: int) -> int:
    """How many real steps can be timed before the total must be final.

    They come before the first checkpoint, and have the same learning rates whatever the total, as in a warm-up.
    """
    settings = plan.settings
    most = min(total // 4, settings.eval_every - 1, settings.checkpoint_every - 1, _MOST_TRIAL_STEPS)
    return _shared_steps(plan, max(1, total // 2), 2 * total, most)


def corrected_total(plan: Plan, total: int, taken: int, seconds: float, evaluation_seconds: float) -> int:
    """The total that the `seconds` of the first `taken` steps call for, if it would have given them the same rates."""
    fitted = steps_with_evaluations(plan, hosts.from_chief(lambda: seconds) / taken, evaluation_seconds)
    candidates = max(fitted, taken + 1), min(max(fitted, total // 2), 2 * total), total
    return next(other for other in candidates if _shared_steps(plan, total, other, taken) == taken)


def _shared_steps(plan: Plan, total: int, other_total: int, most: int) -> int:
    one, other = plan.schedule(total), plan.schedule(other_total)
    with trax.fastmath.use_backend(trax.fastmath.Backend.NUMPY):
        return len(list(itertools.takewhile(lambda step: one(step) == other(step), range(1, most + 1))))


def in_words(seconds: float) -> str:
    if seconds < 1:
        return f"{max(1, round(seconds * 1000))} ms"
    if seconds < 90:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.2g} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
