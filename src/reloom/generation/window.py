"""The part of a prompt and its continuation that a model sees."""

import copy
import dataclasses
from typing import Self

from reloom.data.templates.base import Frame, tail
from reloom.store.loading import LoadedModel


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
