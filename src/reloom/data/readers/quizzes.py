"""A quiz's options, lettered in one way, and the one that its answer means."""

import re
import string
from typing import Any, NamedTuple

from reloom.data.readers.schemas import Layout, fold, own_name
from reloom.data.readers.values import BadRecordError, Record, are_texts, as_text, spelling, transposed, truth

_LABEL = re.compile(r"\s*[(\[]?([A-Za-z]|\d\d?)\s?(?:[)\]:：、）]|[.．](?!\d)| - )\s*")
_INLINE = re.compile(r"(?:^|[\s,;]+)\(?[A-Ja-j] ?[).:] ?")
_NAMED = re.compile(r"(?:(?:option|choice|answer|op)s?[ _]?)?[(\[]?([a-z]|\d\d?)[)\].:]?")
_TEXT_KEYS, _LABEL_KEYS = ("text", "content", "value", "option", "choice", "answer"), ("label", "key", "letter", "id")


class Quiz(NamedTuple):
    options: list[str]
    picks: dict[str, tuple[int, ...]]  # The options that the answer means, under each way to read it that fits.

    def letters(self, places: Any) -> list[str]:
        return [string.ascii_uppercase[i] if len(self.options) <= 26 else str(i + 1) for i in places]

    def asked(self, question: str) -> str:
        if re.search(r"(?s)\bA[.):].*\bB[.):]", question[-4000:]) and all(text in question for text in self.options):
            return question
        letters = self.letters(range(len(self.options)))
        return "\n".join([question.rstrip(), *map("{}. {}".format, letters, self.options)])


def as_options(value: str | Record) -> Any:
    """A list of the options in a text or an object, or else the value itself."""
    if isinstance(value, dict):
        columns = {fold(key): cells for key, cells in value.items() if are_texts(cells)}
        if "text" in columns:
            return transposed(columns) or columns["text"]
        labels = [_NAMED.fullmatch(key.casefold()) for key in value]
        if not all(labels):
            return value
        return [{"label": found[1], "text": text} for found, text in zip(labels, value.values(), strict=True) if found]
    ways = [_INLINE.split(value)[1:] if _INLINE.match(value) else [], *map(value.split, "\n|;,")]
    return next(([part.strip() for part in parts if part.strip()] for parts in ways if len(parts) > 1), value)


def quiz_of(values: Record, layout: Layout) -> Quiz:
    key, *more = layout.needs or [layout.response]
    listed = values[key]
    if more:
        listed = [{"label": re.findall(r"\d+$|.$", own_name(name))[0], "text": values[name]} for name in layout.needs]
    items = [_option(item, key) for item in (as_options(listed) if isinstance(listed, dict) else listed)]
    items = [item for item in items if item[1].strip()]
    labels, texts = [label for label, _, _ in items], [text for _, text, _ in items]
    found = [mark for text in texts if (mark := _LABEL.match(text))]
    written = [mark[1].casefold() for mark in found]
    if len(found) == len(texts) and written in ([*string.ascii_lowercase[: len(texts)]], _counted(len(texts), 1)):
        labels, texts = written, [mark.string[mark.end() :] for mark in found]
    if not layout.needs:
        marked = tuple(place for place, (_, _, is_right) in enumerate(items) if is_right)
        if not marked:
            raise BadRecordError(f"no key says which of '{key}' is right", "Name the answer with -columns")
        return Quiz(texts, {"label": marked})
    answer = values[layout.response]
    said = [spelling(item) for item in (answer if isinstance(answer, list) else [answer])]
    names = [(mark := _NAMED.fullmatch(text) or _LABEL.match(text)) and mark[1] for text in said]
    if re.fullmatch(r"[A-J]([,; ]*[A-J])+", str(answer).strip()) and said[0] not in map(spelling, texts):
        names = re.findall("[a-j]", said[0])
    is_explained = any(len(text) > max(map(len, texts), default=0) + 8 for text in said)
    ways: dict[str, tuple[list[str], list[Any]]] = {
        "label": (labels, names),
        "letter": ([*string.ascii_lowercase[: len(texts)]], names),
        "text": (list(map(spelling, texts)), said),
        "0": (_counted(len(texts), 0), said),
        "1": (_counted(len(texts), 1), said),
    }
    picks = {way: tuple(map(own.index, got)) for way, (own, got) in ways.items() if all(g and g in own for g in got)}
    return Quiz(texts, {} if is_explained else picks)


def _option(item: Any, key: str) -> tuple[str, str, bool]:
    """Its label, its text, and whether it is marked as right."""
    if isinstance(item, list) and len(item) == 2:
        item = {"label": item[0], "text": item[1]}
    if not isinstance(item, dict):
        return "", as_text(item, key), False
    fields = {fold(name): value for name, value in item.items()}
    text = next((fields[name] for name in _TEXT_KEYS if name in fields), item)
    label = next((spelling(fields[name]) for name in _LABEL_KEYS if name in fields), "")
    return label, as_text(text, key), any(truth(fields.get(name)) for name in ("correct", "iscorrect", "isanswer"))


def _counted(count: int, first: int) -> list[str]:
    return [str(first + place) for place in range(count)]
