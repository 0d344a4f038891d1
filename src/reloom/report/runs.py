"""What a report knows of its runs: what each used, its scores, how their settings differ, and their seeds."""

import dataclasses
import functools
import itertools
import logging
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from reloom import resources
from reloom.config.spec import LENGTHS, RunSpec
from reloom.config.statements import diff
from reloom.data.corpus import data_sources
from reloom.data.options import DataOptions
from reloom.data.sources import Locations
from reloom.errors import UserError
from reloom.store.bundle import is_bundle
from reloom.store.results import PositionLosses, best_report, read_classes, read_positions, read_samples
from reloom.store.run_folder import TRAINING_DATA, VALIDATION_DATA, RunFolder, RunRecord

logger = logging.getLogger(__name__)

Settings = Mapping[str, str]
SEED = "run.seed"
Line = dict[str, float]
HELD_OUT = "held out"
_SCORES = ("val_loss", "val_bits_per_byte", "val_accuracy", "val_kl", "val_preference_accuracy", "val_reward")
_FIGURES = ("steps", "elapsed_seconds", *_SCORES, "macro_f1")
_CONTENTS = (TRAINING_DATA, VALIDATION_DATA)
# An older release lacks some settings. These values of them leave things as that release had them.
_OFF = ("None", "False", "()", "[]", "0", "0.0", "'auto'", "'sft'")


def _given(spec: RunSpec | None, record: RunRecord) -> dict[str, str]:
    """Every binding that the run read, defaults included, and the fingerprints of its data and its judge."""
    values = {key: repr(value) for key, value in spec.settings.by_key().items()} if spec else {}
    return values | {key: record.data[key] for key in _CONTENTS if key in record.data} | {"judge": repr(record.judge)}


def _in_force(spec: RunSpec | None, record: RunRecord) -> dict[str, Any]:
    """The bindings with what came of them, and without those that another overrode."""
    if spec is None:
        return {}
    values = {key: value for key, value in spec.settings.by_key().items() if key != "data.guess"}
    train, val = data_sources(spec.data, Locations(spec.directory))
    values |= {"data.train": _file_names(train), "data.val": _file_names(val) if val else HELD_OUT}
    if vocabulary := _counts(record.data.get("tokenizer")):
        values["tokenizer.vocab_size"] = vocabulary[0]
    if record.validation_text and "run.precision" in values:  # Earlier releases recorded neither.
        values["run.precision"] = record.precision
    unused = [key for key in LENGTHS if values.get(key) is not None][1:] + ["data.holdout"] * bool(val)
    if any(values.get(key) for key in ("run.init_from", "run.teacher", "tokenizer.model")):
        unused += ["tokenizer.kind", "tokenizer.seed"]
    is_unset = {key for key, value in values.items() if value is None and _owner(key) in ("data", "tokenizer", "sizes")}
    return {key: value for key, value in values.items() if key not in unused and key not in is_unset}


def _file_names(sources: str | Sequence[str]) -> list[str]:
    names = [sources] if isinstance(sources, str) else sources
    return [name.removeprefix(f"{resources.ROOT}/") for name in names]


def _counts(description: str | None) -> list[int]:
    """From a fact of `RunRecord.data`, such as "1,024 examples, 9,000 tokens (...)"."""
    counts = re.findall(r"([\d,]+) (?:pieces|examples|tokens)", description or "")
    return [int(count.replace(",", "")) for count in counts]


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
    """A row of the table. The scores are of the best step, and None where the run has no such score."""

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
    val_kl: float | None
    val_preference_accuracy: float | None
    val_reward: float | None
    macro_f1: float | None


@dataclasses.dataclass(frozen=True)
class Used:
    """What a run trained with, whatever its settings asked for."""

    objective: str
    init_from: str | None
    vocab_size: int | None
    max_length: int | None
    train: list[str]
    train_examples: int | None
    val: list[str]  # Empty if it is a part of `train`.
    val_examples: int | None


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    name: str
    path: str
    record: RunRecord
    spec: RunSpec | None
    lines: list[Line]
    group: int  # Shared by runs that differ in their seed alone.
    samples: list[dict[str, str]]
    positions: PositionLosses | None
    classes: dict[str, Any] | None

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        return _in_force(self.spec, self.record)

    @property
    def settings(self) -> Settings:
        shown = {key: value if value is HELD_OUT else repr(value) for key, value in self.values.items()}
        return shown | {key: self.record.data[key] for key in _CONTENTS if key in self.record.data}

    @property
    def objective(self) -> str:
        return self.values.get("run.objective", "sft")

    @property
    def leaks(self) -> bool:
        return bool(self.lines_with("leaks"))

    @property
    def validation(self) -> str | None:
        return self.record.data.get(VALIDATION_DATA)

    @property
    def validation_size(self) -> list[int]:
        """In examples and in tokens."""
        return _counts(self.validation) or [0, 0]

    @property
    def validation_limits(self) -> tuple[int, int]:
        return self.values.get("run.eval_rows", 0), self.values.get("data.max_length", 0)

    @property
    def validates_on_training_data(self) -> bool:
        return self.validation == self.record.data.get(TRAINING_DATA)

    @property
    def is_self_scored(self) -> bool:
        """Whether it had no other data to be scored on than its own, and the user named none."""
        return self.validates_on_training_data and self.values.get("data.val") is HELD_OUT

    @property
    def positions_tokens(self) -> int | None:
        return sum(part.tokens for part in self.positions.ranges) if self.positions else None

    @functools.cached_property
    def best(self) -> Line:
        return best_report(self.lines)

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
            macro_f1=self.classes["macro_f1"] if self.classes and self.classes["step"] == best.get("step") else None,
            **{key: best.get(key) for key in _SCORES},
        )

    def used(self) -> Used:
        values, val = self.values, self.values.get("data.val", HELD_OUT)
        return Used(
            objective=self.objective,
            init_from=values.get("run.init_from"),
            vocab_size=next(iter(_counts(self.record.data.get("tokenizer"))), None),
            max_length=values.get("data.max_length"),
            train=values.get("data.train", []),
            train_examples=next(iter(_counts(self.record.data.get(TRAINING_DATA))), None),
            val=[] if val is HELD_OUT else val,
            val_examples=0 if self.is_self_scored else self.validation_size[0] or None,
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
            usable.append((folder, record, folder.read_spec(), lines))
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
    names = short_names([str(folder.path) for folder, *_ in usable])
    groups = group_numbers([_given(spec, record) for _, record, spec, _ in usable])
    return [
        Run(name, str(folder.path), record, spec, lines, group, *_results(folder))
        for name, (folder, record, spec, lines), group in zip(names, usable, groups, strict=True)
    ]


def _results(folder: RunFolder) -> tuple[list[dict[str, str]], PositionLosses | None, dict[str, Any] | None]:
    return read_samples(folder.path), read_positions(folder.path), read_classes(folder.path)


def short_names(paths: Sequence[str]) -> list[str]:
    """The shortest ending of each path that tells it from the others."""
    parts = [path.encode(errors="replace").decode().split("/") for path in paths]

    def ending(own: list[str]) -> str:
        is_unique = (sum(other[-size:] == own[-size:] for other in parts) == 1 for size in range(1, len(own)))
        return "/".join(own[-next((size for size, unique in enumerate(is_unique, 1) if unique), len(own)) :])

    return list(map(ending, parts))


def share_a_tokenizer(runs: Sequence[Run]) -> bool:
    return len({run.record.tokenizer_fingerprint for run in runs}) <= 1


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
