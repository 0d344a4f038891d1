"""A report as text, as JSON, as a PNG, and as one HTML file that runs no script and fetches nothing."""

import dataclasses
import io
import logging
import math
import os
import warnings
from collections.abc import Sequence
from html import escape
from typing import Any

import matplotlib.style
import numpy as np
from etils import epath
from matplotlib import font_manager
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from reloom.errors import UserError
from reloom.report.figure import EDGE, FAINT_INK, INK, RULE, STYLE, Panel, draw_panel, pen, rows_of_panels
from reloom.report.ranking import Ranking
from reloom.report.runs import Run, differing_keys, groups_of, share_a_tokenizer
from reloom.report.table import Table, class_tables, score_tables, setting_tables
from reloom.store import files, ownership

logger = logging.getLogger(__name__)

_COLOUR_NAMES = {INK: "--ink", FAINT_INK: "--faint", RULE: "--rule", EDGE: "--edge"}
_CSS = f"""
:root {{ color-scheme: light dark; --page: #fff; {"; ".join(f"{name}: {own}" for own, name in _COLOUR_NAMES.items())} }}
@media screen and (prefers-color-scheme: dark) {{
  :root {{ --page: #15181d; --ink: #e6eaef; --faint: #9ca7b5; --rule: #2e353f; --edge: #4b5563; }}
}}
body {{ font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page); max-width: 70rem;
        margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }}
h1 {{ font-size: 1.5rem; }}
h2 {{ font-size: 1.15rem; margin: 2rem 0 .5rem; }}
h3 {{ font-size: 1rem; margin: 1.5rem 0 .25rem; }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }}
th, td {{ text-align: left; vertical-align: top; padding: .35rem .6rem; border-bottom: 1px solid var(--rule); }}
th {{ color: var(--faint); font-weight: normal; border-color: var(--faint); vertical-align: bottom; }}
th, .wide td {{ overflow-wrap: normal; }}
.scrolls {{ overflow-x: auto; }}
.narrow {{ max-width: 44rem; margin-bottom: 1rem; }}
.verdict {{ font-size: 1.05rem; }}
.note {{ color: var(--faint); font-size: .9rem; margin: .5rem 0; }}
.number {{ text-align: right; }}
td.number, .wide td:not(.long) {{ white-space: nowrap; }}
.wide td.long:not(.number) {{ min-width: 10rem; overflow-wrap: anywhere; }}
.swatch {{ margin-right: .5rem; vertical-align: middle; }}
.samples {{ table-layout: fixed; }}
.samples td {{ white-space: pre-wrap; }}
.panels {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 1.5rem 2rem; }}
figure {{ margin: 0; }}
figure > svg {{ width: 100%; max-width: 30rem; height: auto; }}
figcaption {{ display: flex; flex-wrap: wrap; gap: 0 1.2rem; font-size: .9rem; }}
@media (max-width: 56rem) {{
  th, td {{ padding-inline: .25rem; font-size: .9rem; }}
  :is(.wide, .samples) thead {{ display: none; }}
  :is(.wide, .samples) tr {{ display: grid; padding: .5rem 0; border-top: 1px solid var(--rule); }}
  .wide tr {{ grid-template-columns: repeat(auto-fill, minmax(6.5rem, 1fr)); }}
  :is(.wide, .samples) td {{ border: 0; padding-block: .15rem; text-align: start; overflow-wrap: anywhere; }}
  .wide td:is(:first-child, .long) {{ grid-column: 1 / -1; }}
  .wide td:is(.number, :not(.long)) {{ white-space: normal; }}
  .wide td:first-child {{ font-size: 1rem; }}
  .wide td + td::before, .samples td::before {{
    content: attr(data-label); display: block; color: var(--faint); font-size: .8rem;
  }}
}}
"""
_CAPTION = "A ring marks each run's best step, which its scores are from. The first steps may lie above the frame."
_LONG_CELL = 13  # Characters, from which it gets a line of its own on a phone.
_PAGE_PANEL_INCHES = 4.2, 2.9  # Its text is still legible at the width of a phone.
_WIDTH_INCHES, _PANEL_INCHES, _LEGEND_COLUMNS = 11.0, 3.3, 3
_ROW_INCHES = 0.3
_CELL_INCHES = 0.087  # About one character of the table.
_SWATCH_CELLS, _GAP_CELLS, _NOTE_CELLS = 5, 2, 0.78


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
    ranking = Ranking(runs)
    tables = [table.as_text() for table in score_tables(ranking) + setting_tables(runs)]
    return "\n\n".join(filter(None, [*tables, "\n".join(ranking.verdicts())]))


def as_json(runs: Sequence[Run]) -> dict[str, Any]:
    ranking, keys = Ranking(runs), differing_keys([run.settings for run in runs])
    rows = [
        dataclasses.asdict(run.summary())
        | {
            "set": ranking.comparison(run).name,
            "rank": ranking.rank(run)[0],
            "ranked_by": ranking.comparison(run).measure.key,
            "used": dataclasses.asdict(run.used()),
            "settings": {key: run.settings.get(key) for key in keys},
            "by_position": run.positions and run.positions.to_json()["by_position"],
            "leaks": run.leaks,
        }
        for run in runs
    ]
    groups = [group.to_json() for group in groups_of(runs)]
    return {"same_tokenizer": share_a_tokenizer(runs), "runs": rows, "groups": groups}


def _legend(ranking: Ranking, panel: Panel) -> dict[int, str]:
    """The name of each pen that the panel uses."""
    drawn, has_sets = {curve.run.group for curve in panel.curves}, len(ranking.comparisons) > 1
    return {
        first.group: group.name + f" (set {ranking.comparison(first).name})" * has_sets
        for group in groups_of(ranking.runs)
        if (first := group.runs[0]).group in drawn
    }


def _page(runs: Sequence[Run]) -> bytes:
    ranking, title = Ranking(runs), escape(runs[0].name) if len(runs) == 1 else f"{len(runs)} runs"
    caption = _CAPTION + " Curves of different sets do not compare." * (len(ranking.comparisons) > 1)
    verdicts = "".join(f'<p class="verdict">{escape(verdict)}</p>' for verdict in ranking.verdicts())
    panels = "".join(_html_panel(ranking, panel) for row in rows_of_panels(runs) for panel in row)
    classes = "".join(_html_classes(run) for run in runs if run.classes)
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
{verdicts}
{"".join(map(_html_table, score_tables(ranking)))}
{panels and f'<h2>Curves</h2><p class="note">{caption}</p><div class="panels">{panels}</div>'}
{"".join(map(_html_table, setting_tables(runs)))}
{classes and f"<h2>Classes</h2>{classes}"}
{samples and f"<h2>Samples</h2>{samples}"}
</body>
</html>
"""
    return page.encode(errors="replace")


def _html_table(table: Table, kind: str = "") -> str:
    """On a phone, each row of a wide table becomes a card, in which a cell shows its own heading."""

    def classes(column: int, text: str) -> str:
        is_long = max(len(text), len(table.header[column]) - 7) >= _LONG_CELL
        return " ".join(["number"] * (column >= table.text_columns) + ["long"] * is_long)

    def cell(row: int, column: int, text: str) -> str:
        content = f"<b>{escape(text)}</b>" if (row, column) in table.bold else escape(text)
        swatch = _swatch(table.pens[row]) if table.pens and not column else ""
        label = escape(table.header[column])
        return f'<td class="{classes(column, text)}" data-label="{label}" dir="auto">{swatch}{content}</td>'

    head = "".join(f'<th class="{classes(*item)}">{escape(item[1])}</th>' for item in enumerate(table.header))
    rows = ("".join(cell(row, *item) for item in enumerate(texts)) for row, texts in enumerate(table.rows))
    body = "".join(f"<tr>{cells}</tr>\n" for cells in rows)
    notes = "".join(f'<p class="note">{escape(note)}</p>' for note in table.notes)
    grid = f'<table class="{kind or "wide"}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'{table.title and f"<h2>{table.title}</h2>"}<div class="scrolls">{grid}</div>{notes}'


def _html_classes(run: Run) -> str:
    tables = "".join(_html_table(table, "narrow") for table in class_tables(run))
    return f"<h3>{_swatch(run.group)}{escape(run.name)}</h3>{tables}"


def _html_samples(run: Run) -> str:
    header, rows = [key.capitalize() for key in run.samples[0]], [list(sample.values()) for sample in run.samples]
    table = _html_table(Table("", header, rows, len(header)), "samples")
    return f"<h3>{_swatch(run.group)}{escape(run.name)}</h3>{table}"


def _swatch(index: int) -> str:
    colour, dashes = pen(index)
    pattern = " ".join(f"{3 * length:g}" for length in dashes) or "none"
    line = f'<path d="M0 2H30" stroke="{colour}" stroke-width="3" stroke-dasharray="{pattern}"/>'
    return f'<svg class="swatch" width="30" height="4" aria-hidden="true">{line}</svg>'


def _html_panel(ranking: Ranking, panel: Panel) -> str:
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, in its own fonts.
        figure = Figure(figsize=_PAGE_PANEL_INCHES)
        draw_panel(figure.add_axes((0.17, 0.16, 0.79, 0.74)), panel)
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(drawing := io.StringIO(), format="svg", metadata=no_metadata, transparent=True)
    svg = drawing.getvalue().partition("<svg")[2]
    for colour, name in _COLOUR_NAMES.items():
        svg = svg.replace(f": {colour}", f": var({name})")
    legend = "".join(f"<span>{_swatch(index)}{escape(name)}</span>" for index, name in _legend(ranking, panel).items())
    return f'<figure><svg role="img" aria-label="{escape(panel.title)}"{svg}<figcaption>{legend}</figcaption></figure>'


def _picture(runs: Sequence[Run]) -> bytes:
    ranking = Ranking(runs)
    (first, *others), rows = score_tables(ranking) + setting_tables(runs), rows_of_panels(runs)
    tables = [dataclasses.replace(first, notes=[*ranking.verdicts(), *first.notes]), *others]
    legends = [_legend(ranking, row[0]) for row in rows]
    heights = [_ROW_INCHES * (len(t.rows) + len(t.notes) + bool(t.title) + 1.7) for t in tables]
    heights += [_PANEL_INCHES + _ROW_INCHES * math.ceil(len(legend) / _LEGEND_COLUMNS) for legend in legends]
    cells = max(max(_edges(table)[-1], *(_NOTE_CELLS * len(note) for note in ["", *table.notes])) for table in tables)
    size = max(_WIDTH_INCHES, cells * _CELL_INCHES), sum(heights)
    fonts = _fonts_for("".join(cell for table in tables for row in [table.header, *table.rows] for cell in row))
    with matplotlib.style.context(["default", STYLE, {"font.family": fonts}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # Said once.
        figure = Figure(figsize=size, layout="constrained")
        grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
        for index, table in enumerate(tables):
            _draw_table(figure.add_subfigure(grid[index]), table, cells)
        for index, (row, legend) in enumerate(zip(rows, legends, strict=True), len(tables)):
            _draw_row(figure.add_subfigure(grid[index]), row, legend)
        figure.savefig(picture := io.BytesIO(), format="png", dpi=150)
    return picture.getvalue()


def _draw_row(figure: SubFigure, panels: Sequence[Panel], legend: dict[int, str]) -> None:
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw_panel(axes, panel)
    lines = [Line2D([], [], color=colour, dashes=dashes, linewidth=2.2) for colour, dashes in map(pen, legend)]
    figure.legend(lines, legend.values(), loc="outside lower center", ncols=_LEGEND_COLUMNS, frameon=False)


def _edges(table: Table) -> np.ndarray:
    return _SWATCH_CELLS + np.cumsum([0, *(width + _GAP_CELLS for width in table.widths())])


def _draw_table(figure: SubFigure, table: Table, cells: float) -> None:
    axes, edges = figure.add_axes((0.015, 0, 0.97, 1)), _edges(table)
    axes.set(xlim=(0, cells), ylim=(len(table.rows) + len(table.notes) + 0.8, -0.9 - bool(table.title)))
    axes.set_axis_off()
    axes.text(0, -0.85, table.title, size=11, weight="bold")
    for line, row in enumerate([table.header, *table.rows]):
        axes.axhline(line + 0.5, color=RULE if line else FAINT_INK, linewidth=0.8)
        for column, cell in enumerate(row):
            is_winner = (line - 1, column) in table.bold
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
