"""Chooses where a record offers several answers or questions, and says so."""

import collections
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from reloom.data.readers.file_report import FileReport
from reloom.data.readers.layout import Layout, recognise
from reloom.data.readers.names import ASKING, PHRASE, fold, listing, meaning, own_name, quoted, words
from reloom.data.readers.nesting import EXAMPLES, offer, opened, without
from reloom.data.readers.values import BadRecordError, Record, are_texts, as_number, as_text, decoded, records_in, truth

SAMPLE = 200  # Records by which the fullest of several columns is judged.
_SELECTED = ("chosen", "selected", "accepted", "isaccepted")
_CORRECT = ("correct", "iscorrect", "label")
_RANKS = ("rank", "ranking")
_MERITS = (*_SELECTED, *_CORRECT, *_RANKS, "overallscore", "score", "pmscore", "rating", "reward", "vote", "upvote")
_POINTER = re.compile("(chosen|best|preferred|winner|choice)(answer|response|completion)?(index|idx)?")


class Chooser:
    """`best` and `variants` give the records that remain, and enter the key that decided in `uses`."""

    def __init__(self, file: FileReport) -> None:
        self._file = file
        self.sample: list[Any] = []

    def best(self, line: int, record: Record, key: str, answers: list[Any], uses: dict[str, str]) -> list[Record]:
        place, merit = _best_answer(answers, record) if answers else (None, None)
        if place is None:
            self._file.tally(line, f"Questions skipped that have no {'good ' * bool(merit)}answer in '{key}'")
            return []
        if answers[1:]:
            which = f"the best by '{merit}'" if merit else "the first"
            which += " (a place, counted from 0)" * (as_number(record.get(str(merit))) is not None)
            self._file.tally(line, f"Questions with several answers in '{key}', of which {which} is learnt")
        if merit:
            is_own = isinstance(answer := answers[place], dict) and merit in answer
            uses[f"{key}.{merit}" if is_own else merit] = "label"
        if isinstance(answers[place], dict):
            return [opened(record, key, answers[place])]
        return [record | {key: as_text(answers[place], key)}]

    def variants(self, line: int, record: Record, layout: Layout, uses: dict[str, str]) -> list[Record]:
        """`Answer1` goes with `Question1`. Between two answers to one question, a key must name the winner."""
        answers = {meaning(key).variant: key for key in layout.variants}
        if any(meaning(key).variant for key in layout.context):
            self._file.choose(f"each of {listing(quoted(layout.variants))} makes a pair of its own")
            groups = [{k: v for k, v in record.items() if meaning(k).variant in ("", own)} for own in answers]
            return [group for group in groups if any(_is_filled(group[k]) for k in group if meaning(k).variant)]
        if not (judge := dict(layout.beside).get("winner")):
            remedy = f"Choose one, as with -columns {','.join([*layout.context[-1:], layout.variants[0]])}"
            raise BadRecordError(f"any of {listing(quoted(layout.variants))} could be the response", remedy)
        number = as_number(record[judge])
        if number is not None and (number < 0 or number % 1):
            problem = f"'{judge}' is {record[judge]}, which is a scale and names no answer"
            raise BadRecordError(problem, f"Choose one, as with -keep {judge}=VALUES -columns CONTEXT,RESPONSE")
        verdict = as_text(record[judge], judge) if number is None else f"{number:g}"  # Pandas writes 1 as 1.0.
        if not (winner := answers.get("".join(words(verdict)[-1:]))):
            self._file.tally(line, f"Records skipped whose '{judge}' names none of the answers")
            return []
        self._file.choose(f"preference data: only the answer that '{judge}' names is learnt")
        losers = [key for key in layout.variants if key != winner]
        self._file.account(losers, dict.fromkeys(losers, "left out"))
        uses[judge] = "label"
        return [without(record, *losers)]

    def fullest(self, record: Record, layout: Layout) -> Layout:
        """By the sample. A record in which that key is empty takes the next."""
        ranked = sorted(layout.rivals, key=lambda key: -self._sizes[key])
        others = listing(quoted(ranked[1:]))
        self._file.choose(f"the question is '{ranked[0]}', which has more text than {others} (-columns chooses)")
        question = next((key for key in ranked if _is_filled(record[key])), ranked[0])
        return layout._replace(context=tuple(question if key in ranked else key for key in layout.context))

    @functools.cached_property
    def _sizes(self) -> collections.Counter[str]:
        sizes = collections.Counter[str]()
        for path, size in (found for value in self.sample for found in _text_sizes(value)):
            sizes[path] += size
        return sizes


def listed_answers(value: Any, key: str) -> list[Any] | None:
    """The answers under a key that lists several. Texts under a singular name might be the lines of one."""
    if meaning(key).plural and type(value) is str:
        inner = decoded(value)
        if meaning(key).word == "answer" and are_texts(inner):
            return list(inner)
        first = (records_in(inner) or [inner])[0]
        if isinstance(first, dict) and "text" in first and (first is not inner or isinstance(first["text"], list)):
            return inner if isinstance(inner, list) else [inner]
    if isinstance(value, list) and (meaning(key).plural or offer(value) or not value):
        return value
    return value if "." in key and are_texts(value) and len(value) == 1 else None  # As a task's instances have it.


def parallel_question(record: Record, layout: Layout) -> str | None:
    """The key of a list of questions that has as many answers in a list beside it."""
    if are_texts(answers := record[str(layout.text)]):
        for key in layout.context:
            name = meaning(key)
            is_column = name.plural or name.scope == meaning(str(layout.text)).scope != ""
            if is_column and name.word in ASKING and are_texts(record[key]) and len(record[key]) == len(answers):
                return key
    return None


def have_own_questions(answers: list[Any]) -> bool:
    """An answer's `user` or `source` is no question, when one is asked outside it."""
    if offer(answers) != EXAMPLES:
        return False
    found = [meaning(key) for key in recognise(tuple(answers[0])).context] if records_in(answers) else []
    return not found or any(name.word in ASKING and name.fit < PHRASE for name in found)


def _is_filled(value: Any) -> bool:
    return value is not None and bool(str(value).strip())


def _best_answer(answers: Sequence[Any], record: Record) -> tuple[int | None, str | None]:
    """Its place, which is None if all are marked as bad, and the key that decided. Without one, the first."""
    for key, value in record.items():
        if _POINTER.fullmatch(own_name(key)) and type(value) is not bool and as_number(value) in range(len(answers)):
            return int(float(value)), key
    if not all(isinstance(answer, dict) for answer in answers):  # Their merits may be in a list beside them.
        lists = {key: value for key, value in record.items() if isinstance(value, list) and len(value) == len(answers)}
        answers = [{key: value[place] for key, value in lists.items()} for place in range(len(answers))]
    keys = {fold(key).removesuffix("s"): key for answer in answers for key in answer}
    for name, key in ((name, keys[name]) for name in _MERITS if name in keys):
        merits = {}
        for place, answer in enumerate(answers):
            verdict, number = truth(answer.get(key)), as_number(answer.get(key))
            if (merit := verdict if number is None else -number if name in _RANKS else number) is not None:
                merits[place] = merit
        if name in _CORRECT and merits and not any(merits.values()):
            return None, key
        if merits and (name not in _SELECTED or any(merits.values())):  # One that nobody selected may still be good.
            return max(merits, key=merits.__getitem__), key
    return 0, None


def _text_sizes(value: Any, path: str = "") -> Iterator[tuple[str, int]]:
    """The path and the length of each text, in the first records of every list."""
    value = decoded(value)
    for record in records_in(value)[:SAMPLE] or ([value] if isinstance(value, dict) else []):
        for key, item in record.items() if isinstance(record, dict) else ():
            yield from [(path + key, len(item))] if isinstance(item, str) else []
            yield from _text_sizes(item, f"{path}{key}.")
