"""What a reader must know before comparing the runs' scores."""

from collections.abc import Callable, Hashable, Sequence

from reloom.report.runs import Run, share_a_tokenizer
from reloom.report.settings import VALIDATION_DATA

_MOST_NAMES = 3


def notes_on(runs: Sequence[Run]) -> list[str]:
    notes = []
    if leaking := [run for run in runs if run.leaks]:
        notes.append(f"Do not trust the scores of {_named(leaking)}: a block reads the future or another example.")
    if not share_a_tokenizer(runs):
        notes.append("The tokenizers differ: compare bits per byte. Other figures count unlike tokens.")
    if len({run.record.kind for run in runs}) > 1:
        notes.append(
            "Runs on pairs are scored on responses alone and runs on text on every token: they do not compare."
        )
    elif _differ(runs, lambda run: run.settings.get(VALIDATION_DATA)):
        notes.append("The validation data differ. To compare the runs, score each with `evaluate -val` on one file.")
    if not all(run.best for run in runs):
        notes.append("A run without scores has not been evaluated yet.")
    if 0 < len(unscored := [run for run in runs if not run.positions]) < len(runs):
        notes.append(f"Not scored by position, and so not in those panels: {_named(unscored)}.")
    if stale := [run for run in runs if run.positions and run.positions.step != run.best.get("step")]:
        notes.append(f"The losses by position of {_named(stale)} are not from the best step.")
    if _differ(runs, lambda run: run.positions and sum(part.tokens for part in run.positions.ranges)):
        notes.append("The losses by position are of different data: they do not compare.")
    elif _differ(runs, lambda run: run.positions and run.positions.max_length):
        notes.append("The losses by position are at different lengths, so one position may stand for other tokens.")
    return notes


def _differ(runs: Sequence[Run], fact: Callable[[Run], Hashable]) -> bool:
    """Among runs with one tokenizer, since another gives other tokens for the same text."""
    known = {(run.record.tokenizer_fingerprint, fact(run)) for run in runs if fact(run)}
    return len(known) > len({tokenizer for tokenizer, _ in known})


def _named(runs: Sequence[Run]) -> str:
    more = len(runs) - _MOST_NAMES
    return ", ".join(run.name for run in runs[:_MOST_NAMES]) + f" and {more} more" * (more > 0)
