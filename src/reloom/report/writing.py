"""A report as text, as JSON, as a PNG, and as one HTML file that runs no script and fetches nothing."""

import dataclasses
import io
import logging
import os
import warnings
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import matplotlib.style
import numpy as np
from etils import epath
from matplotlib import font_manager
from matplotlib.figure import Figure, SubFigure

from reloom.errors import UserError
from reloom.report.figure import FAINT_INK, INK, RULE, STYLE, draw_panels, pen, size_of_panels
from reloom.report.runs import Run, differing_keys, groups_of, share_a_tokenizer
from reloom.report.table import Table, make_tables
from reloom.store import files, ownership

logger = logging.getLogger(__name__)

_CSS = f"""
body {{ font: 15px/1.5 system-ui, sans-serif; color: {INK}; background: #fff; max-width: 70rem; margin: 2rem auto;
        padding: 0 1rem; }}
h1 {{ font-size: 1.5rem; }}
h2 {{ font-size: 1.15rem; margin: 2rem 0 .5rem; }}
h3 {{ font-size: 1rem; margin: 1.5rem 0 .25rem; }}
table {{ border-collapse: collapse; width: 100%; }}
th, td {{ text-align: left; vertical-align: top; padding: .35rem .6rem; border-bottom: 1px solid {RULE}; }}
th {{ color: {FAINT_INK}; font-weight: normal; border-color: {FAINT_INK}; }}
figure {{ margin: 1.5rem 0; }}
figure svg {{ width: 100%; height: auto; }}
figcaption, .note {{ color: {FAINT_INK}; font-size: .9rem; }}
.runs {{ overflow-x: auto; white-space: nowrap; font-variant-numeric: tabular-nums; }}
.number {{ text-align: right; }}
.swatch {{ margin-right: .5rem; vertical-align: middle; }}
.samples {{ table-layout: fixed; }}
.samples td {{ white-space: pre-wrap; overflow-wrap: anywhere; }}
"""
_CAPTION = (
    "Lower is better. A ring marks each run's best evaluation, which the table's scores are from. "
    "The first steps may lie above the frame."
)
_ROW_INCHES = 0.3
_CELL_INCHES = 0.087  # About one character of the table.
_SWATCH_CELLS, _GAP_CELLS = 5, 2


def require_usable(out: str) -> None:
    if not out.lower().endswith((".html", ".htm", ".png")):
        raise UserError(f"-out {out} names no known kind of file. End it in .html or .png.")
    ownership.require_writable(_target(out), "-out")


def write_report(runs: Sequence[Run], out: str) -> str:
    """Returns the file's full name."""
    render = _picture if out.lower().endswith(".png") else _page
    ownership.write_file(_target(out), render(runs), "-out")
    return str(files.locate(out))


def _target(out: str) -> epath.Path:
    path = files.locate(out)
    return path if files.is_remote(path) else files.locate(os.path.realpath(path))


def as_text(runs: Sequence[Run]) -> str:
    return "\n\n".join(table.as_text() for table in make_tables(runs))


def as_json(runs: Sequence[Run]) -> dict[str, Any]:
    keys = differing_keys([run.settings for run in runs])
    rows = [
        dataclasses.asdict(run.summary())
        | {
            "settings": {key: run.settings.get(key) for key in keys},
            "by_position": run.positions and run.positions.to_json()["by_position"],
            "leaks": run.leaks,
        }
        for run in runs
    ]
    groups = [group.to_json() for group in groups_of(runs)]
    return {"same_tokenizer": share_a_tokenizer(runs), "runs": rows, "groups": groups}


def _page(runs: Sequence[Run]) -> bytes:
    title = escape(runs[0].name) if len(runs) == 1 else f"{len(runs)} runs compared"
    samples = "".join(_html_samples(run) for run in runs if run.samples)
    page = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Reloom: {title}</title>
<style>{_CSS}</style>
</head>
<body>
<h1>{title}</h1>
{"".join(map(_html_table, make_tables(runs)))}
<figure>{_svg_panels(runs)}<figcaption>{_CAPTION}</figcaption></figure>
{samples and f"<h2>Samples</h2>{samples}"}
</body>
</html>
"""
    return page.encode(errors="replace")


def _html_table(table: Table) -> str:
    def cell(row: int, column: int, text: str) -> str:
        content = f"<b>{escape(text)}</b>" if table.is_bold(row, column) else escape(text)
        return content if column or not table.pens else _swatch(table.pens[row]) + content

    rows = [[cell(row, *item) for item in enumerate(texts)] for row, texts in enumerate(table.rows)]
    notes = "".join(f'<p class="note">{escape(note)}</p>' for note in table.notes)
    title = table.title and f"<h2>{table.title}</h2>"
    return f'{title}<div class="runs"><table>{_html_rows(table.header, rows, table.text_columns)}</table></div>{notes}'


def _html_samples(run: Run) -> str:
    rows = [[escape(text) for text in sample.values()] for sample in run.samples]
    header = [key.capitalize() for key in run.samples[0]]
    title = f"<h3>{_swatch(run.group)}{escape(run.name)}</h3>"
    return f'{title}<table class="samples">{_html_rows(header, rows, len(header))}</table>'


def _html_rows(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """The cells of `rows` are HTML already."""

    def line(tag: str, cells: Iterable[str]) -> str:
        kinds = ['dir="auto"'] * text_columns + ['class="number"'] * (len(header) - text_columns)
        return "".join(f"<{tag} {kind}>{cell}</{tag}>" for kind, cell in zip(kinds, cells, strict=False))

    head, body = line("th", map(escape, header)), (line("td", row) for row in rows)
    return "".join(f"<tr>{cells}</tr>\n" for cells in [head, *body])


def _swatch(index: int) -> str:
    colour, dashes = pen(index)
    pattern = " ".join(f"{3 * length:g}" for length in dashes) or "none"
    line = f'<path d="M0 2H30" stroke="{colour}" stroke-width="3" stroke-dasharray="{pattern}"/>'
    return f'<svg class="swatch" width="30" height="4" aria-hidden="true">{line}</svg>'


def _svg_panels(runs: Sequence[Run]) -> str:
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=size_of_panels(runs), layout="constrained")
        draw_panels(figure, runs)
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(drawing := io.StringIO(), format="svg", metadata=no_metadata)
    return '<svg role="img" aria-label="Loss against steps and time"' + drawing.getvalue().partition("<svg")[2]


def _picture(runs: Sequence[Run]) -> bytes:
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
