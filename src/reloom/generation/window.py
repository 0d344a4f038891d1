"""The part of a prompt and its continuation that a model sees."""

from collections.abc import Sequence

from reloom.data.framing import frame_prompt
from reloom.store.loading import LoadedModel


class Window:
    """It fills a token at a time. Once it is full it slides by a fixed stride, and the model reads it afresh."""

    def __init__(self, loaded: LoadedModel, prompt: Sequence[int]) -> None:
        self._tokenizer, self._size = loaded.tokenizer, loaded.model.max_len
        self._has_encoder = loaded.model.has_encoder
        self._kind = "pairs" if self._has_encoder else loaded.kind
        # An encoder-decoder learns text as half a row of context and half a row that follows it.
        self._in_halves = self._has_encoder and loaded.kind == "text"
        self._stride = self._size // 2 if self._in_halves else max(self._size // 4, 2)
        framing = len(frame_prompt(self._tokenizer, [], self._kind))
        self._kept = max(self._size + 1 - self._stride - framing, 0)
        self._written: list[int] = []
        self._set_context(prompt)
        # An encoder must leave its decoder room from the start: sliding would restart the response.
        self.was_cut = len(prompt) > self._kept if self._has_encoder else len(self) > self._size
        if self.was_cut:
            self.slide()

    def __len__(self) -> int:
        return len(self._prompt) + len(self._written)

    @property
    def tokens(self) -> list[int]:
        return self._prompt + self._written

    @property
    def prompt_length(self) -> int:
        return len(self._prompt)

    @property
    def room(self) -> int:
        """How many more tokens the model can predict before the window must slide."""
        room = self._size + 1 - len(self)
        return min(room, self._stride - len(self._written)) if self._in_halves else room

    def append(self, token: int) -> None:
        self._written.append(token)

    def slide(self) -> None:
        """Keeps the framing and a tail. What was written joins the context, unless it is a decoder's response."""
        if self._kind == "pairs" and not self._has_encoder:
            self._written = _tail(self._written, self._kept)
            self._set_context(_tail(self._context, self._kept - len(self._written)))
        else:
            self._set_context(_tail(self._context + self._written, self._kept))
            self._written = []

    def _set_context(self, context: Sequence[int]) -> None:
        self._context = list(context)
        self._prompt = frame_prompt(self._tokenizer, context, self._kind)


def _tail(tokens: list[int], count: int) -> list[int]:
    return tokens[-count:] if count else []
