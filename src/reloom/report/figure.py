"""A report's panels: the scores against steps, time and position. The page and the picture share them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from reloom.report.ranking import BITS, PREFERENCE, REWARD, Measure, measure_of
from reloom.report.runs import Line, Run, share_a_tokenizer

INK, FAINT_INK, RULE, EDGE = "#1f2430", "#5d6675", "#e1e5eb", "#b4bbc6"
STYLE = {
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,  # A dollar sign in a run's name is a dollar sign.
    "axes.axisbelow": True,
    "axes.edgecolor": EDGE,
    "axes.formatter.useoffset": False,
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
    "svg.fonttype": "none",
    "svg.hashsalt": "reloom",  # The same runs give the same file.
}
# Okabe and Ito's colours, which stay apart for colour-blind readers. Grey shows on any ground, unlike their last two.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#808080")
_DASHES: tuple[tuple[float, ...], ...] = ((), (4, 1.5), (1, 1.5), (4, 1.5, 1, 1.5))
_MOST_POINTS, _MOST_MARKERS, _MOST_TICKS = 300, 30, 5
_OPENING_SHARE = 0.05
_LEAST_SPAN = 0.2  # Of an axis, as a share of its values, so that a tie looks like one.
_LEAST_SPAN_NEAR_ZERO = 0.05
_PERCENT, _STEPS, _POSITIONS = "preference accuracy", "steps", "tokens of context, at most"


def pen(index: int) -> tuple[str, tuple[float, ...]]:
    """The colour and dashes of the lines of a run, and of its other seeds."""
    return _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]


@dataclasses.dataclass(frozen=True)
class Curve:
    run: Run
    across: np.ndarray
    values: np.ndarray
    has_markers: bool = True
    ringed: Sequence[int] = ()


@dataclasses.dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    curves: list[Curve]
    limits: tuple[float, float]


def rows_of_panels(runs: Sequence[Run]) -> list[list[Panel]]:
    """Runs that are judged by different measures never share a panel."""
    rows = []
    for measure in dict.fromkeys(map(measure_of, runs)):
        own = [run for run in runs if measure_of(run) is measure]
        rows += [_over_time(own, measure, is_validation) for is_validation in (True, False)]
    rows.append(_by_position([run for run in runs if run.positions]))
    return [row for row in rows if row]


def _over_time(runs: Sequence[Run], measure: Measure, is_validation: bool) -> list[Panel]:
    subject, prefix = ("Validation", "val") if is_validation else ("Training", "train")
    key, label, is_estimate = f"{prefix}_loss", "loss, nats per token", False
    if measure is REWARD:
        key, label = f"{prefix}_reward", "reward"
    elif measure is PREFERENCE:
        key, label = (measure.key, _PERCENT) if is_validation else (key, "each run's own loss")
    elif not share_a_tokenizer(runs):
        key, label, is_estimate = BITS.key if is_validation else key, "bits per byte", not is_validation
    points = [(run, _points(run.lines, key, _bits_per_nat(run) if is_estimate else 1)) for run in runs]
    if not (points := [(run, own if is_validation else _averaged(own)) for run, own in points if own.size]):
        return []
    longest = max(line.get("elapsed_seconds", 0) for run in runs for line in run.lines)
    time_unit, seconds = ("hours", 3600) if longest > 10800 else ("minutes", 60) if longest > 180 else ("seconds", 1)
    # The steep fall of the first steps would flatten the part in which runs differ.
    shown = [own[2] if measure is not BITS else _after_the_opening(own[0], own[2]) for _, own in points]
    limits = _limits(np.concatenate(shown + [own[2].min(keepdims=True) for _, own in points]))

    def curve(run: Run, own: np.ndarray, across: np.ndarray) -> Curve:
        best = np.flatnonzero(own[0] == run.best.get("step")).tolist() if is_validation else []
        return Curve(run, across, own[2], len(across) <= (_MOST_MARKERS if is_validation else 1), best)

    label += ", estimated" * is_estimate
    by_steps = [curve(run, own, own[0]) for run, own in points]
    by_time = [curve(run, own, own[1] / seconds) for run, own in points]
    return [
        Panel(f"{subject}, against steps", _STEPS, label, by_steps, limits),
        Panel(f"{subject}, against time", time_unit, label, by_time, limits),
    ]


def _bits_per_nat(run: Run) -> float | None:
    """Turns nats per token into bits per byte. Training counts no bytes, so this is the validation data's rate."""
    return run.best[BITS.key] / run.best["val_loss"] if run.best.get("val_loss") and BITS.key in run.best else None


def _points(lines: Sequence[Line], key: str, scale: float | None) -> np.ndarray:
    """Rows of steps, seconds and values."""
    points = [
        (line["step"], line.get("elapsed_seconds", np.nan), line[key] * scale)
        for line in lines
        if key in line and scale is not None
    ]
    return np.array(points, float).reshape(-1, 3).T


def _averaged(points: np.ndarray) -> np.ndarray:
    """Means of neighbouring points, so that a long run is a line and not a band, and its page stays small."""
    if points.shape[1] <= _MOST_POINTS:
        return points
    return np.stack([part.mean(axis=1) for part in np.array_split(points, _MOST_POINTS, axis=1)], axis=1)


def _after_the_opening(steps: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The opening may end between two reports, and a short run has few."""
    edge = _OPENING_SHARE * steps[-1]
    return np.append(values[steps >= edge], np.interp(edge, steps, values))


def _limits(values: Sequence[float] | np.ndarray, scale: float | None = None) -> tuple[float, float]:
    """`scale` is the size of the scores, where the values are differences of them."""
    low, high = float(np.min(values)), float(np.max(values))
    middle = (low + high) / 2
    span = max(1.14 * (high - low), _LEAST_SPAN * abs(middle if scale is None else scale), _LEAST_SPAN_NEAR_ZERO)
    return middle - span / 2, middle + span / 2


def _by_position(runs: Sequence[Run]) -> list[Panel]:
    """The fall of the first positions dwarfs what sets runs apart, so a second panel has their differences."""

    def curve(run: Run, by_span: dict[tuple[int, int], float]) -> Curve:
        return Curve(run, np.array([end for _, end in by_span]), np.array(list(by_span.values())))

    in_bits = not share_a_tokenizer(runs)
    drawn = [
        (run, {(part.start, part.end): part.bits_per_byte if in_bits else part.loss for part in run.positions.ranges})
        for run in runs
        if run.positions and run.positions.ranges
    ]
    if not drawn:
        return []
    label, (first, reference) = "bits per byte" if in_bits else "loss, nats per token", drawn[0]
    limits = _limits([loss for _, losses in drawn for loss in losses.values()])
    panels = [Panel("Loss, against position", _POSITIONS, label, [curve(*item) for item in drawn], limits)]
    differences = [
        curve(run, {span: losses[span] - reference[span] for span in losses if span in reference})
        for run, losses in drawn
        if run.positions_tokens == first.positions_tokens or not share_a_tokenizer([run, first])
    ]
    if len(differences) > 1:
        title = f"Difference from {first.name if len(first.name) < 20 else 'the first run'}"
        limits = _limits(np.concatenate([own.values for own in differences]), min(reference.values()))
        panels.append(Panel(title, _POSITIONS, label, differences, limits))
    return panels


def draw_panel(axes: Axes, panel: Panel) -> None:
    for curve in panel.curves:
        (colour, dashes), marker, best = pen(curve.run.group), "o" * curve.has_markers, list(curve.ringed)
        axes.plot(curve.across, curve.values, color=colour, dashes=dashes, linewidth=1.6, marker=marker, markersize=3.5)
        axes.plot(curve.across[best], curve.values[best], "o", color=colour, mfc="none", markersize=10, mew=1.4)
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label, ylim=panel.limits)
    if panel.y_label == _PERCENT:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if panel.x_label == _POSITIONS:
        ends = sorted({int(end) for curve in panel.curves for end in curve.across})
        ticks = ends[::-1][:: 1 + len(ends) // (_MOST_TICKS + 1)]
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        return
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    axes.xaxis.set_major_locator(MaxNLocator(_MOST_TICKS, integer=panel.x_label == _STEPS, steps=[1, 2, 5, 10]))
    if panel.x_label == _STEPS:
        axes.xaxis.set_major_formatter("{x:,.0f}")
