"""`reloom predict`."""

import argparse

from reloom.api.flags import READING
from reloom.cli import flags
from reloom.cli.flags import flag
from reloom.cli.terminal import say

_READING = ("format", "encoding", "skip_bad_lines")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a table, a file of records, or a text with one prompt a line")
    flag(parser, "out", "the .csv or .jsonl file to write", required=True, metavar="OUT")
    flags.add_model_flags(parser)
    flag(parser, "columns", "the column to answer, or several joined by + (default: as in training)", metavar="CONTEXT")
    flags.add_flags(parser, [entry for entry in READING if entry.name in _READING])
    flags.add_constraint_flags(parser)
    flag(parser, "max_tokens", "the most tokens in an answer (default: 512)", type=int, metavar="N")
    flags.add_number_flags(parser)
    flags.add_max_length_flag(parser)
    flags.add_system_flag(parser)
    flags.add_json_flag(parser)
    parser.set_defaults(devices=1)


def run(args: argparse.Namespace) -> None:
    from reloom.data.notes import counted
    from reloom.data.options import DataOptions
    from reloom.data.readers.prompts import find_file, read_prompts
    from reloom.evaluation.predictions import predict, require_output, write_predictions

    settings = flags.read_constraints(args) | ({} if args.max_tokens is None else {"max_tokens": args.max_tokens})
    options = DataOptions(**{name: x for name in (*_READING, "columns") if (x := getattr(args, name)) is not None})
    source = find_file(args.file)
    out = require_output(args.out, source.path)
    loaded = flags.load_flagged_model(args).loaded
    rows = read_prompts(source, options, loaded.template.columns)
    predictions = predict(loaded, [row.prompt for row in rows if row.prompt], **settings)
    write_predictions(out, rows, predictions, source)
    say(f"Wrote {counted(len(rows), 'record')} to {out}.")
    if args.json:
        flags.print_json({"out": str(out), "records": len(rows), "predictions": len(predictions)})
