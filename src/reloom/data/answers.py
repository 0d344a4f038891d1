"""A cache's examples as text again, to put them to a model, and an evenly spread subset of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reloom.data.cache import CacheWriter, TokenCache
from reloom.data.entries import cached
from reloom.data.examples import Conversation, Document, Example, Message, Pair, Prompt
from reloom.data.notes import Notes
from reloom.data.templates.plain import PlainTemplate

_PROMPT_TOKENS, _CONTINUATION_TOKENS = 16, 48


class Answer(NamedTuple):
    messages: tuple[Message, ...]  # What it answers. A pair's context is one user turn.
    text: str

    @property
    def context(self) -> str:
        """The messages on one line, for people to read. A system turn is left out."""
        return " | ".join(message.content for message in self.messages if message.role != "system" and message.content)


class Sample(NamedTuple):
    prompt: Prompt
    context: str
    expected: str


def answers(cache: TokenCache, limit: int | None = None) -> Iterator[Answer]:
    """Every scored answer in order, or `limit` of them, evenly spread. Documents have none."""
    total = cache.n_answers
    count = total if limit is None else min(limit, total)
    given = 0
    for number, (messages, place) in enumerate(_places(cache) if count else ()):
        if number == given * total // count:
            yield _answer(cache, messages[:place], messages[place]) if messages else _pair(cache, place)
            given += 1


def sample_prompts(cache: TokenCache, count: int) -> list[Sample]:
    """Answers if there are any, else the openings of documents with what follows them."""
    if cache.n_answers:
        return [Sample(answer.messages, answer.context, answer.text) for answer in answers(cache, count)]
    count, samples = min(count, len(cache)), []
    for index in range(count):
        ids = cache.example(index * len(cache) // count)[1]
        cut = min(_PROMPT_TOKENS, len(ids) // 2)
        opening, rest = (
            cache.template.tokenizer.decode(part) for part in (ids[:cut], ids[cut:][:_CONTINUATION_TOKENS])
        )
        samples.append(Sample(opening, opening, rest))
    return samples


def _places(cache: TokenCache) -> Iterator[tuple[tuple[Message, ...], int]]:
    """A conversation and the place of an answer in it, or no messages and the index of a pair."""
    yield from (((), index) for index in range(cache.n_plain) if cache.is_pair(index))
    for index in range(cache.n_conversations):
        messages = cache.conversation(index)[0]
        yield from ((messages, place) for place, message in enumerate(messages) if message.scored)


def _answer(cache: TokenCache, earlier: tuple[Message, ...], answer: Message) -> Answer:
    if not answer.extra:
        return Answer(earlier, answer.content)
    # Calls and reasoning are expected as the template writes them.
    ids, scored = cache.template.encode([*(message._replace(scored=False) for message in earlier), answer])
    return Answer(earlier, cache.template.tokenizer.decode(ids[scored][:-1]))


def _pair(cache: TokenCache, index: int) -> Answer:
    template = cache.template

    def text(ids: np.ndarray) -> str:
        return template.tokenizer.decode(ids).removeprefix(" " * template.tokenizer.adds_space)

    context, response = map(text, cache.example(index))
    if isinstance(template, PlainTemplate) and template.system:  # Prompting puts it back.
        context = context.removeprefix(template.system + template.turn_break)
    return Answer((Message("user", context),), response)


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
