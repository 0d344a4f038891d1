"""Scores runs by position, for their report."""

import dataclasses
import logging
from collections.abc import Sequence

from reloom.data.options import DataOptions
from reloom.errors import UserError
from reloom.report.runs import Run
from reloom.store.loading import load_model
from reloom.store.positions_file import PositionLosses
from reloom.training.scoring import Request, score_model

logger = logging.getLogger(__name__)


def with_positions(runs: Sequence[Run], max_length: int | None = None) -> list[Run]:
    """A run that cannot be scored, as one with too short a position table, keeps its other curves."""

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
