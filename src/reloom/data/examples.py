"""What readers yield. A long document comes in parts, so that memory does not follow its size."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PART_CHARACTERS = 4096
_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)


class Message(NamedTuple):
    role: str  # 'system', 'user', 'assistant' or 'tool'.
    content: str
    scored: bool = False  # Whether it is an answer to be learnt.


class Example(NamedTuple):
    context: str | None  # None for plain text.
    text: str  # The response, or a document or part of one.
    continued: bool = False  # Whether this is a further part of the document before it.


def split_text(text: str) -> Iterable[str]:
    return (text,) if len(text) <= PART_CHARACTERS else _parts([text])


def document(blocks: Iterable[str]) -> Iterator[Example]:
    for index, part in enumerate(_parts(blocks)):
        yield Example(None, part, index > 0)


def _parts(blocks: Iterable[str]) -> Iterator[str]:
    """Cuts between a word and a space where it can: no token spans that, so the parts encode as the whole does."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > PART_CHARACTERS:
            limit = start + PART_CHARACTERS
            match = _LAST_WORD_END.match(text, start, limit)
            end = match.end() if match else limit
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text
