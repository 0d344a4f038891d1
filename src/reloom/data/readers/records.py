"""Makes examples of JSON records: texts, pairs under known keys, and conversations."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from reloom.data.examples import Example
from reloom.data.readers.columns import Columns, examples, fold, listing, recognise, select
from reloom.data.readers.conversations import BadRecordError, as_text, conversation, is_conversation, is_turn
from reloom.data.readers.input_file import InputFile
from reloom.data.readers.json_values import json_values

_CONVERSATION_KEYS = ("messages", "conversation", "conversations")
_NAME_THEM = "Name them with -columns CONTEXT,RESPONSE or -columns TEXT"


class RecordReader:
    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._wanted = file.options.column_names
        self._layout = functools.lru_cache(256)(self._find_layout)
        self._described: set[tuple[str, ...]] = set()

    def read(self) -> Iterator[Example]:
        for line, value in self._values():
            for record in self._unwrapped(value):
                try:
                    yield from self._examples(line, record)
                except BadRecordError as error:
                    self._file.bad(line, *error.args)

    def _values(self) -> Iterator[tuple[int, Any]]:
        values = json_values(self._file)
        for line, value in itertools.islice(values, 1):
            # Only a file's sole value can be a table. Among others, it is a record whose fields are lists.
            rows = _by_column(value) if isinstance(value, dict) and self._layout(tuple(value)) else None
            following = list(itertools.islice(values, 1)) if rows else []
            yield from [(line, rows)] if rows and not following else [(line, value), *following]
        yield from values

    def _unwrapped(self, value: Any) -> list[Any]:
        """The records of a list, or of an object such as `{"data": [...]}`, else the value itself."""
        if _are_records(value):
            return list(value)
        if isinstance(value, dict):
            layout = self._layout(tuple(value))
            if layout is None or _are_records(list(value.values())[layout.text]):
                lists = list(filter(_are_records, value.values()))
                if len(lists) == 1 and self._choose(lists[0][0]):
                    return list(lists[0])
        return [value]

    def _examples(self, line: int, record: Any) -> Iterable[Example]:
        if isinstance(record, str) and not self._wanted:
            self._file.choose("JSON, each string a document")
            return examples(self._file, line, [], as_text(record, "the record"))
        if is_conversation(record):
            self._file.choose("JSON; each assistant turn answers the turns before it")
            return conversation(self._file, line, [], record)
        if isinstance(record, list) and self._wanted:
            record = {str(place): item for place, item in enumerate(record, 1)}
        if not isinstance(record, dict):
            raise BadRecordError("the record is not a JSON object", "For rows that are lists give -columns 1,2")
        keys, layout = tuple(record), self._choose(record)
        if layout:
            names = [keys[place] for place in layout.used]
            values = [record[name] for name in names]
        elif any("." in name for name in self._wanted):
            names, values = self._wanted, [_follow(record, name) for name in self._wanted]
            self._file.choose(f"JSON, from {' and '.join(names)}")
        elif is_turn(record) and not self._wanted:
            raise BadRecordError(
                "the record is a single turn, and nothing tells where a conversation ends",
                'Write each conversation as {"messages": [...]}, give -columns TEXT to read turns as documents',
            )
        else:
            problem = f"lack {' or '.join(self._wanted)}" if self._wanted else "name no known context and response"
            raise BadRecordError(f"the keys ({listing(keys)}) {problem}", _NAME_THEM)
        has_turns = any(map(is_conversation, values))
        if layout and keys not in self._described:
            self._describe(keys, layout, has_turns)
        if has_turns:
            return conversation(self._file, line, values[:-1], values[-1])
        if not self._wanted and fold(names[-1]) in _CONVERSATION_KEYS:
            raise BadRecordError("the conversation is not a list of objects with a role and content")
        *contexts, text = (as_text(value, f"'{name}'") for name, value in zip(names, values, strict=True))
        return examples(self._file, line, contexts, text)

    def _choose(self, record: dict[str, Any]) -> Columns | None:
        """By the keys, else the one value that is a conversation."""
        layout = self._layout(tuple(record))
        if self._wanted or (layout and (layout.context or not is_turn(record))):
            return layout
        places = [place for place, value in enumerate(record.values()) if is_conversation(value)]
        return Columns((), places[0]) if len(places) == 1 else None

    def _find_layout(self, keys: tuple[str, ...]) -> Columns | None:
        if self._wanted:
            return select(self._wanted, keys)
        columns = recognise(keys)
        talk = next((place for place, key in enumerate(keys) if fold(key) in _CONVERSATION_KEYS), None)
        return columns if talk is None or (columns and columns.context) else Columns((), talk)

    def _describe(self, keys: tuple[str, ...], layout: Columns, has_turns: bool) -> None:
        names = [f"'{key}'" for key in keys]
        answering = f"each assistant turn in {names[layout.text]} answers the turns before it"
        self._file.choose(f"JSON; {answering if has_turns else layout.describe(names)}")
        ignored = sorted(name for place, name in enumerate(names) if place not in layout.used)
        if ignored and len(self._described) < 5:  # Records may each have keys of their own.
            self._file.choose(f"{listing(ignored)} {'are' if ignored[1:] else 'is'} ignored (-columns chooses others)")
        if len(self._described) < 256:
            self._described.add(keys)


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not is_conversation(value)


def _by_column(table: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of `{"question": [...], "answer": [...]}`, or of Pandas' `{"question": {"0": ...}, ...}`."""
    columns = [dict(enumerate(cells)) if isinstance(cells, list) else cells for cells in table.values()]
    if not all(isinstance(cells, dict) and cells.keys() == columns[0].keys() for cells in columns):
        return None
    if any(map(is_conversation, table.values())) or any(map(_are_records, table.values())):
        return None
    return [{name: cells[row] for name, cells in zip(table, columns, strict=True)} for row in columns[0]]


def _follow(value: Any, path: str) -> Any:
    """The value at a path such as `answers.text.0`."""
    for step in path.split("."):
        if isinstance(value, dict) and step in value:
            value = value[step]
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            raise BadRecordError(f"the record has no {path}", "Check -columns")
    return value
