"""The framing of pairs and text. It shows no roles, so a conversation becomes one pair for each answer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from reloom.data.examples import Conversation, Document, Example, Message, Pair, Prompt
from reloom.data.notes import Notes
from reloom.data.templates.base import (
    Encoded,
    Frame,
    Template,
    answered,
    jinja_system,
    jinja_text,
    pair_frame,
    text_frame,
)
from reloom.data.templates.extras import showing

MAX_TURNS = 100  # In one context. Without a limit, a conversation's size would count squared.
_TURN_SYMBOL = "/b"


class PlainTemplate(Template):
    FORMAT = "plain"
    has_roles = False

    @property
    def turn_break(self) -> str:
        return turn_break(self.tokenizer.symbols)

    def adapt(self, example: Example, notes: Notes) -> Iterable[Example]:
        if isinstance(example, Document) or (isinstance(example, Pair) and self.system is None):
            return (example,)
        return joined_pairs(Conversation(self.completed(example.messages), example.place), self.turn_break, notes)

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
        return (pair_frame if self.kind == "pairs" else text_frame)(self.tokenizer, self.tokenizer.encode(context))


def turn_break(symbols: Mapping[str, str] | None) -> str:
    return _TURN_SYMBOL if symbols and _TURN_SYMBOL in symbols else " | "


def joined_pairs(conversation: Conversation, between: str, notes: Notes) -> Iterator[Pair]:
    """Each scored answer, with the turns before it as its context."""
    messages = [message for shown in showing(conversation, (), notes) for message in shown.messages]
    for index, message in enumerate(messages):
        if message.scored:
            if index > MAX_TURNS:
                notes.tally(*conversation.place, f"Contexts cut to their last {MAX_TURNS} turns")
            context = between.join(turn.content for turn in messages[max(0, index - MAX_TURNS) : index])
            yield Pair(context, message.content, conversation.place)
