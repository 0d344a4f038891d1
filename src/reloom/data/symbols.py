"""Notices data from older projects, which write a newline as `/n` and a turn break as `/b`."""

import logging
import re
from collections.abc import Iterable, Iterator

from reloom.data.cache import TokenCache
from reloom.data.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_HINT = (
    "The data is full of /n or /b. To learn each as one token, and write /n as a line break, start a new run with "
    "-gin \"tokenizer.symbols = {'/n': '\\n', '/b': '/b'}\""
)
_SYMBOL = re.compile(r"/[nb](?![a-z])")  # Not /bin, and/not or /news.
_SAMPLE_CHARACTERS = 20_000
_FEWEST, _WIDEST_SPACING = 5, 500


def hint_at_symbols(tokenizer: Tokenizer, cache: TokenCache) -> None:
    if not tokenizer.symbols and _is_full_of_symbols(_texts(tokenizer, cache)):
        logger.info(_HINT)


def _texts(tokenizer: Tokenizer, cache: TokenCache) -> Iterator[str]:
    for index in range(cache.n_plain):
        yield from (tokenizer.decode(ids[:_SAMPLE_CHARACTERS].tolist()) for ids in cache.example(index))
    for index in range(cache.n_conversations):
        yield from (message.content for message in cache.conversation(index)[0])


def _is_full_of_symbols(texts: Iterable[str]) -> bool:
    count = size = 0
    for text in texts:
        part = text[:_SAMPLE_CHARACTERS]
        count, size = count + len(_SYMBOL.findall(part)), size + len(part) + 1
        if size >= _SAMPLE_CHARACTERS:
            break
    return count >= max(_FEWEST, size / _WIDEST_SPACING)
