"""The two templates of Reloom's own tokenizers: one for pairs and text, and one that marks who speaks."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from reloom.data.examples import Conversation, Message, Prompt
from reloom.data.notes import Notes
from reloom.data.templates.base import Encoded, Frame, Framed, Template, jinja_system, system_turns
from reloom.data.templates.forms import answer_text, as_text, jinja_text, jinja_tools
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

    def follows_turns(self, conversations: Iterable[Conversation]) -> Iterator[bool]:
        between, has_system = self.turn_break, self.system is not None
        return (pair.texts[0].count(between) > has_system for pair in conversations)

    def prompt_text(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        return _context(as_text(self.completed(prompt)), self.turn_break)

    def frame(self, prompt: Prompt) -> Frame:
        if isinstance(prompt, str) and self.system is None:  # Even a blank one counts as written.
            return self._framed(prompt)
        return super().frame(prompt)

    def jinja(self, spell: Callable[[int], str]) -> str:
        prefix, _, suffix = self._framed("x")
        turns = (
            "{% for message in messages if message['content'] | trim %}"
            f"{{{{ message['content'] + ('' if loop.last else {jinja_text(self.turn_break)}) }}}}{{% endfor %}}"
        )
        preamble = jinja_system(self.system) + jinja_tools(self.takes_tools, results=False)
        return "".join([preamble, *map(spell, prefix), turns, *map(spell, suffix)])

    def _frame(self, messages: Sequence[Message]) -> Frame:
        return self._framed(self.prompt_text(messages))

    def _framed(self, context: str) -> Frame:
        return self.wrap(self.tokenizer.encode(context), is_answered=self.kind == "pairs")


def turn_break(symbols: Mapping[str, str] | None) -> str:
    return _TURN_SYMBOL if symbols and _TURN_SYMBOL in symbols else " | "


def joined_pairs(conversation: Conversation, between: str, notes: Notes) -> Iterator[Conversation]:
    """Each scored answer, with the turns before it as its context."""
    messages = as_text(conversation.messages)
    for index, message in enumerate(messages):
        if message.scored:
            if index > MAX_TURNS:
                notes.tally(*conversation.place, f"Contexts cut to their last {MAX_TURNS} turns")
            context = _context(messages[max(0, index - MAX_TURNS) : index], between)
            yield Conversation((context, answer_text(conversation.messages[index])), conversation.place)


def text_pairs(conversation: Conversation, notes: Notes) -> Iterator[Conversation]:
    """For people to read: the text of the turns alone."""
    for name in ("tools", "tool_calls", "reasoning_content"):
        if any(name in message.fields for message in conversation.messages):
            notes.tally(*conversation.place, f"Conversations with '{name}', which a model learns and -messages shows")
    spoken = [message._replace(extra="") for message in conversation.messages if message.content.strip()]
    return joined_pairs(Conversation.of(spoken, conversation.place), turn_break(None), notes) if spoken else iter(())


def _context(messages: Sequence[Message], between: str) -> str:
    return between.join(message.content for message in messages if message.content.strip())


class RoleTemplate(Template):
    """Marks who speaks with the three control ids of Reloom's own tokenizers, which no text can produce.

        <start><start>SYSTEM<start>USER<sep>ANSWER<end><start><start><start>TOOL<sep>ANSWER<end>

    So the vocabulary needs no more ids, and one exchange is framed exactly as by the plain template.
    """

    FORMAT = "roles"

    def sequences(self, messages: Sequence[Message]) -> list[Framed]:
        """Turns are encoded apart, so most conversations need no check that each prompt extends the last."""
        messages = self.completed(messages)
        if any(message.extra for message in messages) or messages[system_turns(messages)].scored:
            return super().sequences(messages)
        turns = _spoken(messages)
        parts = self._parts(turns)
        scored = [flag for turn in turns for flag in (False, turn.scored, turn.scored)]
        return [Framed(messages, Encoded(np.array(_joined(parts), np.int32), np.repeat(scored, list(map(len, parts)))))]

    def jinja(self, spell: Callable[[int], str]) -> str:
        spelt = {role: jinja_text("".join(map(spell, ids))) for role, ids in self._markers().items()}
        markers = ", ".join(f"'{role}': {text}" for role, text in spelt.items())
        return (
            f"{jinja_system(self.system)}{jinja_tools(self.takes_tools, results=False)}"
            f"{{% set markers = {{{markers}}} %}}"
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
    turns = [message for message in as_text(messages) if message.content.strip()]
    return [Message("user", ""), *turns] if turns and turns[0].role == "assistant" else turns


def _joined(parts: Iterable[list[int]]) -> list[int]:
    return list(itertools.chain.from_iterable(parts))
