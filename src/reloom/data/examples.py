"""What readers yield. A long document comes in parts, so that memory does not follow its size."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from reloom.errors import UserError

ROLES = ("system", "user", "assistant", "tool")
PART_CHARACTERS = 4096
_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)


class Message(NamedTuple):
    role: str  # 'system', 'user', 'assistant' or 'tool'.
    content: str
    scored: bool = False  # Whether it is an answer to be learnt.
    # What only some chat templates can show, as a JSON object: `tool_calls`, `reasoning_content`, a result's
    # `tool_call_id` and `name`, and on the system turn, which may then have no text, the conversation's `tools`.
    # It has an empty `content` if the text is no more than the calls spelt out.
    extra: str = ""

    @property
    def fields(self) -> dict[str, Any]:
        return json.loads(self.extra) if self.extra else {}

    @property
    def has_tools(self) -> bool:
        return bool(self.extra) and not self.fields.keys().isdisjoint(("tools", "tool_calls"))


class Conversation(NamedTuple):
    """A pair is one of two turns that was given without roles: `Conversation((context, response))`.

    Its messages are made only when they are asked for, since a corpus may have millions.
    """

    texts: tuple[str, ...]
    place: tuple[int, int] = (0, 0)  # Its file's number and its line, for messages about it.
    given: tuple[Message, ...] | None = None  # The messages, if it came with roles.

    @classmethod
    def of(cls, messages: Sequence[Message], place: tuple[int, int] = (0, 0)) -> Self:
        return cls(tuple([message.content for message in messages]), place, tuple(messages))

    @property
    def is_pair(self) -> bool:
        return self.given is None

    @property
    def messages(self) -> tuple[Message, ...]:
        return self.given or (Message("user", self.texts[0]), Message("assistant", self.texts[1], True))


class Document(NamedTuple):
    text: str
    continued: bool = False  # Whether this is a further part of the document before it.

    @property
    def texts(self) -> Sequence[str]:
        return self[:1]


Example = Conversation | Document
Prompt = str | Sequence[Message]


def characters(example: Example) -> int:
    return sum(map(len, example.texts))


def continues(example: Example) -> bool:
    return isinstance(example, Document) and example.continued


def as_messages(turns: Any) -> tuple[Message, ...]:
    """Checks a caller's list of `{"role", "content"}`."""
    if not isinstance(turns, list | tuple) or not turns:
        raise UserError('messages must be a list with at least one turn, as in [{"role": "user", "content": "Hi"}].')
    messages = []
    for number, turn in enumerate(turns, 1):
        fields = turn._asdict() if isinstance(turn, Message) else turn
        if not isinstance(fields, Mapping) or not isinstance(fields.get("content"), str):
            raise UserError(f'message {number} has no text. Write it as {{"role": "user", "content": "Hi"}}.')
        role = "system" if fields.get("role") == "developer" else fields.get("role")
        if role not in ROLES:
            raise UserError(f"message {number} has the role {role!r}. Use one of {', '.join(ROLES)}.")
        messages.append(Message(role, fields["content"]))
    return tuple(messages)


def split_text(text: str) -> Iterable[str]:
    return (text,) if len(text) <= PART_CHARACTERS else _parts([text])


def document(blocks: Iterable[str]) -> Iterator[Document]:
    for index, part in enumerate(_parts(blocks)):
        yield Document(part, index > 0)


def _parts(blocks: Iterable[str]) -> Iterator[str]:
    """Cuts between a word and a space where it can: no token spans that, so the parts encode as the whole does."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > PART_CHARACTERS:
            limit = start + PART_CHARACTERS
            match = _LAST_WORD_END.match(text, start, limit)
            end = match.end() if match else limit
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text
