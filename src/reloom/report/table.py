"""The table of size, speed and best score, as text that the terminal, the page and the picture share."""

import dataclasses
from collections.abc import Sequence

from rich.cells import cell_len

from reloom.report.runs import Run, share_a_tokenizer

TEXT_COLUMNS = 2  # The others hold numbers, and align right.
BITS_COLUMN = 7


@dataclasses.dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    winner: int | None  # The row with the fewest bits per byte, where there are several to compare.
    notes: list[str]

    def widths(self) -> list[int]:
        """Of each column, in the cells of a terminal."""
        return [max(map(cell_len, column)) for column in zip(self.header, *self.rows, strict=True)]

    def as_text(self) -> str:
        def padded(column: int, cell: str, width: int) -> str:
            room = " " * (width - cell_len(cell))
            return cell + room if column < TEXT_COLUMNS else room + cell

        widths = self.widths()
        lines = [
            "  ".join(padded(column, cell, widths[column]) for column, cell in enumerate(row))
            for row in [self.header, *self.rows]
        ]
        return "\n".join([*lines, *self.notes])


def make_table(runs: Sequence[Run]) -> Table:
    summaries = [run.summary() for run in runs]
    header = [
        "Run",
        "Model",
        "Parameters",
        "Steps",
        "Time",
        "Tokens/s",
        "Best step",
        "Bits per byte",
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
    scores = [
        (row.val_bits_per_byte, index) for index, row in enumerate(summaries) if row.val_bits_per_byte is not None
    ]
    return Table(header, rows, min(scores)[1] if len(scores) > 1 else None, _notes(runs))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _notes(runs: Sequence[Run]) -> list[str]:
    notes = []
    if not share_a_tokenizer(runs):
        notes.append("The tokenizers differ: compare bits per byte. Other figures count unlike tokens.")
    if len({run.record.kind for run in runs}) > 1:
        notes.append(
            "Runs on pairs are scored on responses alone and runs on text on every token: they do not compare."
        )
    if not all(run.best for run in runs):
        notes.append("A run without scores has not been evaluated yet.")
    return notes
