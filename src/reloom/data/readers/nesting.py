"""Records within records. EncodedPrompt a key gives one record for each inside it, which inherits the other keys."""

from collections.abc import Sequence
from typing import Any

from reloom.data.readers import names
from reloom.data.readers.layout import recognise
from reloom.data.readers.names import fold, is_named, listing, meaning, quoted
from reloom.data.readers.threads import script_keys, tree_nodes
from reloom.data.readers.turns import is_turn
from reloom.data.readers.values import BadRecordError, Record, decoded, records_in

NOTHING, TEXTS, ANSWERS, EXAMPLES = range(4)  # What a value offers: answers still need a context from outside.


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


def _samples(value: Any) -> list[Record]:
    return [record for record in records_in(value)[:3] or [value] if isinstance(record, dict)]


def _holds(value: Any, name: str) -> bool:
    value = decoded(value)
    if name.isdecimal():
        return bool(records_in(value))
    return any(is_named(key, name) or _holds(item, name) for record in _samples(value) for key, item in record.items())


def _only(keys: Sequence[str]) -> str | None:
    if keys[1:]:
        others = sorted(keys, key=lambda key: "train" not in key.casefold())[1:12]
        remedy = f"Leave all but one out, as with -ignore {','.join(others)}"
        raise BadRecordError(f"several keys hold examples: {listing(quoted(keys))}", remedy)
    return keys[0] if keys else None
