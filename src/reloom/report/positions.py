"""Draws the loss against the position in the sequence."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import NullLocator

from reloom.report.curves import pen
from reloom.report.runs import Run, share_a_tokenizer

HEIGHT_INCHES = 3.3
_MOST_TICKS = 7

Losses = dict[tuple[int, int], float]  # By the start and end of a range of positions.


def draw_positions(figure: SubFigure, runs: Sequence[Run]) -> None:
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
        _draw(panels[0], losses, run.group)
        if len(panels) > 1:
            _draw(panels[1], {span: losses[span] - reference[span] for span in losses if span in reference}, run.group)
    ends = sorted({end for _, losses in drawn for _, end in losses})
    ticks = ends[::-1][:: 1 + len(ends) // (_MOST_TICKS + 1)]
    for axes, title in zip(panels, ("Loss, against position", f"Difference from {first.name}"), strict=False):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_title(title if len(title) < 50 else "Difference from the first run")
        axes.set_xlabel("tokens of context, at most")
    panels[0].set_ylabel("bits per byte" if in_bits else "loss, nats per token")


def _draw(axes: Axes, losses: Losses, group: int) -> None:
    colour, dashes = pen(group)
    ends, values = np.array([(end, loss) for (_, end), loss in losses.items()]).reshape(-1, 2).T
    axes.plot(ends, values, color=colour, dashes=dashes, linewidth=1.6, marker="o", markersize=3.5)
