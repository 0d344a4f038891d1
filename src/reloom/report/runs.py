"""What a report needs to know of each run."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Sequence

from reloom.errors import UserError
from reloom.report.settings import Settings, group_numbers, read_settings
from reloom.store.bundle import is_bundle
from reloom.store.positions_file import PositionLosses, read_positions
from reloom.store.run_folder import RunFolder, RunRecord
from reloom.store.samples_file import read_samples

logger = logging.getLogger(__name__)

Line = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Summary:
    """A row of the table. The last four are of the evaluation with the lowest loss, and None before the first."""

    name: str
    model: str
    parameters: int
    steps: int
    elapsed_seconds: float | None
    tokens_per_second: float | None
    best_step: int | None
    val_loss: float | None
    val_bits_per_byte: float | None
    val_accuracy: float | None


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    record: RunRecord
    lines: list[Line]
    samples: list[dict[str, str]]
    path: str
    settings: Settings
    group: int  # Shared by runs that differ in their seed alone.
    positions: PositionLosses | None

    @property
    def leaks(self) -> bool:
        return bool(self.lines_with("leaks"))

    @property
    def best(self) -> Line:
        return min(self.lines_with("val_loss", "val_bits_per_byte"), key=lambda line: line["val_loss"], default={})

    def lines_with(self, *keys: str) -> list[Line]:
        return [line for line in self.lines if all(key in line for key in keys)]

    def summary(self) -> Summary:
        speeds = [line["tokens_per_second"] for line in self.lines_with("tokens_per_second")]
        best = self.best
        return Summary(
            name=self.name,
            model=self.record.model,
            parameters=self.record.parameters,
            steps=int(self.lines[-1]["step"]),
            elapsed_seconds=self.lines[-1].get("elapsed_seconds"),
            tokens_per_second=statistics.median(speeds[1:] or speeds) if speeds else None,  # The first step is slow.
            best_step=int(best["step"]) if best else None,
            val_loss=best.get("val_loss"),
            val_bits_per_byte=best.get("val_bits_per_byte"),
            val_accuracy=best.get("val_accuracy"),
        )


def read_runs(paths: Sequence[str]) -> list[Run]:
    """Leaves out, with a warning, what holds no metrics: `runs/*` also matches configs, bundles and fresh runs."""
    folders = {str(folder.path): folder for folder in map(RunFolder, paths)}
    usable, problems = [], []
    for folder in folders.values():
        if not folder.path.exists():
            raise UserError(f"{folder.path} does not exist. Name folders that `reloom train -dir` made.")
        record = folder.read_record() if folder.path.is_dir() else None
        if record and (lines := _read_lines(folder)):
            usable.append((folder, record, lines))
        elif record:
            problems.append(f"{folder.path} has reported no step yet")
        elif folder.path.is_dir() and is_bundle(folder.path):
            problems.append(f"{folder.path} is a bundle, which keeps no curves")
        else:
            problems.append(f"{folder.path} is not a run folder")
    if not usable:
        raise UserError(f"{'; '.join(problems)}. Name folders in which `reloom train` has taken a step.")
    for problem in problems:
        logger.warning(f"{problem}, so it is left out.")
    names = short_names([str(folder.path) for folder, _, _ in usable])
    settings = [read_settings(folder, record) for folder, record, _ in usable]
    return [
        Run(name, record, lines, read_samples(folder.path), str(folder.path), own, group, read_positions(folder.path))
        for name, (folder, record, lines), own, group in zip(
            names, usable, settings, group_numbers(settings), strict=True
        )
    ]


def short_names(paths: Sequence[str]) -> list[str]:
    """The shortest ending of each path that tells it from the others."""
    parts = [path.encode(errors="replace").decode().split("/") for path in paths]

    def ending(own: list[str]) -> str:
        is_unique = (sum(other[-size:] == own[-size:] for other in parts) == 1 for size in range(1, len(own)))
        return "/".join(own[-next((size for size, unique in enumerate(is_unique, 1) if unique), len(own)) :])

    return list(map(ending, parts))


def share_a_tokenizer(runs: Sequence[Run]) -> bool:
    return len({run.record.tokenizer_fingerprint for run in runs}) == 1


def _read_lines(folder: RunFolder) -> list[Line]:
    lines = [
        {key: value for key, value in line.items() if isinstance(value, int | float) and math.isfinite(value)}
        for line in folder.metrics.read()
    ]
    return [line for line in lines if "step" in line]
