"""An evenly spread part of a token cache, as a cache of its own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reloom.data.answers import answers
from reloom.data.cache import CacheWriter, TokenCache
from reloom.data.entries import cached
from reloom.data.examples import Conversation, Document, Example, Message, Pair
from reloom.data.notes import Notes


def limited(cache: TokenCache, count: int, folder: Path) -> TokenCache:
    """`count` answers, each after its own context, or that many documents if there are no answers."""
    if count >= (cache.n_answers or len(cache)):
        return cache

    def build(draft: Path) -> dict[str, Any]:
        with CacheWriter(draft, "main", cache.template) as writer:
            for example in _chosen(cache, count):
                writer.add(example)
        return {"main": writer.facts}

    return TokenCache(cached(folder, "subset", [cache.key, count], build), "main", cache.template)


def _chosen(cache: TokenCache, count: int) -> Iterator[Example]:
    template, tokenizer = cache.template, cache.template.tokenizer
    for answer in answers(cache, count):
        if cache.n_conversations:
            earlier = (message._replace(scored=False) for message in answer.messages)
            yield Conversation((*earlier, Message("assistant", answer.text, scored=True)))
        else:
            yield from template.adapt(Pair(answer.messages[0].content, answer.text), Notes())
    for index in range(0 if cache.n_answers else count):
        ids = cache.example(index * len(cache) // count)[1]
        yield Document(tokenizer.decode(ids).removeprefix(" " * tokenizer.adds_space))
