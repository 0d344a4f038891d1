"""Which examples must lie on one side of a hold-out: copies of each other, and the parts of one conversation."""

import zlib
from collections.abc import Iterable, Iterator

from reloom.data.examples import Conversation, Document, Example, Pair, characters, continues

_LONGEST_BREAK = 16  # Characters between two turns in a context, such as ' | ' or '\nAssistant: '.
_COMPARED = 20  # Characters of the turn before an answer.
_REMEMBERED = 2**17  # Examples, so that memory does not follow the corpus.

Placed = tuple[int, int, int, Example]  # The example's number, the characters before it in the corpus, and its group.


def placed(examples: Iterable[Example]) -> Iterator[Placed]:
    """A group is a hash of its first example. Two that collide merely stay together."""
    index, offset, previous = -1, 0, None
    group = conversation = digest = 0
    originals: dict[int, int] = {}  # A copy takes the group of its original, which may be a conversation's.
    for example in examples:
        if not continues(example):
            index += 1
            before, digest = digest, zlib.crc32(normalised(example.texts))
            if digest != before:
                if not _follows(example, previous):
                    conversation = originals.get(digest, digest)
                group = originals.get(digest, conversation)
                if len(originals) < _REMEMBERED and not isinstance(example, Document):
                    originals[digest] = group
        yield index, offset, group, example
        offset, previous = offset + characters(example), example


def normalised(texts: Iterable[str]) -> bytes:
    return "\0".join(map(str.strip, texts)).encode(errors="replace").lower()


def _follows(example: Example, previous: Example | None) -> bool:
    """Whether the example's context holds the exchange before it, as when each answer of a chat has its own line."""
    if isinstance(example, Pair) and isinstance(previous, Pair):
        return previous.response in example.context and _quotes(example.context, previous)
    if isinstance(example, Conversation) and isinstance(previous, Conversation):
        texts, exchange = example.texts[:-1], previous.texts[-2:]
        return any(texts[start : start + 2] == exchange for start in range(len(texts)))
    return False


def _quotes(context: str, pair: Pair) -> bool:
    """The answer alone proves nothing: a prompt may list the labels that it allows."""
    for start in (context.rfind(pair.response), context.find(pair.response)):
        for end in range(start - 1, max(1, start - _LONGEST_BREAK - 1), -1):  # Breaks are mostly short.
            if pair.context.endswith(context[end - _COMPARED : end] if end > _COMPARED else context[:end]):
                return True
    return context == pair.response
