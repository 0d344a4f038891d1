"""`reloom inspect`: prints the examples that files give, through the readers that training uses."""

import argparse
import collections
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from reloom.api.flags import READING
from reloom.cli.accounting import key_lines, shown_message
from reloom.cli.console import say
from reloom.cli.flags import add_input_flags, add_json_flag, flag
from reloom.data.examples import Conversation, Document, Example, Pair, characters, continues
from reloom.data.notes import Notes, counted
from reloom.errors import UserError

if TYPE_CHECKING:
    from reloom.data.corpus import Corpus
    from reloom.data.template import Template

# JSON allows these raw, but some tools would end a line at them.
_LINE_BREAKS = {0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="files, folders, globs, URLs or tfds:NAME[:SPLIT]")
    flag(parser, "limit", "stop after this many examples", type=int, metavar="N")
    flag(parser, "messages", "print each conversation whole, with its roles", action="store_true")
    flag(parser, "dir", "print the text as this model sees it, with the scored parts marked", metavar="MODEL")
    flag(parser, "system", "with -dir, the system turn of examples that have none (default: its own)", metavar="TEXT")
    add_input_flags(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from reloom.data.corpus import Corpus
    from reloom.data.options import DataOptions

    if args.limit is not None and args.limit < 0:
        raise UserError(f"-limit must be 0 or more, not {args.limit}.")
    if args.system is not None and args.dir is None:
        raise UserError("-system shows only in a model's template. Give -dir too, or leave it out.")
    reading = {entry.name: getattr(args, entry.name) for entry in READING if getattr(args, entry.name) is not None}
    corpus, notes = Corpus(args.files, DataOptions(**reading, system=args.system)), Notes()
    template = None if args.dir is None else _template(args.dir).with_system(args.system)
    # A document arrives in parts and is printed as it comes, so it may be larger than memory.
    write, between = sys.stdout.write, ", " if args.json else ""
    opening, closing = '{"examples": [' if args.json else "", ""
    counts: collections.Counter[type] = collections.Counter()
    size, stopped = 0, False
    try:
        for example, record in _records(corpus, notes, template, args.messages):
            if not continues(example):
                if stopped := counts.total() == args.limit:
                    break
                write(closing + between if counts else opening)
                counts[type(example)] += 1
                start, closing = _document_ends(template) if record is None else (_dumps(record), "")
                closing += "" if args.json else "\n"
                write(start)
            if isinstance(example, Document):
                write(_dumps(example.text)[1:-1])
            size += characters(example)
    finally:
        write(closing)
    lines = notes.lines(corpus.names)
    if args.json:
        summary = {"conversations": counts[Conversation]} if args.messages or template else {}
        summary |= {"pairs": counts[Pair], "documents": counts[Document], "characters": size, "complete": not stopped}
        write(f"{'' if counts else opening}], {json.dumps({**summary, 'notes': lines, 'keys': notes.keys})[1:]}\n")
    sys.stdout.flush()
    for line in [*lines, *key_lines(notes)]:
        say(line)
    kinds = [counted(counts[kind], kind.__name__.lower()) for kind in (Conversation, Pair, Document) if counts[kind]]
    ending = "; stopped at -limit, so the rest is unchecked" if stopped else ""
    say(f"{' and '.join(kinds) or 'No examples'}, {counted(size, 'character')}{ending}.")


def _template(directory: str) -> "Template":
    from reloom.convert.importing import read_source
    from reloom.store.run_folder import RunFolder

    return RunFolder(directory).read_template() or read_source(directory).template


def _records(
    corpus: "Corpus", notes: Notes, template: "Template | None", with_messages: bool
) -> Iterator[tuple[Example, dict[str, Any] | None]]:
    """Each example with what to print for it, which is None for a part of a document."""
    from reloom.data.templates.plain import joined_pairs, turn_break
    from reloom.data.templates.sandbox import TemplateError

    bare = template.with_system("") if template else None  # An adapted example has its system turn already.
    for read in corpus.read(notes):
        if isinstance(read, Document):
            yield read, None
        elif template and bare:
            for example in template.adapt(read, notes):
                assert not isinstance(example, Document)
                try:
                    spans = bare.spans(bare.encode(example.messages))
                except TemplateError as error:
                    corpus.reject(notes, example.place, error)
                    continue
                text = "".join(f"⟦{span}⟧" if scored else span for span, scored in spans)
                yield example, {"text": text} | (_messages(example) if with_messages else {})
        elif with_messages:
            yield read, _messages(read)
        else:
            for pair in [read] if isinstance(read, Pair) else joined_pairs(read, turn_break(None), notes):
                yield pair, {"context": pair.context, "response": pair.response}


def _messages(example: Conversation | Pair) -> dict[str, Any]:
    return {"messages": list(map(shown_message, example.messages))}


def _document_ends(template: "Template | None") -> tuple[str, str]:
    """What is printed before a document's text, and after it."""
    if template is None:
        return '{"text": "', '"}'
    _, start, _, end = template.tokenizer.special
    return _dumps({"text": f"{template.spelt([start])}⟦"})[:-2], _dumps(f"{template.spelt([end])}⟧")[1:] + "}"


def _dumps(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isascii() else text.translate(_LINE_BREAKS)
