"""What every template offers."""

import abc
import dataclasses
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from reloom.data.examples import Conversation, Document, Example, Message, Prompt
from reloom.data.notes import Notes
from reloom.data.tokenizer import Tokenizer

ONLY_CALLS = "Conversations skipped that have no answer but 'tool_calls'"
_LOSSES = {"tools": "'tools' are", "tool_calls": "'tool_calls' are", "reasoning_content": "reasoning is"}


class Frame(NamedTuple):
    """A prompt's ids. One that is too long loses the start of its context."""

    prefix: list[int]  # The system turn, and what opens the next.
    context: list[int]
    suffix: list[int]  # What asks for an answer. It is empty if the context is to be continued.

    @property
    def ids(self) -> list[int]:
        return self.prefix + self.context + self.suffix

    @property
    def framing(self) -> int:
        return len(self.prefix) + len(self.suffix)


class Encoded(NamedTuple):
    ids: np.ndarray
    scored: np.ndarray  # For each id, whether the loss covers it.


@dataclasses.dataclass(frozen=True)
class Template(abc.ABC):
    """Every field but the tokenizer is plain JSON."""

    FORMAT: ClassVar[str]
    has_roles: ClassVar[bool] = True
    wraps_pairs: ClassVar[bool] = True  # Whether `wrap` gives the frame of a lone question.

    tokenizer: Tokenizer
    kind: str = "pairs"  # With 'pairs' a bare prompt is answered, and with 'text' it is continued.
    system: str | None = None  # The system turn of conversations that have none.
    # What the model was trained for. These change no id.
    history: int | None = None  # The most turns before a question. None if that is unknown.
    sampling: dict[str, float] = dataclasses.field(default_factory=dict, hash=False)  # Its source's own settings.

    def __post_init__(self) -> None:
        if self.kind not in ("pairs", "text") or not isinstance(self.system, str | None):
            raise ValueError("its kind must be 'pairs' or 'text', and its system turn must be text")
        if self.history is not None and not (type(self.history) is int and self.history >= 0):
            raise ValueError("its history must be a number of turns")
        if not isinstance(self.sampling, dict):
            raise ValueError("its sampling settings must be an object")

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}
        return {"format": self.FORMAT, **fields}

    @property
    def end_ids(self) -> tuple[int, ...]:
        """Any of these ends what a model writes. The first is the one that ends an answer in training."""
        return (self.tokenizer.special.end,)

    def with_system(self, system: str | None) -> Self:
        """None keeps the present system turn, and an empty text removes it."""
        return self if system is None else dataclasses.replace(self, system=system if system.strip() else None)

    def with_kind(self, kind: str) -> Self:
        return self if kind == self.kind else dataclasses.replace(self, kind=kind)

    def with_history(self, history: int | None) -> Self:
        return self if history == self.history else dataclasses.replace(self, history=history)

    def completed(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        if self.system is None:
            return tuple(messages)
        if not messages or messages[0].role != "system":
            return (Message("system", self.system), *messages)
        first, *rest = messages  # One with no text may be there only to carry the tools.
        return (first._replace(content=self.system) if first.extra and not first.content else first, *rest)

    @property
    def shown_fields(self) -> frozenset[str]:
        """Which of `tools`, `tool_calls` and `reasoning_content` it can show."""
        return frozenset()

    def adapt(self, example: Example, notes: Notes) -> Iterable[Example]:
        """What is encoded for an example that a reader gave. It is a pair only if `wrap` is all that it needs."""
        if isinstance(example, Document) or (example.is_pair and self.wraps_pairs and self.system is None):
            return (example,)
        return self._adapt(Conversation.of(self.completed(example.messages), example.place), notes)

    def _adapt(self, conversation: Conversation, notes: Notes) -> Iterable[Conversation]:
        if any(message.extra for message in conversation.messages):
            return showing(conversation, self.shown_fields, notes)
        return (conversation,)

    def as_asked(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        """The prompt that gives these adapted turns."""
        return tuple(messages)

    def histories(self, conversations: Iterable[Conversation]) -> Iterator[int]:
        """For each answer of some adapted conversations, the turns before its question, the system turn aside."""
        for conversation in conversations:
            if conversation.is_pair:
                yield 0
            else:
                turns = conversation.messages[system_turns(conversation.messages) :]
                yield from (max(index - 1, 0) for index, turn in enumerate(turns) if turn.scored)

    def wrap(self, context: list[int], is_answered: bool) -> Frame:
        """Frames ids that are to be answered, with one token on each side, or else continued."""
        _, start, sep, _ = self.tokenizer.special
        if is_answered:
            return Frame([start], context, [sep])
        return Frame([start] * (self.tokenizer.starts_text_prompts or not context), context, [])

    def frame(self, prompt: Prompt) -> Frame:
        """What precedes the first token to predict."""
        if not isinstance(prompt, str):
            return self._frame(self.completed(prompt))
        if self.kind == "text":
            return self.wrap(self.tokenizer.encode(prompt), is_answered=False)
        return self._frame(self.completed([Message("user", prompt)]))

    def prompt_text(self, prompt: Prompt) -> str:
        return prompt if isinstance(prompt, str) else self.spelt(self.frame(prompt).ids)

    def spelt(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with the names of control tokens written out."""
        tokenizer = self.tokenizer
        pieces = (tokenizer.token_bytes(token) or tokenizer.token_name(token).encode() for token in ids)
        return b"".join(pieces).decode(errors="replace")

    def spans(self, encoded: Encoded) -> list[tuple[str, bool]]:
        """The stretches of text that are scored and not, in order."""
        runs = itertools.groupby(zip(encoded.ids.tolist(), encoded.scored.tolist(), strict=True), lambda pair: pair[1])
        return [(self.spelt(token for token, _ in run), scored) for scored, run in runs]

    @abc.abstractmethod
    def encode(self, messages: Sequence[Message]) -> Encoded:
        """A whole conversation, in which each scored message's text and end token are scored."""

    @abc.abstractmethod
    def jinja(self, spell: Callable[[int], str]) -> str:
        """This template as a Hugging Face chat template. `spell` gives the spelling of a control id."""

    @abc.abstractmethod
    def _frame(self, messages: Sequence[Message]) -> Frame: ...


def showing(conversation: Conversation, shown: Collection[str], notes: Notes) -> list[Conversation]:
    """The conversation with only the `shown` fields, or nothing if no answer is left."""
    if not any(message.extra for message in conversation.messages):
        return [conversation]
    messages, lost = list[Message](), set[str]()
    for message in conversation.messages:
        fields = message.fields
        is_spelt_out = "content" in fields
        kept = {name: fields[name] for name in fields if (name if name in _LOSSES else "tool_calls") in shown}
        lost.update(fields.keys() - kept.keys() - ({"tool_calls"} if is_spelt_out else set()))
        message = message._replace(extra=json.dumps(kept, ensure_ascii=False) if kept else "")
        if message.content.strip() or message.has_tools:
            messages.append(message)
    for name, what in _LOSSES.items():
        if name in lost:
            notes.tally(
                *conversation.place, f"Conversations whose {what} left out, which only some chat templates show"
            )
    while messages and messages[-1].role != "assistant":
        messages.pop()
    if any(message.scored for message in messages):
        return [Conversation.of(messages, conversation.place)]
    notes.tally(*conversation.place, ONLY_CALLS)
    return []


def answered(prompt: list[int], response: list[int]) -> Encoded:
    ids = np.array(prompt + response, np.int32)
    return Encoded(ids, np.arange(len(ids)) >= len(prompt))


def system_turns(messages: Sequence[Message]) -> int:
    """How many system turns open a conversation."""
    return next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))


def tail(tokens: list[int], count: int) -> list[int]:
    return tokens[-count:] if count > 0 else []


def jinja_text(text: str) -> str:
    """A Jinja string literal, with only the escapes that llama.cpp's Jinja knows too."""
    return "'" + text.translate(str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"})) + "'"


def jinja_system(system: str | None) -> str:
    """Jinja that does what `Template.completed` does."""
    if system is None:
        return ""
    return (
        "{% if messages[0]['role'] != 'system' %}"
        f"{{% set messages = [{{'role': 'system', 'content': {jinja_text(system)}}}] + messages %}}"
        "{% endif %}"
    )
