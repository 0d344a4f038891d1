"""Makes examples of JSON records: texts, pairs under known keys, and conversations."""

import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from reloom.data.examples import Example
from reloom.data.readers.columns import Columns, examples, fold, listing, recognise, select
from reloom.data.readers.input_file import InputFile
from reloom.data.readers.json_values import json_values

MAX_TURNS = 100  # In one context. Without a limit, a conversation's size would count squared.
_CONVERSATION_KEYS = ("messages", "conversation", "conversations")
_ANSWERING_ROLES = ("assistant", "gpt", "bot", "model")


class _BadRecordError(Exception):
    """Its arguments are the problem and, perhaps, the remedy."""


class RecordReader:
    def __init__(self, file: InputFile, turn_break: str) -> None:
        self._file, self._turn_break = file, turn_break
        self._wanted = file.options.column_names
        self._layout = functools.lru_cache(256)(self._find_layout)

    def read(self) -> Iterator[Example]:
        for line, value in json_values(self._file):
            for record in self._unwrapped(value):
                try:
                    yield from self._examples(line, record)
                except _BadRecordError as error:
                    self._file.bad(line, *error.args)

    def _unwrapped(self, value: Any) -> list[Any]:
        """The records of an object such as `{"data": [...]}`, else the value itself."""
        if isinstance(value, dict) and self._layout(tuple(value)) is None:
            lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
            if len(lists) == 1 and self._layout(tuple(lists[0][0])) is not None:
                return lists[0]
        return [value]

    def _examples(self, line: int, record: Any) -> Iterable[Example]:
        if isinstance(record, str) and not self._wanted:
            self._file.choose("JSON, each string a document")
            return examples(self._file, line, [], _text(record, "the record"))
        if not isinstance(record, dict):
            raise _BadRecordError("the record is not a JSON object")
        keys = tuple(record)
        layout = self._layout(keys)
        if layout is None and any("." in name for name in self._wanted):
            *contexts, text = (_text(_follow(record, name), f"'{name}'") for name in self._wanted)
            self._file.choose(f"JSON, from {' and '.join(self._wanted)}")
            return examples(self._file, line, contexts, text)
        if layout is None:
            problem = f"lack {' or '.join(self._wanted)}" if self._wanted else "name no known context and response"
            raise _BadRecordError(
                f"the keys ({listing(keys)}) {problem}", "Name them with -columns CONTEXT,RESPONSE or -columns TEXT"
            )
        if isinstance(layout, str):
            return self._conversation(line, record[layout])
        *contexts, text = (_text(record[keys[place]], f"'{keys[place]}'") for place in layout.used)
        return examples(self._file, line, contexts, text)

    def _find_layout(self, keys: tuple[str, ...]) -> Columns | str | None:
        """The keys to use, or the one that holds a conversation."""
        columns = select(self._wanted, keys) if self._wanted else recognise(keys)
        talk = next((key for key in keys if fold(key) in _CONVERSATION_KEYS), None)
        if talk and (columns == Columns((), keys.index(talk)) if self._wanted else not (columns and columns.context)):
            self._say(f"each assistant turn in '{talk}' answers the turns before it", keys, [keys.index(talk)])
            return talk
        if columns:
            self._say(columns.describe([f"'{key}'" for key in keys]), keys, columns.used)
        return columns

    def _say(self, choice: str, keys: tuple[str, ...], used: Iterable[int]) -> None:
        self._file.choose(f"JSON; {choice}")
        ignored = sorted(f"'{keys[place]}'" for place in set(range(len(keys))) - set(used))
        if ignored and self._layout.cache_info().misses <= 5:  # Records may each have keys of their own.
            self._file.choose(f"{listing(ignored)} {'are' if ignored[1:] else 'is'} ignored (-columns chooses others)")

    def _conversation(self, line: int, messages: Any) -> Iterator[Example]:
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            raise _BadRecordError("the conversation is not a list of objects with a role and content")
        spoken = [turn for turn in map(_turn, messages) if turn[1].strip()]
        answers = [index for index, (role, _) in enumerate(spoken) if role in _ANSWERING_ROLES]
        if not answers:
            raise _BadRecordError("the conversation has no assistant turn with text")
        if len(spoken) < len(messages):
            self._file.tally(line, "Conversations whose turns without text are skipped")
        if answers[-1] < len(spoken) - 1:
            self._file.tally(line, "Conversations whose unanswered last turns are skipped")
        for index in answers:
            if index > MAX_TURNS:
                self._file.tally(line, f"Contexts cut to their last {MAX_TURNS} turns")
            context = self._turn_break.join(text for _, text in spoken[max(0, index - MAX_TURNS) : index])
            yield Example(context, spoken[index][1])


def _turn(message: dict[str, Any]) -> tuple[str, str]:
    message = {key.strip().casefold(): value for key, value in message.items()}
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise _BadRecordError("a message holds something other than text")
        content = "".join(_text(part["text"], "a message") for part in content)
    return str(role).strip().casefold(), _text(content, "a message")


def _follow(value: Any, path: str) -> Any:
    """The value at a path such as `answers.text.0`."""
    for step in path.split("."):
        if isinstance(value, dict) and step in value:
            value = value[step]
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            raise _BadRecordError(f"the record has no {path}", "Check -columns")
    return value


def _text(value: Any, what: str) -> str:
    if isinstance(value, str):
        try:
            if not value.isascii():
                value.encode()
        except UnicodeEncodeError:
            raise _BadRecordError(f"{what} holds half of a surrogate pair, which is no character") from None
        return value
    if isinstance(value, list | dict):
        raise _BadRecordError(f"{what} is not text", "Point -columns at text, as in question,answers.text.0")
    return "" if value is None else json.dumps(value)
