"""The mean and spread of the scores of runs that differ in their seed alone."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from reloom.report.runs import Run

_FIGURES = ("steps", "elapsed_seconds", "val_bits_per_byte", "val_loss", "val_accuracy")


@dataclasses.dataclass(frozen=True)
class Spread:
    mean: float
    std: float | None  # The sample standard deviation, which one value does not have.
    min: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        deviation = statistics.stdev(values) if len(values) > 1 else None
        return cls(statistics.fmean(values), deviation, min(values), max(values))


@dataclasses.dataclass(frozen=True)
class Group:
    name: str
    runs: list[Run]

    @property
    def scored(self) -> list[Run]:
        return [run for run in self.runs if run.best]

    def spread(self, figure: str) -> Spread | None:
        """Of a field of `Summary`, over the runs that have been evaluated."""
        values = [value for run in self.scored if (value := getattr(run.summary(), figure)) is not None]
        return Spread.of(values) if values else None

    def to_json(self) -> dict[str, Any]:
        spreads = {figure: (spread := self.spread(figure)) and dataclasses.asdict(spread) for figure in _FIGURES}
        return {"name": self.name, "runs": [run.name for run in self.runs], "seeds": len(self.scored), **spreads}


def groups_of(runs: Sequence[Run]) -> list[Group]:
    """Group `i` holds the runs whose `group` is `i`."""
    members = [[run for run in runs if run.group == number] for number in sorted({run.group for run in runs})]
    names = [run.name for run in runs]
    return [Group(_shared_name([run.name for run in group], names), group) for group in members]


def _shared_name(names: list[str], all_names: list[str]) -> str:
    """Such as `wide,seed=*`, where that pattern matches no other run."""
    start = _common_start(names)
    end = _common_start([name[len(start) :][::-1] for name in names])[::-1]
    matching = [name for name in all_names if name.startswith(start) and name.endswith(end)]
    return f"{start}*{end}" if len(names) > 1 and (start or end) and matching == names else " + ".join(names)


def _common_start(texts: Sequence[str]) -> str:
    alike = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in alike)
