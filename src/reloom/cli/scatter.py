"""`reloom scatter`."""

import argparse
import json
from pathlib import Path

from reloom.api.flags import READING
from reloom.atomic import staged_file
from reloom.checks import require_whole
from reloom.cli.flags import add_input_flags, flag, read_text
from reloom.cli.terminal import say
from reloom.data.examples import Document
from reloom.data.notes import Notes, counted
from reloom.data.options import DataOptions
from reloom.data.scattering import scattered, sentences
from reloom.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="pairs: some facts and then a question, and its answer"
    )
    flag(parser, "filler", "any long text", required=True, metavar="FILE")
    flag(parser, "out", "the JSON Lines file to write", required=True, metavar="FILE")
    flag(parser, "count", "how many questions to write (default: 30000)", type=int, default=30_000, metavar="N")
    flag(parser, "seed", "decides the filler and the places (default: 0)", type=int, default=0, metavar="N")
    add_input_flags(parser)


def run(args: argparse.Namespace) -> None:
    require_whole("-count", args.count, least=1)
    out = Path(args.out)
    if out.exists():
        raise UserError(f"-out {out} exists. Delete it, or choose another name.")
    if not out.parent.is_dir():
        raise UserError(f"-out {out} is in a folder that does not exist. Make it, or choose another name.")
    examples, filler = _examples(args), sentences(read_text("-filler", args.filler, "Give a long text"))
    with staged_file(out) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in scattered(examples, filler, args.count, args.seed))
    sources = f"{counted(len(examples), 'pair')} and {counted(len(filler), 'sentence')} of filler"
    say(f"Wrote {counted(args.count, 'question')} to {out}, from {sources}.")


def _examples(args: argparse.Namespace) -> list[tuple[str, str]]:
    from reloom.data.corpus import find_parts
    from reloom.data.sources import Locations

    given = {entry.name: value for entry in READING if (value := getattr(args, entry.name)) is not None}
    [part], _ = find_parts(DataOptions(args.files, **given), Locations())
    examples, notes = list[tuple[str, str]](), Notes()
    for example in part.corpus.read(notes):
        turns = [] if isinstance(example, Document) else example.messages
        if [turn.role for turn in turns] != ["user", "assistant"] or len(sentences(turns[0].content)) < 2:
            raise UserError(
                f"example {len(examples) + 1:,} is not facts and a question, with one answer. Write each as a line "
                "such as 'Ann went to the mill. Where is Ann?<TAB>mill', with a full stop after each fact."
            )
        examples.append((turns[0].content, turns[1].content))
    for line in notes.lines(part.corpus.names):
        say(line)
    if not examples:
        raise UserError("the files hold no examples. Check them with reloom inspect.")
    return examples
