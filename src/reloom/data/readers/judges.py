"""Decides which rows are learnt. What one row cannot show is decided once, from all of a key's values."""

import collections
import contextlib
import re
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from reloom.data.folders import kind_of
from reloom.data.notes import MAX_KEYS
from reloom.data.readers import schemas
from reloom.data.readers.files import Report, listing
from reloom.data.readers.quizzes import quiz_of
from reloom.data.readers.rows import Row
from reloom.data.readers.schemas import find, is_one_of, meaning, word_of
from reloom.data.readers.turns import speaker
from reloom.data.readers.values import SIDES, VERDICTS, BadRecordError, as_number, bare, spelling, truth

MOST_VALUES = 100  # Of one key, in a survey.
_METADATA = {*schemas.ABOUT, "source", "title", "file", "path", "meta", "domain", "license", "licence", "year", "user"}
_METADATA |= {"size", "words", "page", "chapter", "section", "book", "part", "version", "dump"}


class Survey:
    """Looks over a whole file, in a pass of its own, since the file may be sorted by the key that is in doubt."""

    def __init__(self, rows: Callable[[], Iterator[Row]]) -> None:
        self.rows = rows
        self._values: dict[str, collections.Counter[str]] = {}
        self._is_complete = False

    def values(self, key: str) -> collections.Counter[str]:
        """What `_watched` gives for the key, up to a little over `MOST_VALUES` values."""
        if key not in self._values and not self._is_complete:
            found: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
            for row in self.rows():
                with contextlib.suppress(BadRecordError):
                    for name, value in _watched(row):
                        if (name in found or len(found) < MAX_KEYS) and len(found[name]) <= MOST_VALUES:
                            found[name][value] += 1
                if len(found[key]) > MOST_VALUES:
                    self._values[key] = found[key]
                    break
            else:
                self._values, self._is_complete = found, True
        return self._values.get(key, collections.Counter())

    def splits(self, key: str) -> set[str]:
        """Those that the key names. A `subset` or a `set` may as well hold topics, of which one is `testing`."""
        named = [split_of(value) for value in self.values(key) if value]
        is_split = "split" in key.casefold() or 2 * named.count(None) < len(named)
        return set(filter(None, named)) if is_split else set()


def _watched(row: Row) -> Iterator[tuple[str, str]]:
    """The keys of a row whose values over the whole file may decide how it is read, each with its value."""
    layout = row.layout
    for key in [*(key for _, key in layout.judges), *_classes(row)]:
        yield key, spelling(row.values[key])[:100]
    if layout.name == "script":
        yield layout.context[0], speaker(row.values[layout.context[0]])[:100]
    if layout.name == "quiz":
        yield from ((layout.response, way) for way in quiz_of(row.values, layout).picks)


def split_of(value: str) -> str | None:
    """'train', 'validation' or 'test', for a value of a key that names a split."""
    found = kind_of(value) if re.fullmatch(r"(train|test|val|dev|eval)[a-z]*([ _-]\w+|\d+)?", value) else None
    return "validation" if found == "eval" else found


class Judge:
    def __init__(self, file: Report, survey: Survey, validates: bool) -> None:
        self._file, self._survey, self._validates, self._kept = file, survey, validates, file.options.kept
        self._decisions: dict[tuple[Any, ...], Any] = {}

    def once(self, key: tuple[Any, ...], decide: Callable[[], Any]) -> Any:
        if key not in self._decisions:
            if len(self._decisions) > 4096:  # Records may each have keys of their own.
                self._decisions.clear()
            self._decisions[key] = decide()
        return self._decisions[key]

    def require_corpus(self, row: Row) -> None:
        file, text = self._file, row.layout.response
        for key in (key for key in _classes(row) if key not in row.uses):
            counts = self._survey.values(key)
            repeats = len(counts) < counts.total() and len(counts) <= MOST_VALUES
            if len(counts.keys() - {""}) > 1 and (repeats or is_one_of(key, f"{schemas.CLASS}|summary|translation")):
                readings = {f"learn to give '{key}' for each text": file.flag("columns", text, key)}
                readings["learn the text itself"] = file.flag("columns", text)
                file.ambiguous(row.line, "this may be a labelling task or a corpus", readings)

    def is_kept(self, row: Row) -> bool:
        """By -keep, and by the split that it names."""
        for name, allows in self._kept.items():
            if (key := find(name, tuple(row.values))) is None:
                raise BadRecordError(f"the keys ({listing(tuple(row.values))}) lack {name}", "Check -keep")
            row.uses.setdefault(key, "-keep")
            if not allows(spelling(row.values[key])):
                self._file.tally(row.line, f"Records left out by -keep {self._file.options.keep}")
                return False
        for key in (key for sort, key in row.layout.judges if sort == "split" and key not in row.uses):
            if wanted := self.once(("split", key), partial(self._split, key)):
                row.uses[key], value = "split", spelling(row.values[key])
                if (split_of(value) if value else "train") != wanted:
                    whose = f"'{key}' is {value or 'empty'}" if split_of(value) or not value else f"'{key}' is no split"
                    use = "validation" if self._validates else "training"
                    self._file.tally(row.line, f"Records left out of {use} whose {whose} (-ignore {key} keeps them)")
                    return False
        return True

    def _split(self, key: str) -> str | None:
        splits = self._survey.splits(key)
        if not self._validates:
            return "train" if splits else None
        return next((split for split in ("validation", "test") if split in splits), None)

    def is_good(self, row: Row) -> bool:
        for sort, key in row.layout.judges:
            if sort == "split" or key in row.uses or not (word := bare(row.values[key])):
                continue
            if sort == "veto":
                verdict = not truth(word) if word in ("true", "false", *SIDES) else None
            elif word in VERDICTS or sort == "status":
                verdict = None if sort == "status" and word in ("true", "false") else VERDICTS.get(word)
            else:
                is_verdict = self.once(("verdict", key), partial(self._is_verdict, row, sort, key))
                verdict = SIDES.get(word) if is_verdict else None
            if verdict is not None:
                row.uses[key] = "label"
            if verdict is False:
                remedies = f"{self._file.hint('kto')}, and -ignore {key} keeps them"
                self._file.tally(row.line, f"Answers left out because '{key}' marks them as bad ({remedies})")
                return False
        return True

    def _is_verdict(self, row: Row, sort: str, key: str) -> bool:
        """Whether a key of such values as 0, `no` or `down` marks bad answers. Stops if only the user can tell."""
        file, layout, values = self._file, row.layout, sorted(self._survey.values(key).keys() - {"", "neutral", "none"})
        numbers = [number for value in values if (number := as_number(value)) is not None]
        has_two_sides = all(truth(value) is not None for value in values)
        is_label = sort == "label"
        is_sure = word_of(layout.response) == "completion" if is_label else sort == "verdict" or not numbers
        if has_two_sides and is_sure:
            return True
        ratings = [other for own, other in layout.judges if own in ("rating", "verdict")]
        choosers = [other for other, use in row.uses.items() if use == "label"]  # Of the best of several answers.
        is_settled = (
            layout.name == "preference"
            or is_one_of(layout.response, schemas.CLASS)
            or any(row.uses.get(other) == "-keep" for other in ratings)
            or any(not schemas.judge(other) or (row.base and other.startswith(row.base)) for other in choosers)
        )
        is_comment = any(value.count(" ") > 2 for value in values)
        if len(values) < 2 or is_settled or is_comment or (is_label and not has_two_sides):
            return False
        if len(numbers) == len(values) and (len(values) > 10 or any(number % 1 for number in numbers)):
            keeps = {"the better half": f"{key}>={statistics.median_high(numbers):g}"}
        elif len(numbers) == len(values):
            high = [f"{number:g}" for number in sorted(numbers) if 2 * number > min(numbers) + max(numbers)]
            keeps = {"the highest": f"{key}={','.join(high)}"}
        else:
            keeps = {f"those with {value}": f"{key}={value}" for value in values[:6] if truth(value) is not False}
        readings = {f"learn only {which}": file.flag("keep", keep) for which, keep in keeps.items()}
        others = [other for other in ratings if other != key and as_number(row.values[other]) is not None]
        readings["learn every answer"] = file.flag("ignore", key, *others)
        file.ambiguous(row.line, f"'{key}' ({listing(values)}) may say which answers are good", readings)
        return False


def _classes(row: Row) -> list[str]:
    """The keys beside a document that may be what a model is to say of it."""
    if row.layout.name != "documents":
        return []
    keys = [
        key for key, value in row.values.items() if key != row.layout.response and not isinstance(value, list | dict)
    ]
    keys = [key for key in keys if meaning(key).scope == meaning(row.layout.response).scope]
    others = [key for key in keys if _METADATA.isdisjoint(schemas.words(key)) and schemas.judge(key) != "split"]
    named = [key for key in keys if is_one_of(key, f"{schemas.CLASS}|summary|translation")]
    return named or (others if len(others) == 1 else [])
