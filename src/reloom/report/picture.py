"""The report as a PNG: the tables, which are also the legend, above the curves."""

import io
import logging
import warnings
from collections.abc import Sequence

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure, SubFigure

from reloom.report.curves import FAINT_INK, INK, RULE, STYLE, pen
from reloom.report.figure import draw_panels, size_of_panels
from reloom.report.runs import Run
from reloom.report.table import Table, make_tables

logger = logging.getLogger(__name__)

_ROW_INCHES = 0.3
_CELL_INCHES = 0.087  # About one character of the table.
_SWATCH_CELLS, _GAP_CELLS = 5, 2


def render_picture(runs: Sequence[Run]) -> bytes:
    tables, (width, height) = make_tables(runs), size_of_panels(runs)
    heights = [*(_ROW_INCHES * (len(t.rows) + len(t.notes) + bool(t.title) + 1.7) for t in tables), height]
    cells = max(_edges(table)[-1] for table in tables)
    size = max(width, cells * _CELL_INCHES), sum(heights)
    fonts = _fonts_for("".join(cell for table in tables for row in [table.header, *table.rows] for cell in row))
    with matplotlib.style.context(["default", STYLE, {"font.family": fonts}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # Said once.
        figure = Figure(figsize=size, layout="constrained")
        grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
        for index, table in enumerate(tables):
            _draw_table(figure.add_subfigure(grid[index]), table, cells)
        draw_panels(figure.add_subfigure(grid[len(tables)]), runs)
        figure.savefig(picture := io.BytesIO(), format="png", dpi=150)
    return picture.getvalue()


def _edges(table: Table) -> np.ndarray:
    return _SWATCH_CELLS + np.cumsum([0, *(width + _GAP_CELLS for width in table.widths())])


def _draw_table(figure: SubFigure, table: Table, cells: int) -> None:
    axes, edges = figure.add_axes((0.015, 0, 0.97, 1)), _edges(table)
    axes.set(xlim=(0, cells), ylim=(len(table.rows) + len(table.notes) + 0.8, -0.9 - bool(table.title)))
    axes.set_axis_off()
    axes.text(0, -0.85, table.title, size=11, weight="bold")
    for line, row in enumerate([table.header, *table.rows]):
        axes.axhline(line + 0.5, color=RULE if line else FAINT_INK, linewidth=0.8)
        for column, cell in enumerate(row):
            is_winner = table.is_bold(line - 1, column)
            across, side = (edges[column], "left") if column < table.text_columns else (edges[column + 1], "right")
            colour, weight = INK if line else FAINT_INK, "bold" if is_winner else "normal"
            axes.text(across, line + 0.15, cell, ha=side, color=colour, weight=weight)
    for index, (colour, dashes) in enumerate(map(pen, table.pens)):
        axes.plot([0.4, _SWATCH_CELLS - 1.2], [index + 1] * 2, color=colour, dashes=dashes, linewidth=2.2)
    for line, note in enumerate(table.notes, len(table.rows) + 1):
        axes.text(0, line + 0.25, note, color=FAINT_INK, size=9)


def _fonts_for(text: str) -> list[str]:
    """Matplotlib's own font, then installed ones for the scripts that it lacks."""
    fonts, missing = [], set(text)
    installed = sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name != "DejaVu Sans", font.name))
    for font in installed:
        if not missing:
            break
        if font.style != "normal" or font.name in fonts or font.name.startswith("Last Resort"):
            continue
        try:
            face = font_manager.get_font(font.fname)
        except (OSError, RuntimeError):  # Removed since Matplotlib listed it.
            continue
        if found := {character for character in missing if face.get_char_index(ord(character))}:
            fonts.append(font.name)
            missing -= found
    if missing:
        logger.warning(f"no installed font can draw {''.join(sorted(missing))!r}. Give -out a .html name to see it.")
    return fonts or ["DejaVu Sans"]
