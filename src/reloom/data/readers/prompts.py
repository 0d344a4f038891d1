"""A file's records as prompts, each beside its own cells, so that the file can be given back with the answers."""

import contextlib
import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from reloom.data.examples import Conversation, Prompt
from reloom.data.notes import Notes, progress
from reloom.data.options import DataOptions
from reloom.data.readers.containers import tables
from reloom.data.readers.files import Table, quoted
from reloom.data.readers.judges import Survey
from reloom.data.readers.reading import NO_CONTEXT, Reading
from reloom.data.readers.schemas import find, match, parted
from reloom.data.readers.values import Record, WholeFile, as_number, records_in, with_numbers
from reloom.data.sources import Source, find_sources
from reloom.errors import UserError

logger = logging.getLogger(__name__)

_ANSWER_KEY = "answer to come"
_ANSWER = "not known yet"  # A quiz takes so many words for an explanation, and so needs no option of that name.
_UNNAMED = re.compile(r"column \d+")


class Asked(NamedTuple):
    record: Record
    prompt: Prompt | None  # None if it has no text, or is a bad one that is to be skipped.


def find_file(name: str) -> Source:
    source, *others = find_sources(name, "val")
    if others:
        raise UserError(f"{name} is several files. Give one of them, such as {source.name}.")
    return source


def read_prompts(source: Source, options: DataOptions, trained: str | None = None) -> list[Asked]:
    """Every record, whatever its other keys say. `trained` names the columns that the model learnt from."""
    context = options.listed("columns")[0] if options.columns else None
    if options.format not in ("text", "lines"):
        options, context = _how_to_read(source, dataclasses.replace(options, columns=None), context, trained)
    notes, found = Notes(), list[Asked]()
    with progress("Reading", source.path.stat().st_size) as advance:
        for table in tables(source, options, notes, 0, advance):
            found += _of_text(table) if table.form == "text" else _of_records(table, context)
    notes.tallies.pop(NO_CONTEXT, None)
    for line in notes.lines([source.name]):
        logger.info(line)
    if not any(asked.prompt for asked in found):
        raise UserError(f"{source.name} has no text to answer. Give a file with records, or check -columns.")
    return found


def _how_to_read(
    source: Source, options: DataOptions, context: str | None, trained: str | None
) -> tuple[DataOptions, str | None]:
    """The options that find the file's header, and the context as -columns names it. None leaves it to a schema."""
    if context:
        return _naming(options, context), context
    if not options.format and source.suffix not in (".csv", ".tsv", ".tab"):
        with contextlib.suppress(UserError):
            if _first(source, options)[0].form == "text":
                return dataclasses.replace(options, format="lines"), None
    table, record, is_headed = _sample(source, options, trained)
    names = parted([trained, ""], tuple(record))[:-1] if trained else []
    if trained and all(find(name, [*record]) or find(name.partition(".")[0], [*record]) for name in names):
        return _naming(options, trained), trained
    texts = [key for key, value in record.items() if isinstance(value, str) and as_number(value) is None]
    if not names[1:]:
        layout = match((*record, "response"))
        if layout and layout.context and table.keys:
            return _naming(options, layout.context[0]), None
        if not record or (layout and not table.keys):
            return options, None
        if is_headed and len(texts) == 1:
            return _naming(options, texts[0]), texts[0]
        with contextlib.suppress(UserError):  # Training's guesses may find a header with unknown names.
            if not is_headed and (chosen := _first(source, options)[0].columns):
                return options, chosen[0]
    readings = {f"read {quoted([key])[0]}": table.file.flag("columns", key) for key in (texts or list(record))[:8]}
    problem = f"the model learnt from '{trained}', which is not here" if trained else "cannot tell which text to answer"
    raise table.file.refusal(1, problem, readings)


def _sample(source: Source, options: DataOptions, trained: str | None) -> tuple[Table, Record, bool]:
    """A first record, and whether its keys are names. A first row is a header if it has a known one, or is over ids."""
    table, records = _first(source, _naming(options, "1"))
    first, second = (*records, {}, {})[:2]
    if not (table.keys and all(map(_UNNAMED.fullmatch, table.keys))):
        return table, first, True
    cells = [cell.strip() for cell in first.values()]
    named = dict(zip(cells, second.values() or [""] * len(cells), strict=True))
    is_over_ids = any(as_number(cell) is None and as_number(below) is not None for cell, below in named.items())
    is_known = all(len(cell.split()) < 3 for cell in cells) and match((*cells, "response"))
    is_trained = trained and not trained[0].isdecimal() and find(parted([trained, ""], cells)[0], cells)
    return (table, named, True) if is_over_ids or is_known or is_trained else (table, first, False)


def _naming(options: DataOptions, context: str) -> DataOptions:
    return dataclasses.replace(options, columns=context.replace(",", " ") + (",1" if "+" in context else ""))


def _first(source: Source, options: DataOptions) -> tuple[Table, list[Record]]:
    for table in tables(source, options, Notes(), 0, lambda _: None):
        return table, [record for _, record in itertools.islice(_records(table), 2)]
    raise UserError(f"{source.name} has no records. Give a file with data.")


def _records(table: Table) -> Iterator[tuple[int, Record]]:
    for line, value in table.records:
        if table.keys:
            yield line, dict(zip(table.keys, value, strict=True))
            continue
        lists = [found for x in value.values() if (found := records_in(x))] if type(value) is WholeFile else []
        inner: Sequence[Any] = lists[0] if len(lists) == 1 and not match(tuple(value)) else records_in(value)
        is_talk = isinstance(value, list) and bool(inner) and "role" in inner[0]
        for record in [{"messages": value}] if is_talk else inner or [value]:
            yield line, dict(record) if isinstance(record, dict) else {"text": record}


def _of_text(table: Table) -> Iterator[Asked]:
    texts: list[str] = []
    for part in table.documents:
        texts.append(texts.pop() + part.text if part.continued else part.text)
    return (Asked({"text": text}, text) for text in texts)


def _of_records(table: Table, context: str | None) -> Iterator[Asked]:
    """Each gets a stand-in for its answer, so that training's own reader makes the prompt."""
    table.file.options = dataclasses.replace(table.file.options, columns=None)  # They have found the header.
    bare = table._replace(keys=(), columns=[context, _ANSWER_KEY] if context else ())
    reading = Reading(bare, Survey(lambda: iter(())), validates=True)
    headed = zip(table.keys, table.headings, strict=False)
    names = {
        key: name for key, name in headed if name.strip() and table.headings.count(name) == 1 and name not in table.keys
    }
    for line, record in _records(table):
        layout = None if context else match(tuple(record))
        key = _ANSWER_KEY if context else layout.response if layout and layout.context else "response"
        examples = reading.unjudged(line, record | {key: _ANSWER})
        if examples[1:]:
            table.file.bad(line, "this record holds several prompts", "Give each a record of its own")
        if not (prompt := _prompt_of(examples[0]) if len(examples) == 1 else None):
            table.file.tally(line, "Records given back with no prediction, as they have no text to answer")
        yield Asked({names.get(key, key): with_numbers(value) for key, value in record.items()}, prompt)


def _prompt_of(example: Conversation) -> Prompt | None:
    last = max(place for place, message in enumerate(example.messages) if message.scored)
    turns = tuple(message._replace(scored=False) for message in example.messages[:last])
    if not any(turn.content.strip() for turn in turns if turn.role != "system"):
        return None
    return example.texts[0] if example.is_pair else turns
