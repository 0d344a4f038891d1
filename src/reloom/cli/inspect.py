"""`reloom inspect`: prints the examples that files give, through the readers that training uses."""

import argparse
import json
import sys

from reloom.cli.console import say
from reloom.cli.flags import add_input_flags, add_json_flag, flag
from reloom.errors import UserError

# JSON allows these raw, but some tools would end a line at them.
_LINE_BREAKS = {0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="files, folders, globs, URLs or tfds:NAME[:SPLIT]")
    flag(parser, "limit", "stop after this many examples", type=int, metavar="N")
    add_input_flags(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from reloom.data.corpus import Corpus
    from reloom.data.framing import turn_break
    from reloom.data.notes import Notes, counted
    from reloom.data.options import DataOptions

    if args.limit is not None and args.limit < 0:
        raise UserError(f"-limit must be 0 or more, not {args.limit}.")
    options = DataOptions(
        format=args.format, columns=args.columns, encoding=args.encoding, skip_bad_lines=bool(args.skip_bad_lines)
    )
    corpus, notes = Corpus(args.files, options, turn_break(None)), Notes()
    # A document arrives in parts and is printed as it comes, so it may be larger than memory.
    write, between = sys.stdout.write, ", " if args.json else ""
    opening = '{"examples": [' if args.json else ""
    closing = '"}' if args.json else '"}\n'
    pairs = documents = characters = 0
    stopped = False
    try:
        for context, text, continued in corpus.read(notes):
            if not continued:
                if stopped := pairs + documents == args.limit:
                    break
                write(closing + between if pairs + documents else opening)
                write('{"text": "' if context is None else f'{{"context": "{_escape(context)}", "response": "')
                pairs, documents = pairs + (context is not None), documents + (context is None)
            write(_escape(text))
            characters += len(text) + len(context or "")
    finally:
        if pairs + documents:
            write(closing)
    lines = notes.lines(corpus.names)
    if args.json:
        summary = {"pairs": pairs, "documents": documents, "characters": characters, "complete": not stopped}
        write(f"{'' if pairs + documents else opening}], {json.dumps({**summary, 'notes': lines})[1:]}\n")
    sys.stdout.flush()
    for line in lines:
        say(line)
    kinds = [counted(count, noun) for count, noun in ((pairs, "pair"), (documents, "document")) if count]
    ending = "; stopped at -limit, so the rest is unchecked" if stopped else ""
    say(f"{' and '.join(kinds) or 'No examples'}, {counted(characters, 'character')}{ending}.")


def _escape(text: str) -> str:
    escaped = json.dumps(text, ensure_ascii=False)[1:-1]
    return escaped if escaped.isascii() else escaped.translate(_LINE_BREAKS)
