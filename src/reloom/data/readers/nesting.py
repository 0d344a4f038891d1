"""Records within records. Opening a key gives one record for each inside it, which inherits the other keys."""

from collections.abc import Iterator, Sequence
from typing import Any

from reloom.data.readers import names
from reloom.data.readers.layout import recognise
from reloom.data.readers.names import fold, is_named, listing, meaning, quoted
from reloom.data.readers.threads import script_keys, tree_nodes
from reloom.data.readers.turns import is_turn
from reloom.data.readers.values import BadRecordError, Record, as_number, decoded, records_in, truth

NOTHING, TEXTS, ANSWERS, EXAMPLES = range(4)  # What a value offers: answers still need a context from outside.
_SELECTED = ("chosen", "selected", "accepted", "isaccepted")
_CORRECT = ("correct", "iscorrect", "label")
_MERITS = (*_SELECTED, *_CORRECT, "rank", "overallscore", "score", "pmscore", "rating", "reward", "vote", "upvote")


def opened(record: Record, key: str, inner: Any) -> Record:
    if not isinstance(inner, dict):
        raise BadRecordError(f"'{key}' holds something that is not a JSON object")
    return {f"{key}.{name}": value for name, value in inner.items()} | without(record, key)


def without(record: Record, *keys: str) -> Record:
    return {key: value for key, value in record.items() if key not in keys}


def is_conversation(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(is_turn, value[:10]))
    return isinstance(value, dict) and bool(tree_nodes(value))


def offer(value: Any) -> int:
    """The best that lies in a value, at any depth. A list is judged by its first few records."""
    value = decoded(value)
    if is_conversation(value):
        return EXAMPLES
    best = NOTHING
    for record in _samples(value):
        layout = recognise(tuple(record))
        if layout.context or layout.rejected or script_keys(tuple(record)):
            return EXAMPLES
        answers = any(meaning(key).word in names.RESPONSE and meaning(key).fit < names.PHRASE for key in record)
        best = max(best, ANSWERS if answers else TEXTS if layout.text else NOTHING, *map(offer, record.values()))
    return best


def richest(record: Record, keys: Sequence[str], least: int) -> str | None:
    """The key that offers the most, if that is at least `least`."""
    offers = {key: offer(record[key]) for key in keys}
    best = max([least, *offers.values()])
    found = [key for key in keys if offers[key] == best]
    return _only([key for key in found if fold(key) == "instances"] or found)  # The others are then demonstrations.


def toward(record: Record, keys: Sequence[str], name: str) -> tuple[str, bool] | None:
    """The key to open on the way to a name that a flag gives, and whether the next step is a place in a list."""
    steps = name.split(".")
    for count in reversed(range(1, len(steps))):
        for key in keys:
            if is_named(key, ".".join(steps[:count])) and isinstance(decoded(record[key]), list | dict):
                return key, steps[count].isdecimal()
    holder = _only([key for key in keys if _holds(record[key], steps[0])])
    return None if holder is None else (holder, False)


def best_answer(answers: Sequence[Any], record: Record) -> tuple[int | None, str | None]:
    """Its place, which is None if all are marked as bad, and the key that decided. Without one, the first."""
    if not all(isinstance(answer, dict) for answer in answers):  # Their merits may be in a list beside them.
        lists = {key: value for key, value in record.items() if isinstance(value, list) and len(value) == len(answers)}
        answers = [{key: value[place] for key, value in lists.items()} for place in range(len(answers))]
    keys = {fold(key).removesuffix("s"): key for key in answers[0]}
    for name, key in ((name, keys[name]) for name in _MERITS if name in keys):
        merits = {}
        for place, answer in enumerate(answers):
            verdict, number = truth(answer.get(key)), as_number(answer.get(key))
            if (merit := verdict if number is None else -number if name == "rank" else number) is not None:
                merits[place] = merit
        if name in _CORRECT and merits and not any(merits.values()):
            return None, key
        if merits and (name not in _SELECTED or any(merits.values())):  # One that nobody selected may still be good.
            return max(merits, key=merits.__getitem__), key
    return 0, None


def text_sizes(value: Any, path: str = "") -> Iterator[tuple[str, int]]:
    """The path and the length of each text, in the first records of every list."""
    value = decoded(value)
    for record in records_in(value)[:200] or ([value] if isinstance(value, dict) else []):
        for key, item in record.items() if isinstance(record, dict) else ():
            yield from [(path + key, len(item))] if isinstance(item, str) else []
            yield from text_sizes(item, f"{path}{key}.")


def _samples(value: Any) -> list[Record]:
    return [record for record in records_in(value)[:3] or [value] if isinstance(record, dict)]


def _holds(value: Any, name: str) -> bool:
    value = decoded(value)
    if name.isdecimal():
        return bool(records_in(value))
    return any(is_named(key, name) or _holds(item, name) for record in _samples(value) for key, item in record.items())


def _only(keys: Sequence[str]) -> str | None:
    if keys[1:]:
        remedy = f"Leave all but one out, as with -ignore {','.join(keys[1:12])}"
        raise BadRecordError(f"several keys hold examples: {listing(quoted(keys))}", remedy)
    return keys[0] if keys else None
