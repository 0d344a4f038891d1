"""Which keys of a record hold the context, the response and what goes with them, as far as names can tell."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from reloom.data.readers import names
from reloom.data.readers.names import DRESSED, EXACT, PHRASE, meaning, own_name


class Layout(NamedTuple):
    context: tuple[str, ...] = ()  # Several are joined by a blank line.
    text: str | None = None  # The response, or with no context a document or a whole conversation.
    fit: int = EXACT  # Of the loosest name among those.
    rivals: tuple[str, ...] = ()  # Several keys that could each be the question. The context has the first.
    variants: tuple[str, ...] = ()  # Several that could each be the response, such as `response_a` and `response_b`.
    conversations: tuple[str, ...] = ()  # Those that may hold a conversation.
    rejected: str | None = None  # If there is one, the text is the chosen answer.
    beside: tuple[tuple[str, str], ...] = ()  # The use and the key of a system turn, a label and the like.


@functools.lru_cache(1024)
def recognise(keys: tuple[str, ...]) -> Layout:
    """Inner keys come before the outer ones that they inherit, and so win among equals."""

    is_quiz = {"b", "c"} <= set(map(own_name, keys))  # `A` is then an option, and not the answer.
    singular_first = sorted((k for k in keys if not (is_quiz and own_name(k) == "a")), key=lambda k: meaning(k).plural)

    def named(words: Iterable[str], fit: int = DRESSED) -> list[str]:
        found = [
            key for word in words for key in singular_first if meaning(key).word == word and meaning(key).fit <= fit
        ]
        return sorted(found, key=lambda key: (meaning(key).fit, -len(meaning(key).scope)))

    def pair(fit: int) -> Layout | None:
        answers = chosen if chosen and rejected else named(names.RESPONSE, fit) + chosen
        if not answers:
            return None
        text, word = answers[0], meaning(answers[0]).word
        questions = named(names.QUESTION, fit)
        others = (names.ORIGIN, names.TEXT) if word in ("target", "assistant", "bot") else (names.TEXT, names.ORIGIN)
        kinds = (["instruction"], names.QUESTION, ["context"], ["input"], *others, names.PASSAGE)
        if not (first := next((found[0] for words in kinds if (found := named(words, fit))), None)):
            return None
        instruction, passage, given = (
            near(words, first, text) for words in (["instruction"], names.PASSAGE, ["input"])
        )
        rivals = []
        if meaning(first).word == "instruction":  # It comes before what it works on, and a passage before a question.
            asking = ["question", "query", "prompt", *["user", "human"] * (word in ("assistant", "bot"))]
            asked = near(asking, first, text)
            context = [first, *passage, *asked, *given] if asked else [first, *given, *passage]
        else:
            task = near(names.TASK, first, text) if meaning(first).word == "input" else []
            context = [*(instruction or task), *passage, first, *given]
            alike = meaning(first).variant, meaning(first).scope
            rivals = [key for key in questions if (meaning(key).variant, meaning(key).scope) == alike]
        rivals = rivals if rivals[1:] else []
        fit = max(meaning(first).fit, meaning(text).fit)
        return Layout(tuple(dict.fromkeys(context)), text, fit, tuple(rivals), variants(text))

    def near(words: Iterable[str], *owners: str | None) -> list[str]:
        """The best such key that lies in an owner's object, or in one around it."""
        scopes = [meaning(owner).scope for owner in owners if owner] or [""]
        return [key for key in named(words) if any(scope.startswith(meaning(key).scope) for scope in scopes)][:1]

    def variants(text: str) -> tuple[str, ...]:
        like = [key for key in named([meaning(text).word], meaning(text).fit) if meaning(key).variant]
        return tuple(like) if text in like and len({meaning(key).variant for key in like}) > 1 else ()

    chosen, rejected, documents = named(["chosen"]), named(["rejected"]), named(names.TEXT)
    layout = pair(DRESSED) or pair(PHRASE)
    if documents and not (layout and layout.text and meaning(layout.text).fit == EXACT):
        layout = Layout((), documents[0])
    if chosen and not (layout and layout.context):
        layout = Layout((), chosen[0])
    conversations = named(names.CONVERSATION) + ([] if layout else named(names.MAYBE_CONVERSATION))
    if conversations and meaning(conversations[0]).variant:
        layout, conversations = Layout((), conversations[0], DRESSED, variants=variants(conversations[0])), []
    layout = layout or Layout()
    owners = (layout.text, *layout.context, *conversations, *([] if layout.text else keys[:1]))
    beside = tuple((use, key) for use, words in names.BESIDE.items() for key in near(words, *owners))
    is_chosen = layout.text in chosen and rejected
    labels = (key for word in sorted(names.LABELS) for key in near([word], *owners) if own_name(key) == word)
    beside += tuple(("label", key) for key in labels if key != layout.text and not (is_chosen and key in rejected))
    return layout._replace(
        conversations=tuple(conversations), rejected=rejected[0] if is_chosen else None, beside=beside
    )


def select(wanted: Sequence[str], keys: tuple[str, ...]) -> Layout | None:
    """Just the keys that -columns asks for. A label still counts, so that a bad answer is not learnt."""
    wanted = names.parted(wanted, keys)
    found = [key for name in wanted if (key := names.find(name, keys)) is not None]
    if len(found) < len(wanted):
        return None
    labels = tuple((use, key) for use, key in recognise(keys).beside if use == "label" and key not in found)
    return Layout(tuple(found[:-1]), found[-1], beside=labels)
