"""`reloom report`."""

import argparse
from typing import TYPE_CHECKING, Any

from reloom.cli.flags import add_json_flag, flag, print_json
from reloom.cli.terminal import printable, say
from reloom.errors import UserError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from reloom.report.runs import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="*", metavar="DIR", help="run folders (default: train)")
    flag(parser, "dir", "a run folder, as DIR", action="append", default=[])
    flag(parser, "out", "a .html or .png file (default: report.html)", default="report.html", metavar="FILE")
    flag(parser, "by_position", "first score each run by position, on its validation data", action="store_true")
    flag(parser, "max_length", "tokens in a sequence for -by_position (default: as trained)", type=int, metavar="N")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from reloom.report.runs import read_runs, with_positions
    from reloom.report.writing import require_usable, write_report

    if args.max_length is not None and not args.by_position:
        raise UserError("-max_length sets the length for -by_position. Add that, or leave it out.")
    require_usable(args.out)
    runs = read_runs([*args.folders, *args.dir] or ["train"])
    if args.by_position:
        runs = with_positions(runs, args.max_length)
    print_report(runs, write_report(runs, args.out), args.json)


def print_report(runs: "Sequence[Run]", out: str, in_json: bool, **more: Any) -> None:
    from reloom.report.writing import as_json, as_text

    if in_json:
        print_json({"out": out, **as_json(runs), **more})
    else:
        print(printable(as_text(runs)))
    say(f"Wrote {out}")
