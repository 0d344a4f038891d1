"""Data given as Python values. It is written as JSON Lines, so that it is read like any file."""

import contextlib
import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from reloom.errors import UserError

_NOTHING = object()


def each_source(data: Any) -> list[Any]:
    """The items of a list that holds sets of records, as in `[records, "general.jsonl"]`. Anything else is one."""

    def is_record(item: Any) -> bool:
        if isinstance(item, list | tuple):  # A pair, or a list of messages.
            is_turn = [isinstance(turn, Mapping) and bool({"role", "from"} & turn.keys()) for turn in item[:1]]
            return any(is_turn) or not any(isinstance(part, Mapping | list | tuple) for part in item[:1])
        return isinstance(item, Mapping | str | bytes) or not isinstance(item, Iterable)

    return list(data) if isinstance(data, list | tuple) and not all(map(is_record, data)) else [data]


@contextlib.contextmanager
def as_sources(name: str, data: Any) -> Iterator[tuple[Any, Path | None]]:
    """Gives paths as they are and None, or else a temporary file of the records twice. Its content names it."""
    if data is None or isinstance(data, str | os.PathLike):
        yield data, None
        return
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise UserError(f"{name} takes paths or an iterable of records, not {type(data).__name__}. Put it in a list.")
    if hasattr(data, "iterrows"):  # Iterating would give its columns' names.
        raise UserError(f"{name} takes paths or an iterable of records. Give the DataFrame's .to_dict('records').")
    items = iter(data)
    if (first := next(items, _NOTHING)) is _NOTHING:
        raise UserError(f"{name} holds no records. If it is a generator that was used before, make it again.")
    if isinstance(first, str | os.PathLike):
        paths = [first, *items]
        if isinstance(first, str) and " " in first and not os.path.exists(first) and not {*"/*?["} & {*first}:
            raise UserError(
                f"{name}: there is no file {first[:60]!r}. Strings are paths; give text as {{'text': ...}}."
            )
        yield paths, None
        return
    with tempfile.TemporaryDirectory(prefix="reloom-") as scratch:
        draft, digest = Path(scratch, name), hashlib.sha256()
        with draft.open("wb") as file:
            for number, record in enumerate(itertools.chain([first], items), 1):
                line = _line(record, f"record {number} of {name}")
                digest.update(line)
                file.write(line)
        path = draft.rename(draft.with_name(f"{name}-{digest.hexdigest()[:16]}.jsonl"))
        yield path, path


def _line(record: Any, where: str) -> bytes:
    if isinstance(record, list | tuple):
        if record and all(isinstance(turn, Mapping) for turn in record):
            record = {"messages": record}
        elif len(record) == 2:
            record = {"context": record[0], "response": record[1]}
    if not isinstance(record, Mapping):
        raise UserError(
            f"{where} is a {type(record).__name__}. Give a dict, a (context, response) pair or a list of messages."
        )
    try:
        return json.dumps(record, ensure_ascii=False, default=_simplified).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise UserError(f"{where} cannot be stored as JSON ({error}). Keep only its text.") from None


def _simplified(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
