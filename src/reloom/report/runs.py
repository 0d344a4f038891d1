"""What a report knows of its runs: their scores, how their settings differ, their spread over seeds, and caveats."""

import dataclasses
import itertools
import logging
import math
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from reloom.config.statements import diff
from reloom.data.options import DataOptions
from reloom.errors import UserError
from reloom.store.bundle import is_bundle
from reloom.store.results import PositionLosses, best_report, read_positions, read_samples
from reloom.store.run_folder import TRAINING_DATA, VALIDATION_DATA, RunFolder, RunRecord

logger = logging.getLogger(__name__)

Settings = Mapping[str, str]
SEED = "run.seed"
Line = dict[str, float]
_FIGURES = ("steps", "elapsed_seconds", "val_bits_per_byte", "val_loss", "val_accuracy")
_MOST_NAMES = 3
_CONTENTS = (TRAINING_DATA, VALIDATION_DATA)
# An older release lacks some settings. These values of them leave things as that release had them.
_OFF = ("None", "False", "()", "[]", "0", "0.0", "'auto'")


def read_settings(folder: RunFolder, record: RunRecord) -> dict[str, str]:
    """Every binding that the run read, defaults included, and the fingerprints of its data."""
    spec = folder.read_spec()
    values = {key: repr(value) for key, value in spec.settings.by_key().items()} if spec else {}
    return values | {key: record.data[key] for key in _CONTENTS if key in record.data}


def differing_keys(runs: Sequence[Settings]) -> list[str]:
    """In the order of the saved configs."""
    found = {key for one, other in itertools.combinations(runs, 2) for key in _differences(one, other)}
    return [key for key in dict.fromkeys(itertools.chain(*runs)) if key in found]


def group_numbers(runs: Sequence[Settings]) -> list[int]:
    """Runs that differ in their seed and in nothing else get one number. Numbers count up from 0."""
    groups: list[list[Settings]] = []
    numbers = []
    for run in runs:
        fits = (all(_differences(run, other) == {SEED} for other in group) for group in groups)
        numbers.append(number := next(itertools.compress(itertools.count(), fits), len(groups)))
        if number == len(groups):
            groups.append([])
        groups[number].append(run)
    return numbers


def _differences(one: Settings, other: Settings) -> set[str]:
    """Without the settings of a block or an optimizer that only one has: the setting that chose it stands for them."""
    shared = set(map(_owner, one)) & set(map(_owner, other))
    keys = set(diff(one, other))
    keys |= {key for key in one.keys() ^ other.keys() if one.get(key, other.get(key)) not in _OFF}
    keys = {key for key in keys if _owner(key) in shared or _owner(key) == "lora"}
    is_explained = any(_owner(key) in ("data", "tokenizer") or key == "run.init_from" for key in keys)
    return keys - set(_CONTENTS) if is_explained else keys


def _owner(key: str) -> str:
    return key.rpartition(".")[0]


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
        return best_report(self.lines_with("val_loss", "val_bits_per_byte"))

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
        for line in folder.read_reports()
    ]
    return [line for line in lines if "step" in line]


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


def with_positions(runs: Sequence[Run], max_length: int | None = None) -> list[Run]:
    """A run that cannot be scored, as one with too short a position table, keeps its other curves."""
    from reloom.evaluation.scoring import Request, score_model  # A plain report loads no JAX.
    from reloom.store.loading import load_model

    def scored(run: Run) -> PositionLosses | None:
        logger.info(f"Scoring {run.name} by position.")
        try:
            request = Request(run.path, max_length=max_length, by_position=True)
            return PositionLosses.from_json(score_model(load_model(run.path, "best"), request))
        except UserError as error:
            logger.warning(f"{run.name} is not scored by position: {error}")
            return None

    if max_length is not None:
        DataOptions(max_length=max_length)  # A length that no run could take is an error.
    return [dataclasses.replace(run, positions=scored(run)) for run in runs]
