"""A report's tables, as text that the terminal, the page and the picture share."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

from rich.cells import cell_len

from reloom.report.ranking import ACCURACY, BITS, KL, LOSS, MACRO_F1, Measure, Ranking, measure_of
from reloom.report.runs import HELD_OUT, Group, Run, Spread, differing_keys, groups_of

_LONGEST_VALUE = 60
_COMFORTABLE_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int  # The others hold numbers, and align right.
    pens: Sequence[int] = ()  # Of each row, where rows stand for curves.
    bold: Collection[tuple[int, int]] = ()  # Rows and columns.
    notes: Sequence[str] = ()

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


def score_tables(ranking: Ranking) -> list[Table]:
    """One for each measure, with the notes under the last, and then those of the seeds."""
    groups, measures = groups_of(ranking.runs), list(dict.fromkeys(map(measure_of, ranking.runs)))
    tables = [_scores_table(ranking, measure, is_alone=len(measures) == 1) for measure in measures]
    tables[-1] = dataclasses.replace(tables[-1], notes=ranking.notes())
    for measure in measures:
        own = [group for group in groups if measure_of(group.runs[0]) is measure]
        if any(len(group.runs) > 1 for group in own):
            tables.append(_seeds_table(ranking, own, measure))
    return tables


def setting_tables(runs: Sequence[Run]) -> list[Table]:
    groups = groups_of(runs)
    return list(filter(None, [_used_table(groups), _settings_table(runs, groups)]))


def _shown_measures(measure: Measure, runs: Sequence[Run]) -> list[Measure]:
    """The loss of another objective is not in nats per token, and depends on its settings."""
    if measure is not BITS:
        return [measure]
    summaries = [run.summary() for run in runs]
    narrower = [own for own in (MACRO_F1, KL) if any(getattr(summary, own.key) is not None for summary in summaries)]
    return [*narrower, BITS, LOSS, ACCURACY]


def _scores_table(ranking: Ranking, measure: Measure, is_alone: bool) -> Table:
    runs = [run for own in ranking.comparisons for run in own.runs if measure_of(run) is measure]
    measures = _shown_measures(measure, runs)
    header = ["Run", "Model", *(own.name for own in measures), "Best step", "Steps", "Time", "Tokens/s", "Parameters"]
    rows = [
        [
            summary.name,
            summary.model,
            *(_cell(getattr(summary, own.key), own.form) for own in measures),
            _cell(summary.best_step, ","),
            _cell(summary.steps, ","),
            duration(summary.elapsed_seconds),
            _cell(summary.tokens_per_second, ",.0f"),
            _cell(summary.parameters, ","),
        ]
        for summary in map(Run.summary, runs)
    ]
    return _ranked(Table("" if is_alone else measure.name, header, rows, 2), ranking, runs)


def _ranked(table: Table, ranking: Ranking, runs: Sequence[Run]) -> Table:
    """With the set and the rank of each row's run, where there are any. Only an outright winner is bold."""

    def place(run: Run) -> str:
        rank, is_tied = ranking.rank(run)
        return _cell(rank, "") + " (tie)" * is_tied

    columns: dict[str, Callable[[Run], str]] = {}
    if len(ranking.comparisons) > 1:
        columns["Set"] = lambda run: ranking.comparison(run).name
    if any(ranking.rank(run)[0] for run in runs):
        columns["Rank"] = place
    header = [table.header[0], *columns, *table.header[1:]]
    rows = [
        [row[0], *(cell(run) for cell in columns.values()), *row[1:]] for run, row in zip(runs, table.rows, strict=True)
    ]
    bold = [
        (row, column)
        for row, run in enumerate(runs)
        if ranking.rank(run) == (1, False)
        for column in (0, header.index(ranking.comparison(run).measure.name))
    ]
    pens = [run.group for run in runs]
    return Table(table.title, header, rows, table.text_columns + len(columns), pens, bold, table.notes)


def _seeds_table(ranking: Ranking, groups: Sequence[Group], measure: Measure) -> Table:
    shown = _shown_measures(measure, [run for group in groups for run in group.runs])
    measures = [own for own in shown if own is not ACCURACY]
    rows = [
        [
            _shortened(group.name),
            str(len(group.scored)),
            *(_mean(group.spread(own.key), own.form) for own in measures),
            _range(group.spread((ranked := ranking.comparison(group.runs[0]).measure).key), ranked.form),
            _range(group.spread("steps"), ",.0f"),
            duration(time.mean if (time := group.spread("elapsed_seconds")) else None),
        ]
        for group in groups
    ]
    header = ["Runs", "Seeds", *(own.name for own in measures), "Range", "Steps", "Mean time"]
    notes = ["Each score is the mean over the seeds ± their standard deviation. Ranges that overlap are a tie."]
    table = Table("Spread over seeds", header, rows, 1, notes=notes)
    return _ranked(table, ranking, [(group.scored or group.runs)[0] for group in groups])


def _used_table(groups: Sequence[Group]) -> Table:
    def data(names: Sequence[str], examples: int | None) -> str:
        return _shortened(", ".join(names)) + ("" if examples is None else f" ({examples:,})")

    header = ["Run", "Objective", "Started from", "Training data", "Validation data", "Vocabulary", "Max length"]
    rows = [
        [
            _shortened(group.name),
            used.objective,
            _shortened(used.init_from or "scratch"),
            data(used.train, used.train_examples),
            "the training data" if group.runs[0].is_self_scored else data(used.val or [HELD_OUT], used.val_examples),
            _cell(used.vocab_size, ","),
            _cell(used.max_length, ","),
        ]
        for group in groups
        for used in [group.runs[0].used()]
    ]
    pens, notes = [group.runs[0].group for group in groups], ["In brackets: the number of examples."]
    return Table("What each run used", header, rows, 5, pens, notes=notes)


def class_tables(run: Run) -> list[Table]:
    """Of a model that gives labels: its classes from the worst, and its commonest mistakes."""
    if not run.classes:
        return []
    classes = sorted(run.classes["by_class"].items(), key=lambda item: item[1]["f1"])
    rows = [
        [label, *(format(scores[key], ".0%") for key in ("f1", "precision", "recall")), f"{scores['support']:,}"]
        for label, scores in classes
    ]
    confusions = [[own["expected"], own["answer"], f"{own['count']:,}"] for own in run.classes["confusions"]]
    tables = [
        Table("", ["Class", "F1", "Precision", "Recall", "Examples"], rows, 1),
        Table("", ["Expected", "Taken for", "Times"], confusions, 2),
    ]
    return [table for table in tables if table.rows]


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
    notes = ["A dash marks a setting that the run does not use."] * any("-" in row[1:] for row in rows)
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


def _mean(spread: Spread | None, form: str) -> str:
    values = [spread.mean, spread.std] if spread else []
    return " ± ".join(format(value, form) for value in values if value is not None) or "-"


def _range(spread: Spread | None, form: str) -> str:
    return " to ".join(dict.fromkeys(format(end, form) for end in (spread.min, spread.max))) if spread else "-"


def _shortened(text: str) -> str:
    half = _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[: half - 1]}…{text[-half:]}"
