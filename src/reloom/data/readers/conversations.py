"""Finds the conversation in a record, which takes a look at its values as well as its names."""

import functools
from collections.abc import Sequence
from typing import Any

from reloom.data.readers import names
from reloom.data.readers.layout import Layout
from reloom.data.readers.names import listing, meaning, quoted
from reloom.data.readers.nesting import TEXTS, is_conversation, offer
from reloom.data.readers.turns import is_exchange, is_transcript, is_turn, role_of, turn_keys
from reloom.data.readers.values import BadRecordError, Record, WholeFile, decoded, holds_text, records_in


def may_be_conversation(value: Any) -> bool:
    """Under a conversation's name, the turns may have any role, or none."""
    if isinstance(value, list) and value:
        first = value[0]
        return (
            is_turn(first, of_any_role=True) or isinstance(first, str) or is_exchange(first) or is_conversation(value)
        )
    return is_conversation(value) or is_transcript(value)


def unknown_turn_keys(value: Any) -> str | None:
    """For -turns, if the value lists texts that each have something beside them, which may be their speaker."""
    first = value[0] if isinstance(value, list) and records_in(value) else {}
    text = turn_keys(tuple(first)).get("text")
    others = sorted((key for key in first if key != text), key=lambda key: type(first[key]) is not str)
    return f"{others[0]},{text}" if text and others and offer(value) == TEXTS else None


def with_conversation(
    record: Record, keys: Sequence[str], named: Layout, asked_for: bool
) -> tuple[Record, Layout, bool]:
    """Decodes the conversations that strings hold, and tells whether the layout's text is one."""
    record, layout, has_turns = _found_conversation(record, keys, named, asked_for)
    owner = layout.context[0] if layout.context else layout.text if has_turns else None
    if owner and not asked_for and isinstance(turns := record[owner], list):
        for key in _briefings(tuple(keys), named.context):  # Unless the turns quote it, it is their system turn.
            if key not in layout.context and type(record[key]) is str and not holds_text(turns, record[key]):
                layout = layout._replace(beside=(*layout.beside, ("system turn", key)))
    return record, layout, has_turns


@functools.lru_cache(256)
def _briefings(keys: tuple[str, ...], context: tuple[str, ...]) -> list[str]:
    plain = [key for key in keys if meaning(key).fit == names.EXACT]
    words = ("instruction", *names.PASSAGE)
    return [key for key in plain if meaning(key).word in (*words, *names.TEXT * (key in context))]


def _found_conversation(
    record: Record, keys: Sequence[str], layout: Layout, asked_for: bool
) -> tuple[Record, Layout, bool]:
    asking = {key: value for key in layout.context if is_conversation(value := decoded(record[key]))}
    is_pair = bool(layout.context) and layout.fit == names.EXACT
    for key in (
        () if is_pair and any(meaning(key).word in names.ASKING for key in layout.context) else layout.conversations
    ):
        if not may_be_conversation(value := _by_turn(decoded(record[key]))) or _is_wrapper(record, key, value):
            continue
        is_open = isinstance(value, list) and role_of(value[-1]) == "user"
        if is_pair and not is_open:
            continue
        replies = [other for other in keys if is_open and meaning(other).word in names.RESPONSE]
        if not (layout.rejected or replies):
            return record | {key: value}, layout._replace(context=(), text=key, rivals=()), True
        layout = layout._replace(context=(key,), text=layout.text if layout.rejected else replies[0], rivals=())
        asking = {key: value}
        break
    if layout.text is None:
        if not (conversations := [key for key in keys if is_conversation(decoded(record[key]))]):
            return record, layout, False
        if conversations[1:]:
            raise BadRecordError(f"{listing(quoted(conversations))} are conversations", "Choose one with -columns")
        layout = layout._replace(text=conversations[0])
    record, key = record | asking if asking else record, str(layout.text)
    word = meaning(key).word
    # An answer to a plain question, or a text that was asked for, may well be JSON. It is learnt as it is written.
    is_literal = not (asking or layout.rejected) if layout.context else asked_for and word in names.TEXT
    value = record[key] if is_literal else decoded(record[key])
    if isinstance(value, str):
        return record, layout, word == "chosen" and not asked_for and is_transcript(value)
    is_meant = not layout.context and (word in names.CONVERSATION or (asked_for and word not in names.TEXT))
    if is_conversation(value) or (layout.context and is_turn(value)) or (is_meant and may_be_conversation(value)):
        return record | {key: value}, layout, True
    return record, layout, False


def _by_turn(value: Any) -> Any:
    """`datasets` stores a `Sequence` of turns as a list for each key."""
    if not (isinstance(value, dict) and is_turn(value, of_any_role=True)):
        return value
    if not all(isinstance(cells, list) for cells in value.values()) or len(set(map(len, value.values()))) > 1:
        return value
    return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]


def _is_wrapper(record: Record, key: str, value: Any) -> bool:
    is_plural = key.casefold().endswith("s")
    return isinstance(record, WholeFile) and is_plural and isinstance(value, list) and is_exchange(value[0])
