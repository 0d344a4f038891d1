"""A prompt as the model will see it: which turns are shown, and the window that slides over them."""

import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from reloom.data.examples import Message, Prompt, as_messages
from reloom.data.templates.base import Frame, Template, system_turns, tail
from reloom.data.templates.forms import THINK, is_thinking, split_thought
from reloom.data.truncation import Fitted, cut_framing, fit, turn_starts
from reloom.store.loading import LoadedModel

if TYPE_CHECKING:
    from reloom.generation.constraints import Constraint

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class WindowRules:
    """All that `Window` goes by, as plain data, so that an exported model can slide as Reloom does."""

    prefix: list[int]
    suffix: list[int]
    size: int
    longest_prompt: int  # Unframed. A longer one is cut to its last `kept` tokens.
    longest_response: int  # The window slides when this many have been written in it, or when it is full.
    kept: int  # Of the context and the response together.
    keeps_response: bool  # Whether what was written stays after the suffix on sliding, or joins the context.

    @classmethod
    def of(cls, loaded: LoadedModel, frame: Frame | None = None) -> Self:
        """By default, for a bare prompt."""
        size, has_encoder = loaded.model.max_len, loaded.model.has_encoder
        stride = _stride(loaded)
        frame = cut_framing(frame or _template(loaded).frame("x"), _most_framing(loaded))
        kept = max(size + 1 - stride - max(frame.framing, 1), 0)
        return cls(
            prefix=frame.prefix,
            suffix=frame.suffix,
            size=size,
            # An encoder must leave its decoder room from the start: sliding would restart the response.
            longest_prompt=kept if has_encoder else size - frame.framing,
            longest_response=stride if _is_in_halves(loaded) else size,
            kept=kept,
            keeps_response=bool(frame.suffix) and not has_encoder,
        )

    @property
    def framing(self) -> int:
        return len(self.prefix) + len(self.suffix)

    def admits(self, frame: Frame) -> bool:
        return frame.framing + len(frame.context) <= self.framing + self.longest_prompt


class Window:
    """It fills a token at a time. Once it is full it slides by a fixed stride, and the model reads it afresh."""

    def __init__(self, loaded: LoadedModel, prompt: Prompt | Frame) -> None:
        """A conversation that is too long loses whole turns first, if the model can tell them apart."""
        self._template, self._written = _template(loaded), list[int]()
        self._frame = frame = prompt if isinstance(prompt, Frame) else self._template.frame(prompt)
        self.rules = WindowRules.of(loaded, frame if frame.context or frame.suffix else None)
        self.was_cut = not self.rules.admits(frame)
        if self.was_cut:
            turns = prompt if self._template.has_roles and not isinstance(prompt, str) else frame
            self._frame = _fitted(loaded, turns, self.rules).frame
            self.rules = WindowRules.of(loaded, self._frame)

    def __len__(self) -> int:
        return self.prompt_length + len(self._written)

    @property
    def tokens(self) -> list[int]:
        return self._frame.ids + self._written

    @property
    def prompt_length(self) -> int:
        return self._frame.framing + len(self._frame.context)

    @property
    def context_places(self) -> range:
        """Where the prompt's own tokens lie, between its framing."""
        return range(len(self._frame.prefix), self.prompt_length - len(self._frame.suffix))

    @property
    def room(self) -> int:
        """How many more tokens the model can predict before the window must slide."""
        return min(self.rules.size + 1 - len(self), self.rules.longest_response - len(self._written))

    def copy(self) -> Self:
        other = copy.copy(self)
        other._written = list(self._written)
        return other

    def append(self, token: int) -> None:
        self._written.append(token)

    def slide(self) -> None:
        """Keeps the framing and a tail. What was written joins the context, unless it is a decoder's response."""
        rules, context = self.rules, self._frame.context
        if not rules.keeps_response:
            context, self._written = context + self._written, []
        self._written = tail(self._written, rules.kept)
        frame, room = Frame(rules.prefix, context, rules.suffix), rules.framing + rules.kept - len(self._written)
        self._frame = fit(self._template, frame, room, most_framing=rules.framing).frame


def within_history(template: Template, messages: Sequence[Message]) -> tuple[Message, ...]:
    """The system turn, the last question, and at most `template.history` turns before it."""
    if template.history is None:
        return tuple(messages)
    starts = turn_starts(template, messages)
    start = next((start for start in starts if start >= len(messages) - 1 - template.history), starts[-1])
    return (*messages[: system_turns(messages)], *messages[start:])


class History:
    """The turns of a chat."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._turns: list[Message] = []
        self._has_warned = False
        self.awaited: list[dict[str, Any]] = []  # The calls that have no result yet.

    def prompt(self, question: str) -> tuple[Message, ...]:
        """While a call is awaited, `question` is its result."""
        turns = within_history(self._loaded.template, [*self._turns, self._turn(question)])
        frame = _template(self._loaded).frame(turns)
        rules = WindowRules.of(self._loaded, frame)
        fitting = turns if rules.admits(frame) else _fitted(self._loaded, turns, rules).messages
        if len(fitting) < len(turns) and not self._has_warned:
            logger.warning(
                "the conversation has outgrown the model's window, so its oldest turns are left out from now on."
            )
            self._has_warned = True
        return fitting

    def add(self, question: str, answer: str, calls: Sequence[dict[str, Any]] = ()) -> None:
        """Some chat templates need an answer between two questions, so even an empty one is kept for them."""
        if answer.lstrip().startswith(THINK):  # The server's clients get the reasoning apart, and do not send it back.
            answer = split_thought({"content": answer})[1]["content"]
        self.add_unanswered(question)
        if calls or answer.strip() or self._loaded.template.has_roles:
            self._turns += as_messages([{"role": "assistant", "content": answer, "tool_calls": list(calls)}])
        self.awaited = list(calls)

    def add_unanswered(self, question: str) -> None:
        self._turns.append(self._turn(question))
        del self.awaited[:1]

    def _turn(self, text: str) -> Message:
        if not self.awaited:
            return Message("user", text)
        return as_messages([{"role": "tool", "content": text, "tool_call_id": self.awaited[0]["id"]}])[0]


class TokenIds(NamedTuple):
    """A prompt that gets no framing."""

    ids: list[int]


@dataclasses.dataclass(frozen=True)
class Chat:
    """A conversation, with what a request may change in its framing."""

    messages: Sequence[Message]
    variables: Mapping[str, Any]  # For a chat template.
    asks: bool = True  # Whether it ends with what asks for an answer.
    begun: Message | None = None  # The start of that answer.


@dataclasses.dataclass(frozen=True)
class EncodedPrompt:
    window: Window
    text: str
    begins_a_text: bool  # Whether what is written is a text of its own, and not more of the prompt.
    is_thinking: bool = False  # Whether it ends within the model's reasoning.
    begun: Sequence[int] = ()  # The start of an answer, if it ends with one.
    constraint: "Constraint | None" = None

    def __len__(self) -> int:
        return len(self.window)


AnyPrompt = Prompt | TokenIds | Chat


def is_answered(template: Template, prompt: AnyPrompt) -> bool:
    """Whether the model is asked for an answer, which has an end, rather than for more of a text."""
    return template.kind == "pairs" or (template.converses and not isinstance(prompt, str | TokenIds))


def open_prompt(loaded: LoadedModel, prompt: AnyPrompt) -> EncodedPrompt:
    if isinstance(prompt, Chat):
        return _open_chat(
            dataclasses.replace(loaded, template=loaded.template.with_variables(prompt.variables)), prompt
        )
    template = loaded.template
    if isinstance(prompt, TokenIds):
        ids, has_ends = prompt.ids, loaded.model.has_encoder and len(prompt.ids) > 1  # Its decoder starts at the last.
        window = Window(loaded, Frame(ids[:1], ids[1:-1], ids[-1:]) if has_ends else Frame([], ids, []))
        return EncodedPrompt(window, template.spelt(window.tokens), not loaded.tokenizer.token_bytes(ids[-1]))
    window = Window(loaded, prompt)
    has_markers = template.has_roles and not isinstance(prompt, str)
    text = template.spelt(window.tokens) if has_markers else template.prompt_text(prompt)
    return EncodedPrompt(window, text, window.rules.keeps_response or loaded.kind == "pairs" or not text)


def _open_chat(loaded: LoadedModel, chat: Chat) -> EncodedPrompt:
    template = _template(loaded)
    window = Window(loaded, chat.messages if chat.asks else template.unasked(chat.messages))
    is_open = template.has_roles and chat.asks and template.spelt(window.tokens).rstrip().endswith(THINK)
    begun = template.begun(chat.messages, chat.begun) if chat.begun else []
    for token in begun:
        window.append(token)
    if window.room <= 0:
        window.slide()
        window.was_cut = True
    text = template.spelt(window.tokens) if template.has_roles else template.prompt_text(chat.messages)
    begins_a_text = (window.rules.keeps_response or loaded.kind == "pairs" or not text) and not begun
    return EncodedPrompt(window, text, begins_a_text, is_thinking(THINK * is_open + template.spelt(begun)), begun)


def _fitted(loaded: LoadedModel, prompt: Sequence[Message] | Frame, rules: WindowRules) -> Fitted:
    longest, template = rules.framing + rules.longest_prompt, _template(loaded)
    # With roles, the answer gets room too: sliding soon after would cut a turn in two.
    room = rules.framing + rules.kept if template.has_roles or isinstance(prompt, Frame) else longest
    return fit(template, prompt, room, longest, _most_framing(loaded))


def _template(loaded: LoadedModel) -> Template:
    return loaded.template.with_kind("pairs") if loaded.model.has_encoder else loaded.template


def _is_in_halves(loaded: LoadedModel) -> bool:
    """An encoder-decoder learns text as half a sequence of context and half a sequence that follows it."""
    return loaded.model.has_encoder and loaded.template.kind == "text"


def _stride(loaded: LoadedModel) -> int:
    size = loaded.model.max_len
    return size // 2 if _is_in_halves(loaded) else max(size // 4, 2)


def _most_framing(loaded: LoadedModel) -> int:
    """However long the system turn is, an eighth of the window is left for the rest of the prompt."""
    size = loaded.model.max_len
    return size + 1 - _stride(loaded) - size // 8
