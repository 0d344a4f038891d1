"""Marks who speaks with the three control ids of Reloom's own tokenizers, which no text can produce.

    <start><start>SYSTEM<start>USER<sep>ANSWER<end><start><start><start>TOOL<sep>ANSWER<end>

So the vocabulary needs no more ids, and a conversation of one exchange is framed exactly as a pair is.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from reloom.data.examples import Example, Message, Pair
from reloom.data.notes import Notes
from reloom.data.templates.base import Encoded, Frame, Template, jinja_system, jinja_text, system_turns
from reloom.data.tokenizer import require_unicode


class RoleTemplate(Template):
    FORMAT = "roles"

    def adapt(self, example: Example, notes: Notes) -> Iterable[Example]:
        return (example,) if isinstance(example, Pair) and self.system is None else super().adapt(example, notes)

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
