"""A cache's examples as text again, to put them to a model, and an evenly spread subset of them."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from reloom.data.cache import CacheWriter, TokenCache
from reloom.data.entries import cached
from reloom.data.examples import Conversation, Document, Example, Message, Prompt
from reloom.data.notes import Notes
from reloom.data.templates import Template

_PROMPT_TOKENS, _CONTINUATION_TOKENS = 16, 48


class Answer(NamedTuple):
    messages: tuple[Message, ...]  # What it answers.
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
    for number, (index, place) in enumerate(cache.answer_places() if count else ()):
        if number == given * total // count:
            messages = cache.messages(index)
            yield _answer(cache, cache.template.as_asked(messages[:place]), messages[place])
            given += 1


def sample_prompts(cache: TokenCache, count: int) -> list[Sample]:
    """Answers if there are any, else the openings of documents with what follows them."""
    if cache.n_answers:
        return [Sample(answer.messages, answer.context, answer.text) for answer in answers(cache, count)]
    count, samples = min(count, len(cache)), []
    if cache.n_rated:
        prompts = [cache.rated(index * len(cache) // count).prompt for index in range(count)]
        return [Sample(prompt, Answer(prompt, "").context, "") for prompt in prompts]
    for index in range(count):
        ids = cache.bare(index * len(cache) // count)[1]
        cut = min(_PROMPT_TOKENS, len(ids) // 2)
        opening, rest = (
            cache.template.tokenizer.decode(part) for part in (ids[:cut], ids[cut:][:_CONTINUATION_TOKENS])
        )
        samples.append(Sample(opening, opening, rest))
    return samples


def _answer(cache: TokenCache, earlier: tuple[Message, ...], answer: Message) -> Answer:
    if not answer.extra:
        return Answer(earlier, answer.content)
    # Calls and reasoning are expected as the template writes them.
    ids, scored = cache.template.encode([*(message._replace(scored=False) for message in earlier), answer])
    return Answer(earlier, cache.template.tokenizer.decode(ids[scored][:-1]))


def limited(cache: TokenCache, count: int, folder: Path) -> TokenCache:
    """`count` answers, each after its own context, or that many documents if there are no answers."""
    if count >= (cache.n_answers or len(cache)):
        return cache
    return cache_of(_chosen(cache, count), cache.template, folder, [cache.key, count])


def cache_of(examples: Iterable[Example], template: Template, folder: Path, key: Any) -> TokenCache:
    """Of examples that the template has adapted. In `folder`, the same `key` must mean the same examples."""

    def build(draft: Path) -> dict[str, Any]:
        with CacheWriter(draft, "main", template) as writer:
            for example in examples:
                writer.add(example)
        return {"main": writer.facts}

    return TokenCache(cached(folder, "subset", key, build), "main", template)


def _chosen(cache: TokenCache, count: int) -> Iterator[Example]:
    for answer in answers(cache, count):
        if cache.n_framed:
            earlier = (message._replace(scored=False) for message in answer.messages)
            yield Conversation.of((*earlier, Message("assistant", answer.text, scored=True)))
        else:
            yield from cache.template.adapt(Conversation((answer.messages[0].content, answer.text)), Notes())
    for index in range(0 if cache.n_answers else count):
        yield Document(cache.decode(cache.bare(index * len(cache) // count)[1]))
