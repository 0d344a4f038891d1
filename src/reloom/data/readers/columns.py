"""Which columns of a table, or keys of a record, hold the context and the response."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from reloom.data.examples import Example, Pair, document
from reloom.data.readers.input_file import InputFile

# In order of preference.
_CONTEXT = ("instruction", "prompt", "question", "query", "q", "질문", "context", "input")
_ORIGIN = ("user", "human", "source")  # A context, or only who wrote it and where.
_RESPONSE = ("response", "completion", "answer", "output", "a", "reply", "target", "assistant", "bot", "답변")
_TEXT = ("text", "content", "document")
_OPPOSITE_ORIGIN = ("target", "assistant", "bot")
_ABOUT_A_COLUMN = {"id", "no", "number", "index", "count", "length", "score", "type", "date", "time", "url"}


class Columns(NamedTuple):
    context: tuple[int, ...]  # Several are joined by a blank line; none means plain text.
    text: int

    @property
    def used(self) -> tuple[int, ...]:
        return (*self.context, self.text)

    def describe(self, names: Sequence[str]) -> str:
        if not self.context:
            return f"text from {names[self.text]}"
        return f"context from {' and '.join(names[i] for i in self.context)}, response from {names[self.text]}"


def fold(name: str) -> str:
    """A name without its case, padding and punctuation."""
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def is_known_name(name: str) -> bool:
    return len(fold(name)) > 1 and fold(name) in (*_CONTEXT, *_ORIGIN, *_RESPONSE)


def recognise(names: Sequence[str], loosely: bool = False) -> Columns | None:
    """`loosely` also takes a known word within a short name, such as `User question`."""
    exact: dict[str, int] = {}
    singular: dict[str, int] = {}
    for place, name in enumerate(names):
        if len(name) < 50 and not name.rstrip().endswith(("?", "!", ".")):
            words = fold(name).split()
            is_phrase = loosely and len(words) <= 3 and _ABOUT_A_COLUMN.isdisjoint(words)
            known = [word for word in words if len(word) > 1] if is_phrase else []
            for word in known or [" ".join(words)]:
                exact.setdefault(word, place)
                singular.setdefault(word.removesuffix("s") if len(word) > 2 else word, place)
    places = singular | exact

    def first(candidates: Iterable[str], other: int | None = None) -> str | None:
        return next((name for name in candidates if name in places and places[name] != other), None)

    response = first(_RESPONSE)
    others = (*_ORIGIN, *_TEXT) if response in _OPPOSITE_ORIGIN else (*_TEXT, *_ORIGIN)
    if response and (context := first((*_CONTEXT, *others), places[response])):
        # An instruction comes before what it works on, and a passage before the question about it.
        parts = [context, "input", "context"] if context == "instruction" else ["context", context, "input"]
        chosen = dict.fromkeys(places[part] for part in parts if part in places and places[part] != places[response])
        return Columns(tuple(chosen), places[response])
    text = None if loosely else first(_TEXT)
    return Columns((), places[text]) if text else None


def select(wanted: Sequence[str], names: Sequence[str]) -> Columns | None:
    """The columns that -columns asks for: by name, else by number from 1."""
    folded, places = [fold(name) for name in names], []
    for name in wanted:
        if name in names:
            places.append(names.index(name))
        elif name.isdecimal() and 1 <= int(name) <= len(names):
            places.append(int(name) - 1)
        elif fold(name) and fold(name) in folded:
            places.append(folded.index(fold(name)))
        else:
            return None
    return Columns(tuple(places[:-1]), places[-1])


def examples(file: InputFile, line: int, contexts: Sequence[str], text: str) -> Iterator[Example] | Sequence[Example]:
    """What one row gives, from the values of its chosen columns."""
    if not contexts:
        if text.strip():
            return document([text])
        file.tally(line, "Empty texts skipped")
        return ()
    if not text or text.isspace():
        file.bad(line, "the response is empty")
        return ()
    context = contexts[0] if len(contexts) == 1 else "\n\n".join(filter(str.strip, contexts))
    if not context:
        file.tally(line, "Pairs kept that have no context")
    return (Pair(context, text, (file.number, line)),)


def listing(names: Sequence[str]) -> str:
    shown = ", ".join(name if len(name) <= 40 else f"{name[:40]}..." for name in names[:12])
    return shown + (", ..." if names[12:] else "")
