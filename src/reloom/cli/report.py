"""`reloom report`."""

import argparse
import dataclasses
import os

from reloom.cli.console import say
from reloom.cli.flags import add_json_flag, flag, print_json
from reloom.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="*", metavar="DIR", help="run folders (default: train)")
    flag(parser, "dir", "a run folder, as DIR", action="append", default=[])
    flag(parser, "out", "a .html or .png file (default: report.html)", default="report.html", metavar="FILE")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from reloom.report.page import is_page, render_page
    from reloom.report.picture import render_picture
    from reloom.report.runs import read_runs, share_a_tokenizer
    from reloom.report.table import make_table
    from reloom.store import files, ownership

    renderers = {".html": render_page, ".htm": render_page, ".png": render_picture}
    if not args.out.lower().endswith(tuple(renderers)):
        raise UserError(f"-out {args.out} names no known kind of file. End it in .html or .png.")
    out = files.locate(args.out)
    target = out if files.is_remote(out) else files.locate(os.path.realpath(out))
    ownership.require_writable(target, "-out", is_page)
    runs = read_runs([*args.folders, *args.dir] or ["train"])
    content = renderers["." + args.out.lower().rpartition(".")[2]](runs)
    ownership.write_file(target, content, "-out", is_page)
    if args.json:
        summaries = [dataclasses.asdict(run.summary()) for run in runs]
        print_json({"out": str(out), "same_tokenizer": share_a_tokenizer(runs), "runs": summaries})
    else:
        print(make_table(runs).as_text())
    say(f"Wrote {out}")
