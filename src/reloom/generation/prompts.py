"""A prompt as the model will see it: which turns are shown, and the window that slides over them."""

import bisect
import copy
import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

from reloom.data.examples import Message, Prompt
from reloom.data.templates.base import Frame, Template, system_turns, tail
from reloom.store.loading import LoadedModel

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
        # An encoder-decoder learns text as half a sequence of context and half a sequence that follows it.
        in_halves = has_encoder and loaded.template.kind == "text"
        stride = size // 2 if in_halves else max(size // 4, 2)
        frame = frame or loaded.template.with_kind("pairs" if has_encoder else loaded.template.kind).frame("x")
        frame = frame.with_framing(size + 1 - stride - size // 8)
        kept = max(size + 1 - stride - max(frame.framing, 1), 0)
        return cls(
            prefix=frame.prefix,
            suffix=frame.suffix,
            size=size,
            # An encoder must leave its decoder room from the start: sliding would restart the response.
            longest_prompt=kept if has_encoder else size - frame.framing,
            longest_response=stride if in_halves else size,
            kept=kept,
            keeps_response=bool(frame.suffix) and not has_encoder,
        )


class Window:
    """It fills a token at a time. Once it is full it slides by a fixed stride, and the model reads it afresh."""

    def __init__(self, loaded: LoadedModel, frame: Frame) -> None:
        self.rules = rules = WindowRules.of(loaded, frame if frame.context or frame.suffix else None)
        self._frame, self._written = frame, list[int]()
        self.was_cut = len(frame.ids) > len(rules.prefix) + rules.longest_prompt + len(rules.suffix)
        if self.was_cut:
            self.slide()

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
        self._frame = Frame(rules.prefix, tail(context, rules.kept - len(self._written)), rules.suffix)


def open_window(loaded: LoadedModel, prompt: Prompt) -> Window:
    """A conversation that is too long loses whole turns first, if the model can tell them apart."""
    window = _window(loaded, prompt)
    if window.was_cut and not isinstance(prompt, str) and loaded.template.has_roles:
        window = _window(loaded, _newest_turns(loaded, prompt))
        window.was_cut = True
    return window


def within_history(template: Template, messages: Sequence[Message]) -> tuple[Message, ...]:
    """The system turn, the last question, and at most `template.history` turns before it."""
    if template.history is None:
        return tuple(messages)
    starts = _starts(template, messages)
    start = next((start for start in starts if start >= len(messages) - 1 - template.history), starts[-1])
    return (*messages[: system_turns(messages)], *messages[start:])


def _newest_turns(loaded: LoadedModel, messages: Sequence[Message]) -> tuple[Message, ...]:
    """Of a conversation that is too long: the system turn, the last question, and as many turns before it as fit."""
    system = messages[: system_turns(messages)]
    starts = _starts(loaded.template, messages)[-loaded.model.max_len :]

    def fits(start: int) -> bool:
        window = _window(loaded, [*system, *messages[start:]])
        # With roles, the answer gets room too: sliding soon after would cut a turn in two.
        most = window.rules.kept + len(window.rules.prefix) + len(window.rules.suffix)
        return not window.was_cut and (len(window) <= most or not loaded.template.has_roles)

    return (*system, *messages[starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)] :])


class History:
    """The turns of a chat. `most` is how many earlier ones a prompt may hold; None is the model's own limit."""

    def __init__(self, loaded: LoadedModel, most: int | None = None) -> None:
        self._loaded = loaded
        self._template = loaded.template if most is None else loaded.template.with_history(most)
        self._turns: list[Message] = []
        self._has_warned = False

    def prompt(self, question: str) -> tuple[Message, ...]:
        turns = within_history(self._template, [*self._turns, Message("user", question)])
        fitting = _newest_turns(self._loaded, turns) if _window(self._loaded, turns).was_cut else turns
        if len(fitting) < len(turns) and not self._has_warned:
            logger.warning(
                "the conversation has outgrown the model's window, so its oldest turns are left out from now on."
            )
            self._has_warned = True
        return fitting

    def add(self, question: str, answer: str) -> None:
        """Some chat templates need an answer between two questions, so even an empty one is kept for them."""
        self._turns.append(Message("user", question))
        if answer.strip() or self._loaded.template.has_roles:
            self._turns.append(Message("assistant", answer))


def _window(loaded: LoadedModel, prompt: Prompt) -> Window:
    template = loaded.template.with_kind("pairs") if loaded.model.has_encoder else loaded.template
    return Window(loaded, template.frame(prompt))


def _starts(template: Template, messages: Sequence[Message]) -> list[int]:
    """Where what follows the system turn may begin."""
    first, anywhere = system_turns(messages), not template.has_roles
    return [first, *(i for i in range(first + 1, len(messages)) if anywhere or messages[i].role == "user")]


class TokenIds(NamedTuple):
    """A prompt that gets no framing."""

    ids: list[int]


@dataclasses.dataclass(frozen=True)
class EncodedPrompt:
    window: Window
    text: str
    begins_a_text: bool  # Whether what is written is a text of its own, and not more of the prompt.

    def __len__(self) -> int:
        return len(self.window)


Opening = EncodedPrompt


def open_prompt(loaded: LoadedModel, prompt: Prompt | TokenIds) -> EncodedPrompt:
    template = loaded.template
    if isinstance(prompt, TokenIds):
        ids, has_ends = prompt.ids, loaded.model.has_encoder and len(prompt.ids) > 1  # Its decoder starts at the last.
        window = Window(loaded, Frame(ids[:1], ids[1:-1], ids[-1:]) if has_ends else Frame([], ids, []))
        return EncodedPrompt(window, template.spelt(window.tokens), not loaded.tokenizer.token_bytes(ids[-1]))
    window = open_window(loaded, prompt)
    has_markers = template.has_roles and not isinstance(prompt, str)
    text = template.spelt(window.tokens) if has_markers else template.prompt_text(prompt)
    return EncodedPrompt(window, text, window.rules.keeps_response or loaded.kind == "pairs" or not text)
