"""samples.json: what a finished run's model said, for `reloom report`."""

import json
import logging
import re

from etils import epath

from reloom.store import files, ownership

logger = logging.getLogger(__name__)

SAMPLES_FILE = "samples.json"
_KEYS = ("context", "base", "model", "expected")  # Only a fine-tune has a base.


def write_samples(folder: epath.Path, samples: list[dict[str, str]]) -> None:
    path = _own_file(folder) or folder / SAMPLES_FILE
    if not ownership.may_write(path, _looks_ours):
        path = folder / ownership.free_name(folder, SAMPLES_FILE)
    ownership.write_file(path, files.to_json(samples), "-dir", _looks_ours)


def read_samples(folder: epath.Path) -> list[dict[str, str]]:
    path = _own_file(folder) or folder / SAMPLES_FILE
    try:
        return _parse(files.read_if_present(path) or b"[]")
    except (ValueError, KeyError, TypeError, RecursionError, IsADirectoryError):
        logger.warning(f"{path} is not a list of samples, so it is left out.")
        return []


def _own_file(folder: epath.Path) -> epath.Path | None:
    paths = [folder / name for name in files.names_in(folder) if re.fullmatch(r"(run-)*samples\.json", name)]
    return next((path for path in paths if ownership.has_receipt(path) and ownership.may_write(path)), None)


def _parse(content: bytes) -> list[dict[str, str]]:
    samples = json.loads(content)
    keys = [key for key in _KEYS if key != "base" or all(key in sample for sample in samples)]
    return [{key: str(sample[key]) for key in keys} for sample in samples]


def _looks_ours(path: epath.Path) -> bool:
    try:
        return bool(samples := _parse(content := path.read_bytes())) and files.to_json(samples) == content
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
