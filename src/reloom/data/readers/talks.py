"""Finds the conversation in a record, which takes a look at its values as well as its names."""

from collections.abc import Sequence
from typing import Any

from reloom.data.readers import names
from reloom.data.readers.layout import Layout
from reloom.data.readers.names import listing, meaning, quoted
from reloom.data.readers.nesting import is_conversation
from reloom.data.readers.turns import is_exchange, is_transcript, is_turn, role_of
from reloom.data.readers.values import BadRecordError, Record, WholeFile, decoded


def is_talk(value: Any) -> bool:
    """Under a conversation's name, the turns may have any role, or none."""
    if isinstance(value, list) and value:
        first = value[0]
        return (
            is_turn(first, of_any_role=True) or isinstance(first, str) or is_exchange(first) or is_conversation(value)
        )
    return is_conversation(value) or is_transcript(value)


def with_talk(record: Record, keys: Sequence[str], layout: Layout, asked_for: bool) -> tuple[Record, Layout, bool]:
    """Decodes the conversations that strings hold, and tells whether the layout's text is one."""
    asking = {key: value for key in layout.context if is_conversation(value := decoded(record[key]))}
    for key in () if layout.context and layout.fit == names.EXACT else layout.talks:
        if not is_talk(value := decoded(record[key])) or _is_wrapper(record, key, value):
            continue
        is_open = isinstance(value, list) and role_of(value[-1]) == "user"
        replies = [other for other in keys if is_open and meaning(other).word in names.RESPONSE]
        if not (layout.rejected or replies):
            return record | {key: value}, layout._replace(context=(), text=key, rivals=()), True
        layout = layout._replace(context=(key,), text=layout.text if layout.rejected else replies[0], rivals=())
        asking = {key: value}
        break
    if layout.text is None:
        if not (talks := [key for key in keys if is_conversation(decoded(record[key]))]):
            return record, layout, False
        if talks[1:]:
            raise BadRecordError(f"{listing(quoted(talks))} are conversations", "Choose one with -columns")
        layout = layout._replace(text=talks[0])
    record, key = record | asking if asking else record, str(layout.text)
    word = meaning(key).word
    # An answer to a plain question, or a text that was asked for, may well be JSON. It is learnt as it is written.
    is_literal = not (asking or layout.rejected) if layout.context else asked_for and word in names.TEXT
    value = record[key] if is_literal else decoded(record[key])
    if isinstance(value, str):
        return record, layout, word == "chosen" and not asked_for and is_transcript(value)
    is_meant = not layout.context and (word in names.TALK or (asked_for and word not in names.TEXT))
    if is_conversation(value) or (layout.context and is_turn(value)) or (is_meant and is_talk(value)):
        return record | {key: value}, layout, True
    return record, layout, False


def _is_wrapper(record: Record, key: str, value: Any) -> bool:
    is_plural = key.casefold().endswith("s")
    return isinstance(record, WholeFile) and is_plural and isinstance(value, list) and is_exchange(value[0])
