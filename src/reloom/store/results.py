"""What a run measured: metrics.jsonl, samples.json, classes.json and by_position.json."""

import dataclasses
import json
import logging
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from reloom.parallel.hosts import is_chief
from reloom.store import files, ownership

logger = logging.getLogger(__name__)

Report = dict[str, Any]
SAMPLES_FILE = "samples.json"
CLASSES_FILE = "classes.json"
POSITIONS_FILE = "by_position.json"
TIED_WITH = "val_tied_with"  # In a report: an earlier, lower loss, from which its own differs only by chance.
DECIDING = {"val_preference_accuracy": -1, "val_reward": -1, "val_kl": 1, "val_loss": 1}  # The first that a report has.
_SAMPLE_KEYS = ("context", "base", "model", "expected")  # Only a fine-tune has a base.


def own_loss(report: Mapping[str, Any]) -> float:
    """The figure that shows whether its objective works, with the sign under which lower is better."""
    return next((sign * report[name] for name, sign in DECIDING.items() if name in report), math.nan)


def ranking_loss(report: Mapping[str, Any]) -> float:
    return report.get(TIED_WITH, own_loss(report))


def best_report(reports: Iterable[Report]) -> Report:
    """The later of two that tie, as among checkpoints. It is empty if none has a score."""
    scored = [report for report in reports if math.isfinite(ranking_loss(report))]
    return min(reversed(scored), key=ranking_loss, default={})


class MetricsLog:
    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self._last_step: int | None = None  # Known once this object has left the file ending in a whole line.

    def read(self) -> list[Report]:
        """Leaves out a line that a kill or a full disk cut short."""
        reports = {}
        for line in (files.read_if_present(self.path) or b"").splitlines():
            try:
                report = json.loads(line)
                reports[int(report["step"])] = report
            except (ValueError, KeyError, TypeError):
                continue
        return [reports[step] for step in sorted(reports)]

    def append(self, report: Mapping[str, Any]) -> None:
        """Replaces an earlier report of the same step. JSON has no NaN, so figures that are not finite are left out."""
        if not is_chief():
            return
        line = {name: value for name, value in report.items() if not isinstance(value, float) or math.isfinite(value)}
        step, last_step = line["step"], self._last_step
        if last_step is None or step <= last_step or files.is_remote(self.path):
            others = [other for other in self.read() if other["step"] != step]
            self._rewrite(sorted([*others, line], key=lambda other: other["step"]))
            return
        self._last_step = None
        with open(self.path, "ab") as file:
            file.write(_encode(line))
        self._last_step = step

    def truncate_after(self, step: int) -> None:
        """Forgets the steps that a resumed run is about to take again."""
        if is_chief() and self.path.exists():
            self._rewrite([report for report in self.read() if report["step"] <= step])

    def _rewrite(self, reports: list[Report]) -> None:
        files.write_atomically(self.path, b"".join(map(_encode, reports)))
        self._last_step = reports[-1]["step"] if reports else -1


def _encode(report: Report) -> bytes:
    return (json.dumps(report) + "\n").encode()


def write_samples(folder: epath.Path, samples: list[dict[str, str]]) -> None:
    _write_own(folder, SAMPLES_FILE, samples)


def read_samples(folder: epath.Path) -> list[dict[str, str]]:
    path = _own_file(folder, SAMPLES_FILE)
    try:
        samples = json.loads(files.read_if_present(path) or b"[]")
        keys = [key for key in _SAMPLE_KEYS if key != "base" or all(key in sample for sample in samples)]
        return [{key: str(sample[key]) for key in keys} for sample in samples]
    except (ValueError, KeyError, TypeError, RecursionError, IsADirectoryError):
        logger.warning(f"{path} is not a list of samples, so it is left out.")
        return []


def write_classes(folder: epath.Path, figures: Mapping[str, Any]) -> None:
    """Those of `score_classes` on the validation data, with the `step` that gave them and its `calibration`."""
    _write_own(folder, CLASSES_FILE, figures)


def read_classes(folder: epath.Path) -> dict[str, Any] | None:
    """None too for a file that is not as the run wrote it."""
    path = _own_file(folder, CLASSES_FILE)
    content = files.read_if_present(path) if ownership.has_receipt(path) and ownership.may_write(path) else None
    return None if content is None else json.loads(content)


def _write_own(folder: epath.Path, name: str, value: Any) -> None:
    path = _own_file(folder, name)
    if not ownership.may_write(path):
        path = folder / ownership.free_name(folder, name)
    ownership.write_file(path, files.to_json(value), "-dir")


def _own_file(folder: epath.Path, name: str) -> epath.Path:
    """The one that the run wrote, which has another name if the user's own was in the way."""
    paths = [folder / other for other in files.names_in(folder) if re.fullmatch(f"(run-)*{re.escape(name)}", other)]
    own = (path for path in paths if ownership.has_receipt(path) and ownership.may_write(path))
    return next(own, folder / name)


@dataclasses.dataclass(frozen=True)
class RangeLoss:
    """Of the scored tokens at the positions from `start` up to, but not including, `end`."""

    start: int
    end: int
    tokens: int
    loss: float
    bits_per_byte: float


@dataclasses.dataclass(frozen=True)
class PositionLosses:
    step: int
    max_length: int
    ranges: list[RangeLoss]

    @classmethod
    def from_json(cls, figures: dict[str, Any]) -> "PositionLosses":
        """Also reads what `evaluate -json` prints."""
        fields = list(zip(dataclasses.fields(RangeLoss), (int, int, int, float, float), strict=True))
        ranges = [
            RangeLoss(**{field.name: kind(part[field.name]) for field, kind in fields})
            for part in figures["by_position"]
        ]
        return cls(int(figures["step"]), int(figures["max_length"]), ranges)

    def to_json(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "max_length": self.max_length,
            "by_position": list(map(dataclasses.asdict, self.ranges)),
        }


def write_positions(folder: epath.Path, losses: PositionLosses) -> None:
    """Evaluating does not depend on it: the folder may be read-only, or hold a file of the user's by that name."""
    path = folder / POSITIONS_FILE
    try:
        if not ownership.may_write(path):
            raise FileExistsError("it is not as Reloom wrote it")
        ownership.write_file(path, files.to_json(losses.to_json()), "-dir")
    except Exception as error:  # Storage clients raise their own kinds.
        cause = getattr(error, "strerror", None) or error
        logger.info(f"Did not write {path} ({cause}). `reloom report -by_position` draws the losses without it.")


def read_positions(folder: epath.Path) -> PositionLosses | None:
    path = folder / POSITIONS_FILE
    try:
        content = files.read_if_present(path)
        return None if content is None else PositionLosses.from_json(json.loads(content))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError, IsADirectoryError):
        logger.warning(f"{path} is not what `reloom evaluate -by_position` writes, so it is left out.")
        return None
