"""All of a report's panels, which the page and the picture share."""

from collections.abc import Sequence

from matplotlib.figure import Figure, SubFigure

from reloom.report.curves import SIZE_INCHES, draw_curves
from reloom.report.positions import HEIGHT_INCHES, draw_positions
from reloom.report.runs import Run


def size_of_panels(runs: Sequence[Run]) -> tuple[float, float]:
    return SIZE_INCHES[0], SIZE_INCHES[1] + HEIGHT_INCHES * any(run.positions for run in runs)


def draw_panels(figure: Figure | SubFigure, runs: Sequence[Run]) -> None:
    if not any(run.positions for run in runs):
        draw_curves(figure, runs)
        return
    grid = figure.add_gridspec(2, 1, height_ratios=[SIZE_INCHES[1], HEIGHT_INCHES])
    draw_curves(figure.add_subfigure(grid[0]), runs)
    draw_positions(figure.add_subfigure(grid[1]), runs)
