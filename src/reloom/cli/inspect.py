"""`reloom inspect`: prints the examples that files give, through the readers that training uses, and measures them."""

import argparse
import collections
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from reloom.api.flags import READING
from reloom.cli.flags import add_input_flags, add_json_flag, flag
from reloom.cli.terminal import say
from reloom.data.examples import Conversation, Document, Example, Message, characters, continues
from reloom.data.notes import IGNORED, Notes, counted
from reloom.errors import UserError

if TYPE_CHECKING:
    from reloom.data.corpus import Corpus
    from reloom.data.measures import SequenceFormat
    from reloom.data.templates import Template

_OPENING = '{"examples": ['
# JSON allows these raw, but some tools would end a line at them.
_LINE_BREAKS = {0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"}


def key_lines(notes: Notes) -> list[str]:
    """A table of each key, its use, and in how many records or turns. The ignored keys come last."""
    rows = [
        (path if path.isprintable() else ascii(path), use, f"{count:,}")
        for path, counts in notes.keys.items()
        for use, count in counts.items()
    ]
    if not rows:
        return []
    rows = [("Key", "Use", "Count"), *sorted(rows, key=lambda row: row[1] == IGNORED)]
    paths, uses, counts = (min(max(map(len, column)), 60) for column in zip(*rows, strict=True))
    return [f"  {path:<{paths}}  {use:<{uses}}  {count:>{counts}}" for path, use, count in rows]


def shown_message(message: Message) -> dict[str, Any]:
    fields = {name: value for name, value in message.fields.items() if name != "content"}
    return {"role": message.role, "content": message.content, "scored": message.scored, **fields}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="files, folders, globs, URLs, hf:ID or tfds:NAME")
    flag(parser, "limit", "stop after this many examples", type=int, metavar="N")
    flag(parser, "messages", "print each conversation whole, with its roles", action="store_true")
    flag(parser, "dir", "print the text as this model sees it, with the scored parts marked", metavar="MODEL")
    flag(parser, "system", "with -dir, the system turn of examples that have none (default: its own)", metavar="TEXT")
    flag(parser, "max_length", "with -dir, count what sequences of this length would cut", type=int, metavar="N")
    flag(parser, "val", "count how much of this validation data the files hold too", nargs="+", metavar="SOURCE")
    flag(parser, "summary", "print no examples, only the notes and the measures", action="store_true")
    add_input_flags(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from reloom.data.corpus import find_parts
    from reloom.data.measures import Measures, measure
    from reloom.data.options import DataOptions
    from reloom.data.sources import Locations

    if args.limit is not None and args.limit < 0:
        raise UserError(f"-limit must be 0 or more, not {args.limit}.")
    if args.system is not None and args.dir is None:
        raise UserError("-system shows only in a model's template. Give -dir too, or leave it out.")
    if args.max_length is not None and args.dir is None:
        raise UserError("-max_length counts a model's tokens. Give -dir too, or leave it out.")
    if args.summary and args.limit is not None:
        raise UserError("-summary prints no examples, and measures them all. Leave out -limit.")
    reading = {name: getattr(args, name) for name in (*(entry.name for entry in READING), "system", "max_length")}
    given = {name: value for name, value in reading.items() if value is not None}
    data = DataOptions(args.files, args.val, **given)
    [part], val_parts = find_parts(data, Locations())
    corpus, val, notes = part.corpus, val_parts[0].corpus if val_parts else part.validation, Notes()
    model = None if args.dir is None else _sequence_format(args.dir, args.system, args.max_length)
    template = model.template if model else None
    shown = _Shown(args.limit, args.json)
    if args.summary:
        examples = corpus.read(notes) if model else _noting_losses(corpus.read(notes), notes)
        measures = measure(map(shown.count, examples), corpus, val, model, notes)
    else:
        shown.print(_records(corpus, notes, template, args.messages), template)
        unsaid = Notes()
        is_wanted = not shown.stopped or args.val or args.max_length  # Otherwise -limit asks for a quick look.
        measures = (
            measure(corpus.read(unsaid, "Measuring"), corpus, val, model, unsaid) if is_wanted else Measures({}, [])
        )
    lines, counts = notes.lines(corpus.names), shown.counts
    if args.json:
        summary: dict[str, Any] = (
            {"conversations": counts["conversation"]} if args.messages or model or args.summary else {}
        )
        summary |= {"pairs": counts["pair"], "documents": counts["document"], "characters": shown.characters}
        summary |= {"complete": not shown.stopped, **measures.figures, "notes": lines, "keys": notes.keys}
        sys.stdout.write(f"{'' if shown.is_open else _OPENING}], {json.dumps(summary)[1:]}\n")
    sys.stdout.flush()
    for line in [*lines, *key_lines(notes)]:
        say(line)
    kinds = [counted(counts[kind], kind) for kind in ("conversation", "pair", "document") if counts[kind]]
    ending = "; stopped at -limit" + ", so the rest is unchecked. -summary measures it all" * (not measures.lines)
    say(f"{' and '.join(kinds) or 'No examples'}, {counted(shown.characters, 'character')}{ending * shown.stopped}.")
    for line in measures.lines:
        say(line)


class _Shown:
    """Counts examples, and prints them."""

    def __init__(self, limit: int | None, as_json: bool) -> None:
        self._limit, self._as_json = limit, as_json
        self.counts: collections.Counter[str] = collections.Counter()
        self.characters, self.stopped, self.is_open = 0, False, False

    def count(self, example: Example) -> Example:
        kind = "document" if isinstance(example, Document) else "pair" if example.is_pair else "conversation"
        self.counts[kind] += not continues(example)
        self.characters += characters(example)
        return example

    def print(self, records: Iterator[tuple[Example, dict[str, Any] | None]], template: "Template | None") -> None:
        """A document arrives in parts and is printed as it comes, so it may be larger than memory."""
        write, closing = sys.stdout.write, ""
        opening, between, end = (_OPENING, ", ", "") if self._as_json else ("", "", "\n")
        try:
            for example, record in records:
                if not continues(example):
                    self.stopped = self.counts.total() == self._limit
                    if self.stopped:
                        break
                    write(closing + between if self.is_open else opening)
                    start, closing = _document_ends(template) if record is None else (_dumps(record), "")
                    closing, self.is_open = closing + end, True
                    write(start)
                if isinstance(example, Document):
                    write(_dumps(example.text)[1:-1])
                self.count(example)
        finally:
            write(closing)


def _sequence_format(directory: str, system: str | None, max_length: int | None) -> "SequenceFormat":
    """With the length that the run trains at, or else that a fine-tune of the model would."""
    from reloom.data.measures import SequenceFormat
    from reloom.formats.importing import read_source
    from reloom.store.run_folder import RunFolder

    folder = RunFolder(directory)
    if (template := folder.read_template()) and (spec := folder.read_spec()):
        config, length = spec.model, max_length or spec.data.max_length
    else:
        from reloom.training.finetuning import default_max_length

        source = read_source(directory)
        template, config = source.template, source.model_config
        length = max_length or default_max_length(source.settings)
    return SequenceFormat(template.with_system(system), length, bool(config and config.encoder))


def _records(
    corpus: "Corpus", notes: Notes, template: "Template | None", with_messages: bool
) -> Iterator[tuple[Example, dict[str, Any] | None]]:
    """Each example with what to print for it, which is None for a part of a document."""
    from reloom.data.templates.plain import text_pairs

    bare = template.with_system("") if template else None  # An adapted example has its system turn already.
    marked: list[tuple[Example, dict[str, Any]]] = []

    def mark(example: Example) -> None:
        assert bare and isinstance(example, Conversation)
        spans = bare.spans(bare.encode(example.messages))
        text = "".join(f"⟦{span}⟧" if scored else span for span, scored in spans)
        marked.append((example, {"text": text} | (_messages(example) if with_messages else {})))

    for read in corpus.read(notes):
        if isinstance(read, Document):
            yield read, None
        elif template:
            corpus.adapt(read, template, notes, mark)
            yield from marked
            marked.clear()
        elif with_messages:
            yield read, _messages(read)
        else:
            for pair in [read] if read.is_pair else text_pairs(read, notes):
                yield pair, {"context": pair.texts[0], "response": pair.texts[1]}


def _noting_losses(examples: Iterator[Example], notes: Notes) -> Iterator[Example]:
    """Notes what printing the examples would, such as their tools."""
    from reloom.data.templates.plain import text_pairs

    for example in examples:
        if isinstance(example, Conversation) and any(message.extra for message in example.given or ()):
            collections.deque(text_pairs(example, notes), 0)
        yield example


def _messages(example: Conversation) -> dict[str, Any]:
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
