"""The turns of a chat, as one context."""

import logging

from reloom.data.framing import join_turns
from reloom.generation.window import Window
from reloom.store.loading import LoadedModel

logger = logging.getLogger(__name__)


class Conversation:
    """`history` is how many earlier turns a context may hold; None is as many as fit."""

    def __init__(self, loaded: LoadedModel, history: int | None = None) -> None:
        self._loaded, self._history = loaded, history
        self._turns: list[str] = []
        self._has_warned = False

    def add(self, turn: str) -> None:
        if turn.strip():
            self._turns.append(turn)

    def context(self) -> str:
        """The newest turn, after as many whole earlier ones as the model's window holds."""
        if self._history is not None:
            del self._turns[: -self._history - 1]
        tokenizer = self._loaded.tokenizer
        while True:
            context = join_turns(tokenizer, self._turns)
            if len(self._turns) <= 1 or not Window(self._loaded, tokenizer.encode(context)).was_cut:
                return context
            del self._turns[0]
            if not self._has_warned:
                logger.warning(
                    "the conversation has outgrown the model's window, so its oldest turns are left out from now on."
                )
                self._has_warned = True
