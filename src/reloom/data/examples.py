"""What readers yield. A long document comes in parts, so that memory does not follow its size."""

import contextlib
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
    # What is not plain text, as a JSON object: `tool_calls`, `reasoning_content`, a result's
    # `tool_call_id` and `name`, and on the system turn, which may then have no text, the conversation's `tools`.
    # It has an empty `content` if the text is no more than the calls spelt out.
    extra: str = ""

    @property
    def fields(self) -> dict[str, Any]:
        return json.loads(self.extra) if self.extra else {}

    @property
    def has_tools(self) -> bool:
        return bool(self.extra) and not self.fields.keys().isdisjoint(("tools", "tool_calls"))


class Feedback(NamedTuple):
    """What is known of a conversation's last answer, for the objectives that do more than imitate it."""

    label: bool | None = True  # Whether it is good. None if a prompt came without one.
    rejected: Message | None = None  # A worse one.
    columns: str = "{}"  # The record, as JSON, for a reward.
    is_chat: bool = False  # Whether the record gave its prompt as turns.


class Conversation(NamedTuple):
    """A pair is one of two turns that was given without roles: `Conversation((context, response))`.

    Its messages are made only when they are asked for, since a corpus may have millions.
    """

    texts: tuple[str, ...]
    place: tuple[int, int] = (0, 0)  # Its file's number and its line, for messages about it.
    given: tuple[Message, ...] | None = None  # The messages, if it came with roles.
    feedback: Feedback | None = None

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


def as_messages(turns: Any, tools: Sequence[Any] = ()) -> tuple[Message, ...]:
    """Checks a caller's list of turns in OpenAI's form. `tools` go with the system turn, as they do in training."""
    if not isinstance(turns, list | tuple) or not turns:
        raise UserError('messages must be a list with at least one turn, as in [{"role": "user", "content": "Hi"}].')
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    if tools:
        system = messages.pop(0).content if messages[0].role == "system" else ""
        messages.insert(0, Message("system", system, extra=json.dumps({"tools": tools}, ensure_ascii=False)))
    return tuple(messages)


def _message(turn: Any, number: int) -> Message:
    if isinstance(turn, Message):
        return turn._replace(scored=False)
    fields = turn if isinstance(turn, Mapping) else {}
    calls = fields.get("tool_calls") or list(filter(None, [fields.get("function_call")]))
    content = "" if calls and fields.get("content") is None else fields.get("content")
    if not isinstance(content, str):
        raise UserError(f'message {number} has no text. Write it as {{"role": "user", "content": "Hi"}}.')
    role = {"developer": "system", "function": "tool"}.get(str(fields.get("role")), fields.get("role"))
    if role not in ROLES:
        raise UserError(f"message {number} has the role {role!r}. Use one of {', '.join(ROLES)}.")
    names = {"tool": ("tool_call_id", "name"), "assistant": ("reasoning_content",)}.get(role, ())
    extra: dict[str, Any] = {name: text for name in names if isinstance(text := fields.get(name), str) and text.strip()}
    if calls and role == "assistant":
        extra["tool_calls"] = [_call(call, number) for call in (calls if isinstance(calls, list) else [calls])]
    return Message(role, content, extra=json.dumps(extra, ensure_ascii=False) if extra else "")


def _call(call: Any, number: int) -> dict[str, Any]:
    """In the form that chat templates take, in which the arguments are an object."""
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UserError(f'message {number} has a tool call without a name. Give it as {{"function": {{"name": ...}}}}.')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):  # A model may have written something else.
            arguments = json.loads(arguments)
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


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
