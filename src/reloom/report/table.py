"""The tables of scores, of seeds and of settings, as text that the terminal, the page and the picture share."""

import dataclasses
from collections.abc import Sequence

from rich.cells import cell_len

from reloom.report.runs import Group, Run, Spread, differing_keys, groups_of, notes_on

_BITS = "Bits per byte"
_LONGEST_VALUE = 60
_COMFORTABLE_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int  # The others hold numbers, and align right.
    pens: Sequence[int] = ()  # Of each row, where rows stand for curves.
    winner: int | None = None  # The row with the fewest bits per byte, where there are several to compare.
    notes: Sequence[str] = ()

    def is_bold(self, row: int, column: int) -> bool:
        return row == self.winner and (column == 0 or self.header[column] == _BITS)

    def widths(self) -> list[int]:
        """Of each column, in the cells of a terminal."""
        return [max(map(cell_len, column)) for column in zip(self.header, *self.rows, strict=True)]

    def as_text(self) -> str:
        def padded(column: int, cell: str, width: int) -> str:
            room = " " * (width - cell_len(cell))
            return cell + room if column < self.text_columns else room + cell

        widths = self.widths()
        lines = [
            "  ".join(padded(column, cell, widths[column]) for column, cell in enumerate(row)).rstrip()
            for row in [self.header, *self.rows]
        ]
        return "\n".join([*filter(None, [self.title]), *lines, *self.notes])


def make_tables(runs: Sequence[Run]) -> list[Table]:
    groups = groups_of(runs)
    seeds = _seeds_table(groups) if len(groups) < len(runs) else None
    return list(filter(None, [scores_table(runs), seeds, _settings_table(runs, groups)]))


def scores_table(runs: Sequence[Run]) -> Table:
    summaries = [run.summary() for run in runs]
    header = [
        "Run",
        "Model",
        "Parameters",
        "Steps",
        "Time",
        "Tokens/s",
        "Best step",
        _BITS,
        "Loss",
        "Next-token accuracy",
    ]
    rows = [
        [
            summary.name,
            summary.model,
            _cell(summary.parameters, ","),
            _cell(summary.steps, ","),
            duration(summary.elapsed_seconds),
            _cell(summary.tokens_per_second, ",.0f"),
            _cell(summary.best_step, ","),
            _cell(summary.val_bits_per_byte, ".4f"),
            _cell(summary.val_loss, ".4f"),
            _cell(summary.val_accuracy, ".1%"),
        ]
        for summary in summaries
    ]
    winner = _lowest([None if run.leaks else row.val_bits_per_byte for run, row in zip(runs, summaries, strict=True)])
    return Table("", header, rows, 2, [run.group for run in runs], winner, notes_on(runs))


def _seeds_table(groups: Sequence[Group]) -> Table:
    bits = [group.spread("val_bits_per_byte") for group in groups]
    rows = [
        [
            _shortened(group.name),
            str(len(group.scored)),
            _range(group.spread("steps"), ",.0f"),
            duration(time.mean if (time := group.spread("elapsed_seconds")) else None),
            _mean(own),
            _range(own, ".4f"),
            _mean(group.spread("val_loss")),
        ]
        for group, own in zip(groups, bits, strict=True)
    ]
    trusted = [None if group.runs[0].leaks else own for group, own in zip(groups, bits, strict=True)]
    ranked = sorted(filter(None, trusted), key=lambda spread: spread.mean)
    notes = ["Each score is the mean over the seeds ± their standard deviation."]
    if len(ranked) > 1 and ranked[0].max >= ranked[1].min:
        notes.append("The ranges of the best two overlap, so their order may be chance.")
    header = ["Runs", "Seeds", "Steps", "Mean time", _BITS, "Range", "Loss"]
    winner = _lowest([spread.mean if spread else None for spread in trusted])
    return Table("Spread over seeds", header, rows, 1, range(len(groups)), winner, notes)


def _settings_table(runs: Sequence[Run], groups: Sequence[Group]) -> Table | None:
    """With a row for each group or, if that is too wide and this is narrower, a row for each setting."""

    def cell(group: Group, key: str) -> str:
        return _shortened(", ".join(dict.fromkeys(run.settings.get(key, "-") for run in group.runs)))

    keys = differing_keys([run.settings for run in runs])
    if not keys:
        return None
    title, header = "Settings that differ", ["Run", *keys]
    rows = [[_shortened(group.name), *(cell(group, key) for key in keys)] for group in groups]
    turned = [list(column) for column in zip(["Setting", *keys], *rows, strict=True)]
    notes = ["A dash marks a setting that the run does not read."] * any("-" in row[1:] for row in rows)
    choices = (
        Table(title, header, rows, len(header), range(len(groups)), notes=notes),
        Table(title, turned[0], turned[1:], len(turned[0]), notes=notes),
    )
    return min(choices, key=lambda table: max(_COMFORTABLE_WIDTH, sum(table.widths())))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _lowest(scores: Sequence[float | None]) -> int | None:
    known = [(score, index) for index, score in enumerate(scores) if score is not None]
    return min(known)[1] if len(known) > 1 else None


def _mean(spread: Spread | None) -> str:
    return "-" if spread is None else f"{spread.mean:.4f}" + ("" if spread.std is None else f" ± {spread.std:.4f}")


def _range(spread: Spread | None, form: str) -> str:
    return " to ".join(dict.fromkeys(format(end, form) for end in (spread.min, spread.max))) if spread else "-"


def _shortened(text: str) -> str:
    half = _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[: half - 1]}…{text[-half:]}"
