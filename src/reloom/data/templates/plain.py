"""The two templates of Reloom's own tokenizers: one for pairs and text, and one that marks who speaks."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from reloom.data.examples import Conversation, Message, Prompt
from reloom.data.notes import Notes
from reloom.data.templates.base import (
    Encoded,
    Frame,
    Template,
    answered,
    jinja_system,
    jinja_text,
    showing,
    system_turns,
)
from reloom.data.tokenizer import require_unicode

MAX_TURNS = 100  # In one context. Without a limit, a conversation's size would count squared.
_TURN_SYMBOL = "/b"


class PlainTemplate(Template):
    """<start>CONTEXT<sep>RESPONSE<end>, where the context is all the turns before the response."""

    FORMAT = "plain"
    has_roles = False

    @property
    def turn_break(self) -> str:
        return turn_break(self.tokenizer.symbols)

    def _adapt(self, conversation: Conversation, notes: Notes) -> Iterable[Conversation]:
        return joined_pairs(conversation, self.turn_break, notes)

    def as_asked(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        opening = self.system + self.turn_break if self.system else ""  # Prompting puts it back.
        return tuple(message._replace(content=message.content.removeprefix(opening)) for message in messages)

    def histories(self, conversations: Iterable[Conversation]) -> Iterator[int]:
        between, has_system = self.turn_break, self.system is not None
        return ((breaks := pair.texts[0].count(between)) and breaks - has_system for pair in conversations)

    def prompt_text(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        return self.turn_break.join(message.content for message in self.completed(prompt) if message.content.strip())

    def frame(self, prompt: Prompt) -> Frame:
        if isinstance(prompt, str) and self.system is None:  # Even a blank one counts as written.
            return self._framed(prompt)
        return super().frame(prompt)

    def encode(self, messages: Sequence[Message]) -> Encoded:
        """Only the last message can be scored."""
        *earlier, answer = messages
        prompt = self.with_kind("pairs").frame(earlier).ids
        return answered(prompt, [*self.tokenizer.encode(answer.content), *self.end_ids])

    def jinja(self, spell: Callable[[int], str]) -> str:
        prefix, _, suffix = self._framed("x")
        turns = (
            "{% for message in messages if message['content'] | trim %}"
            f"{{{{ message['content'] + ('' if loop.last else {jinja_text(self.turn_break)}) }}}}{{% endfor %}}"
        )
        return "".join([jinja_system(self.system), *map(spell, prefix), turns, *map(spell, suffix)])

    def _frame(self, messages: Sequence[Message]) -> Frame:
        return self._framed(self.prompt_text(messages))

    def _framed(self, context: str) -> Frame:
        return self.wrap(self.tokenizer.encode(context), is_answered=self.kind == "pairs")


def turn_break(symbols: Mapping[str, str] | None) -> str:
    return _TURN_SYMBOL if symbols and _TURN_SYMBOL in symbols else " | "


def joined_pairs(conversation: Conversation, between: str, notes: Notes) -> Iterator[Conversation]:
    """Each scored answer, with the turns before it as its context."""
    messages = [message for shown in showing(conversation, (), notes) for message in shown.messages]
    for index, message in enumerate(messages):
        if message.scored:
            if index > MAX_TURNS:
                notes.tally(*conversation.place, f"Contexts cut to their last {MAX_TURNS} turns")
            context = between.join(turn.content for turn in messages[max(0, index - MAX_TURNS) : index])
            yield Conversation((context, message.content), conversation.place)


class RoleTemplate(Template):
    """Marks who speaks with the three control ids of Reloom's own tokenizers, which no text can produce.

        <start><start>SYSTEM<start>USER<sep>ANSWER<end><start><start><start>TOOL<sep>ANSWER<end>

    So the vocabulary needs no more ids, and one exchange is framed exactly as by the plain template.
    """

    FORMAT = "roles"

    def encode(self, messages: Sequence[Message]) -> Encoded:
        turns = _spoken(self.completed(messages))
        parts = self._parts(turns)
        scored = [flag for turn in turns for flag in (False, turn.scored, turn.scored)]
        return Encoded(np.array(_joined(parts), np.int32), np.repeat(scored, list(map(len, parts))))

    def jinja(self, spell: Callable[[int], str]) -> str:
        spelt = {role: jinja_text("".join(map(spell, ids))) for role, ids in self._markers().items()}
        markers = ", ".join(f"'{role}': {text}" for role, text in spelt.items())
        return (
            f"{jinja_system(self.system)}{{% set markers = {{{markers}}} %}}"
            "{% for message in messages %}{% if message['content'] | trim %}"
            "{% if loop.first and message['role'] == 'assistant' %}{{ markers['user'] }}{% endif %}"
            "{{ markers[message['role']] + message['content'] }}"
            f"{{% if message['role'] == 'assistant' %}}{spell(self.tokenizer.special.end)}{{% endif %}}"
            "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ markers['assistant'] }}{% endif %}"
        )

    def _frame(self, messages: Sequence[Message]) -> Frame:
        turns = _spoken(messages)
        if system_turns(turns) == len(turns):
            turns.append(Message("user", ""))
        parts, first = self._parts(turns), 3 * system_turns(turns) + 1
        return Frame(_joined(parts[:first]), _joined(parts[first:]), self._markers()["assistant"])

    def _markers(self) -> dict[str, list[int]]:
        _, start, sep, _ = self.tokenizer.special
        return {"user": [start], "assistant": [sep], "system": [start] * 2, "tool": [start] * 3}

    def _parts(self, turns: Sequence[Message]) -> list[list[int]]:
        """Each turn's marker, text and ending."""
        markers, parts = self._markers(), []
        texts = self.tokenizer.encode_batch([require_unicode(turn.content) for turn in turns])
        for turn, text in zip(turns, texts, strict=True):
            parts += [markers[turn.role], text.tolist(), [self.tokenizer.special.end] * (turn.role == "assistant")]
        return parts


def _spoken(messages: Sequence[Message]) -> list[Message]:
    """A turn without text would run its marker into the next one's. An opening answer follows an empty question."""
    turns = [message for message in messages if message.content.strip()]
    return [Message("user", ""), *turns] if turns and turns[0].role == "assistant" else turns


def _joined(parts: Iterable[list[int]]) -> list[int]:
    return list(itertools.chain.from_iterable(parts))
