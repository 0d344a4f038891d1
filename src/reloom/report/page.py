"""The report as one HTML file that runs no script and fetches nothing."""

import io
from collections.abc import Sequence
from html import escape

import matplotlib.style
from etils import epath
from matplotlib.figure import Figure

from reloom.report.curves import FAINT_INK, INK, RULE, SIZE_INCHES, STYLE, draw_curves, pen
from reloom.report.runs import Run
from reloom.report.table import BITS_COLUMN, TEXT_COLUMNS, Table, make_table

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
.runs :is(th, td):nth-child(n + {TEXT_COLUMNS + 1}) {{ text-align: right; }}
.swatch {{ margin-right: .5rem; vertical-align: middle; }}
.samples {{ table-layout: fixed; }}
.samples td {{ white-space: pre-wrap; overflow-wrap: anywhere; }}
"""
_CAPTION = (
    "Lower is better. A ring marks each run's best evaluation, which the table's scores are from. "
    "The first steps may lie above the frame."
)


def render_page(runs: Sequence[Run]) -> bytes:
    title = escape(runs[0].name) if len(runs) == 1 else f"{len(runs)} runs compared"
    samples = "".join(_samples(run, index) for index, run in enumerate(runs) if run.samples)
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
{_table(make_table(runs))}
<figure>{_curves(runs)}<figcaption>{_CAPTION}</figcaption></figure>
{samples and f"<h2>Samples</h2>{samples}"}
</body>
</html>
"""
    return page.encode(errors="replace")


def is_page(path: epath.Path) -> bool:
    with path.open("rb") as file:
        start = file.read(400)
    return start.startswith(b"<!doctype html>") and b"<title>Reloom: " in start


def _table(table: Table) -> str:
    def cell(row: int, column: int, text: str) -> str:
        content = f"<b>{escape(text)}</b>" if row == table.winner and column in (0, BITS_COLUMN) else escape(text)
        return content if column else _swatch(row) + content

    rows = [[cell(row, *item) for item in enumerate(texts)] for row, texts in enumerate(table.rows)]
    notes = "".join(f'<p class="note">{escape(note)}</p>' for note in table.notes)
    return f'<div class="runs"><table>{_rows(table.header, rows)}</table></div>{notes}'


def _samples(run: Run, index: int) -> str:
    rows = [[escape(text) for text in sample.values()] for sample in run.samples]
    header = [key.capitalize() for key in run.samples[0]]
    return f'<h3>{_swatch(index)}{escape(run.name)}</h3><table class="samples">{_rows(header, rows)}</table>'


def _rows(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = ("".join(f'<td dir="auto">{cell}</td>' for cell in row) for row in rows)
    return "".join(f"<tr>{cells}</tr>\n" for cells in [head, *body])


def _swatch(index: int) -> str:
    colour, dashes = pen(index)
    pattern = " ".join(f"{3 * length:g}" for length in dashes) or "none"
    line = f'<path d="M0 2H30" stroke="{colour}" stroke-width="3" stroke-dasharray="{pattern}"/>'
    return f'<svg class="swatch" width="30" height="4" aria-hidden="true">{line}</svg>'


def _curves(runs: Sequence[Run]) -> str:
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=SIZE_INCHES, layout="constrained")
        draw_curves(figure, runs)
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(drawing := io.StringIO(), format="svg", metadata=no_metadata)
    return '<svg role="img" aria-label="Loss against steps and time"' + drawing.getvalue().partition("<svg")[2]
