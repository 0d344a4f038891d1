"""The settings in which runs differ, and which runs differ in their seed alone."""

import itertools
import logging
from collections.abc import Mapping, Sequence

from reloom.config import statements
from reloom.errors import UserError
from reloom.store.run_folder import RunFolder, RunRecord

logger = logging.getLogger(__name__)

Settings = Mapping[str, str]

SEED = "run.seed"
VALIDATION_DATA = "validation data"
_CONTENTS = ("training data", VALIDATION_DATA)
# An older release lacks some settings. These values of them leave things as that release had them.
_OFF = ("None", "False", "()", "[]", "0", "0.0", "'auto'")


def read_settings(folder: RunFolder, record: RunRecord) -> dict[str, str]:
    """Every binding that the run read, defaults included, and the fingerprints of its data."""
    try:
        config = statements.parse(folder.read_config() + "\n", "its config.gin", may_include=False)
    except UserError as error:
        logger.warning(f"the settings of {folder.path} are left out: {error}")
        return {}
    contents = {key: record.identity[key] for key in _CONTENTS if key in record.identity}
    return {binding.key: repr(binding.value) for binding in config.bindings} | contents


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
    keys = {key for key in one.keys() & other.keys() if one[key] != other[key]}
    keys |= {key for key in one.keys() ^ other.keys() if one.get(key, other.get(key)) not in _OFF}
    keys = {key for key in keys if _owner(key) in shared or _owner(key) == "lora"}
    is_explained = any(_owner(key) in ("data", "tokenizer") or key == "run.init_from" for key in keys)
    return keys - set(_CONTENTS) if is_explained else keys


def _owner(key: str) -> str:
    return key.rpartition(".")[0]
