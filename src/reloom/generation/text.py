"""From the bytes of tokens to text that is safe to show."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back a character until it is whole, and the start of a stop string until it turns out not to be one."""

    def __init__(self, stops: Sequence[str] = (), drop_first_space: bool = False) -> None:
        self._stops = stops
        self._drop_space = drop_first_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def push(self, piece: bytes) -> str:
        """The text that `piece` releases. Once a stop string is whole, `stopped` is set and the text ends before it."""
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._held + self._decoder.decode(piece)
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:  # The first to end wins, so that the result does not depend on where tokens divide the text.
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """What was held back in vain. An unfinished last character is dropped."""
        held, self._held = self._held, ""
        return held

    def _safe_length(self, text: str) -> int:
        starts = range(len(text))
        return next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
