"""A report's panels: the loss against steps, time and position. The page and the picture share them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, NullLocator
from numpy.typing import ArrayLike

from reloom.report.runs import Line, Run, share_a_tokenizer

INK, FAINT_INK, RULE = "#1f2430", "#5d6675", "#e1e5eb"
STYLE = {
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,  # A dollar sign in a run's name is a dollar sign.
    "axes.axisbelow": True,
    "axes.edgecolor": "#b4bbc6",
    "axes.grid": True,
    "axes.labelcolor": FAINT_INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.12,
    "grid.color": RULE,
    "xtick.color": FAINT_INK,
    "ytick.color": FAINT_INK,
    "svg.hashsalt": "reloom",  # The same runs give the same file.
}
# Okabe and Ito's colours, which stay apart for colour-blind readers, without their yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
_DASHES: tuple[tuple[float, ...], ...] = ((), (4, 1.5), (1, 1.5), (4, 1.5, 1, 1.5))
_WIDTH_INCHES, _CURVES_INCHES, _POSITIONS_INCHES = 11.0, 6.6, 3.3
_MOST_POINTS, _MOST_MARKERS, _MOST_TICKS = 300, 30, 7
_OPENING_SHARE = 0.05


def pen(index: int) -> tuple[str, tuple[float, ...]]:
    """The colour and dashes of the lines of a run, and of its other seeds."""
    return _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]


def size_of_panels(runs: Sequence[Run]) -> tuple[float, float]:
    return _WIDTH_INCHES, _CURVES_INCHES + _POSITIONS_INCHES * any(run.positions for run in runs)


def draw_panels(figure: Figure | SubFigure, runs: Sequence[Run]) -> None:
    if not any(run.positions for run in runs):
        draw_curves(figure, runs)
        return
    grid = figure.add_gridspec(2, 1, height_ratios=[_CURVES_INCHES, _POSITIONS_INCHES])
    draw_curves(figure.add_subfigure(grid[0]), runs)
    _draw_positions(figure.add_subfigure(grid[1]), runs)


@dataclasses.dataclass(frozen=True)
class _Curve:
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray


def draw_curves(figure: Figure | SubFigure, runs: Sequence[Run]) -> None:
    in_bits = not share_a_tokenizer(runs)
    validation = [_curve(run.lines, "val_bits_per_byte" if in_bits else "val_loss") for run in runs]
    training = [_averaged(_curve(run.lines, "train_loss", _bits_per_nat(run) if in_bits else 1)) for run in runs]
    longest = max(line.get("elapsed_seconds", 0) for run in runs for line in run.lines)
    time_unit, seconds = ("hours", 3600) if longest > 10800 else ("minutes", 60) if longest > 180 else ("seconds", 1)

    grid = figure.subplots(2, 2, sharex="col", sharey="row")
    for row, curves, is_validation in zip(grid, (validation, training), (True, False), strict=True):
        for run, curve in zip(runs, curves, strict=True):
            for axes, across in zip(row, (curve.steps, curve.seconds / seconds), strict=True):
                _draw_curve(axes, across, curve, run, is_validation)
        subject = "Validation" if is_validation else "Training (bytes estimated)" if in_bits else "Training"
        for axes, against in zip(row, ("steps", "time"), strict=True):
            axes.set_title(f"{subject}, against {against}")
            axes.tick_params(labelbottom=True, labelleft=True)
            if not any(len(curve.values) for curve in curves):
                axes.text(0.5, 0.5, "Nothing to draw yet", ha="center", color=FAINT_INK, transform=axes.transAxes)
        row[0].set_ylabel("bits per byte" if in_bits else "loss, nats per token")
        _zoom_past_the_opening(row[0], curves)
    grid[1, 0].set_xlabel("steps")
    grid[1, 0].xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    grid[1, 0].xaxis.set_major_formatter("{x:,.0f}")
    grid[1, 1].set_xlabel(time_unit)
    for axes in grid[1]:
        axes.set_xlim(left=0)


def _bits_per_nat(run: Run) -> float | None:
    """Turns nats per token into bits per byte. Training counts no bytes, so this is the validation data's rate."""
    return run.best["val_bits_per_byte"] / run.best["val_loss"] if run.best.get("val_loss") else None


def _curve(lines: Sequence[Line], key: str, scale: float | None = 1) -> _Curve:
    points = [
        (line["step"], line.get("elapsed_seconds", np.nan), line[key] * scale)
        for line in lines
        if key in line and scale is not None
    ]
    return _Curve(*np.array(points, float).reshape(-1, 3).T)


def _averaged(curve: _Curve) -> _Curve:
    """Means of neighbouring points, so that a long run is a line and not a band, and its page stays small."""
    if len(curve.values) <= _MOST_POINTS:
        return curve
    parts = np.array_split(np.stack([curve.steps, curve.seconds, curve.values]), _MOST_POINTS, axis=1)
    return _Curve(*np.stack([part.mean(axis=1) for part in parts], axis=1))


def _draw_curve(axes: Axes, across: np.ndarray, curve: _Curve, run: Run, is_validation: bool) -> None:
    values, best = curve.values, curve.steps == run.best.get("step")
    _draw_line(axes, across, values, run.group, has_markers=len(values) <= (_MOST_MARKERS if is_validation else 1))
    if is_validation and best.any():
        axes.plot(across[best], values[best], "o", color=pen(run.group)[0], mfc="none", markersize=10, mew=1.4)


def _zoom_past_the_opening(axes: Axes, curves: Sequence[_Curve]) -> None:
    """The steep fall of the first steps would flatten the part in which runs differ."""
    curves = [curve for curve in curves if len(curve.values)]
    if curves:
        low = min(curve.values.min() for curve in curves)
        high = max(map(_highest_after_the_opening, curves))
        margin = 0.07 * (high - low) or 0.1
        axes.set_ylim(low - margin, high + margin)


def _highest_after_the_opening(curve: _Curve) -> float:
    """The opening may end between two reports, and a short run has few."""
    edge = _OPENING_SHARE * curve.steps[-1]
    return max(np.interp(edge, curve.steps, curve.values), *curve.values[curve.steps >= edge])


def _draw_positions(figure: SubFigure, runs: Sequence[Run]) -> None:
    """The fall of the first positions dwarfs what sets runs apart, so a second panel has their differences."""
    in_bits = not share_a_tokenizer(runs)
    drawn = [
        (run, {(part.start, part.end): part.bits_per_byte if in_bits else part.loss for part in run.positions.ranges})
        for run in runs
        if run.positions
    ]
    panels = figure.subplots(1, min(2, len(drawn)), squeeze=False, sharex=True)[0]
    first, reference = drawn[0]
    for run, losses in drawn:
        differences = {span: losses[span] - reference[span] for span in losses if span in reference}
        for axes, by_span in zip(panels, (losses, differences), strict=False):
            _draw_line(axes, [end for _, end in by_span], list(by_span.values()), run.group)
    ends = sorted({end for _, losses in drawn for _, end in losses})
    ticks = ends[::-1][:: 1 + len(ends) // (_MOST_TICKS + 1)]
    for axes, title in zip(panels, ("Loss, against position", f"Difference from {first.name}"), strict=False):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_title(title if len(title) < 50 else "Difference from the first run")
        axes.set_xlabel("tokens of context, at most")
    panels[0].set_ylabel("bits per byte" if in_bits else "loss, nats per token")


def _draw_line(axes: Axes, across: ArrayLike, values: ArrayLike, group: int, has_markers: bool = True) -> None:
    colour, dashes = pen(group)
    axes.plot(across, values, color=colour, dashes=dashes, linewidth=1.6, marker="o" * has_markers, markersize=3.5)
