"""by_position.json: what the latest `evaluate -by_position` found, for `reloom report`."""

import dataclasses
import json
import logging
from typing import Any

from etils import epath

from reloom.store import files, ownership

logger = logging.getLogger(__name__)

POSITIONS_FILE = "by_position.json"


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
