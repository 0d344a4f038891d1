"""Tells a model's reasoning from its answer, as they are written."""

from reloom.data.templates.forms import END_THINK, THINK


class ReasoningParser:
    """Gives the same parts wherever the text is cut. Reasoning counts only at the start of an answer."""

    def __init__(self, is_thinking: bool, is_answering: bool = False) -> None:
        """The prompt may have begun either."""
        self._is_thinking, self._is_answering = is_thinking, is_answering and not is_thinking
        self._held, self._drops_newlines = "", False

    def push(self, piece: str, is_last: bool) -> tuple[str, str]:
        """The reasoning and the answer that `piece` releases."""
        text, self._held, thought = self._held + piece, "", ""
        if not (self._is_thinking or self._is_answering):
            if text.lstrip().startswith(THINK):
                text, self._is_thinking, self._drops_newlines = text.lstrip().removeprefix(THINK), True, True
            elif THINK.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            else:
                self._is_answering = True
        if self._is_thinking:
            thought, closed, text = self._trimmed(text).partition(END_THINK)
            if closed:
                thought = thought.rstrip("\n")
                self._is_thinking, self._is_answering, self._drops_newlines = False, True, True
            elif not is_last:
                begun = max(size for size in range(len(END_THINK)) if thought.endswith(END_THINK[:size]))
                safe = len(thought[: len(thought) - begun].rstrip("\n"))
                thought, self._held = thought[:safe], thought[safe:]
        return thought, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        """Without the newlines that follow a tag."""
        if self._drops_newlines:
            text = text.lstrip("\n")
            self._drops_newlines = not text
        return text
