"""How `inspect` shows what became of each key of the records."""

from typing import Any

from reloom.data.examples import Message
from reloom.data.notes import IGNORED, Notes


def key_lines(notes: Notes) -> list[str]:
    """A table of each key, its use, and in how many records or turns. The ignored keys come last."""
    rows = [
        (path if path.isprintable() else ascii(path), use, f"{count:,}")
        for path, counts in notes.keys.items()
        for use, count in counts.items()
    ]
    if not rows:
        return []
    rows = [("Key", "Use", "Count"), *sorted(rows, key=lambda row: row[1] == IGNORED)]
    paths, uses, counts = (min(max(map(len, column)), 60) for column in zip(*rows, strict=True))
    return [f"  {path:<{paths}}  {use:<{uses}}  {count:>{counts}}" for path, use, count in rows]


def shown_message(message: Message) -> dict[str, Any]:
    fields = {name: value for name, value in message.fields.items() if name != "content"}
    return {"role": message.role, "content": message.content, "scored": message.scored, **fields}
