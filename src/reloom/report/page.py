"""The report as one HTML file that runs no script and fetches nothing."""

import io
from collections.abc import Iterable, Sequence
from html import escape

import matplotlib.style
from etils import epath
from matplotlib.figure import Figure

from reloom.report.curves import FAINT_INK, INK, RULE, STYLE, pen
from reloom.report.figure import draw_panels, size_of_panels
from reloom.report.runs import Run
from reloom.report.table import Table, make_tables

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


def render_page(runs: Sequence[Run]) -> bytes:
    title = escape(runs[0].name) if len(runs) == 1 else f"{len(runs)} runs compared"
    samples = "".join(_samples(run) for run in runs if run.samples)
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
{"".join(map(_table, make_tables(runs)))}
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
        content = f"<b>{escape(text)}</b>" if table.is_bold(row, column) else escape(text)
        return content if column or not table.pens else _swatch(table.pens[row]) + content

    rows = [[cell(row, *item) for item in enumerate(texts)] for row, texts in enumerate(table.rows)]
    notes = "".join(f'<p class="note">{escape(note)}</p>' for note in table.notes)
    title = table.title and f"<h2>{table.title}</h2>"
    return f'{title}<div class="runs"><table>{_rows(table.header, rows, table.text_columns)}</table></div>{notes}'


def _samples(run: Run) -> str:
    rows = [[escape(text) for text in sample.values()] for sample in run.samples]
    header = [key.capitalize() for key in run.samples[0]]
    title = f"<h3>{_swatch(run.group)}{escape(run.name)}</h3>"
    return f'{title}<table class="samples">{_rows(header, rows, len(header))}</table>'


def _rows(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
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


def _curves(runs: Sequence[Run]) -> str:
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=size_of_panels(runs), layout="constrained")
        draw_panels(figure, runs)
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(drawing := io.StringIO(), format="svg", metadata=no_metadata)
    return '<svg role="img" aria-label="Loss against steps and time"' + drawing.getvalue().partition("<svg")[2]
