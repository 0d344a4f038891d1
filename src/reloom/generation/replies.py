"""Tells a model's reasoning, its answer and its calls apart, as they are written."""

import json
import re
import secrets
from typing import Any, NamedTuple

from reloom.data.templates.forms import END_THINK, THINK, CallForm

Call = dict[str, Any]  # In OpenAI's form. A piece of one has its `index`, and only the first has an id and a name.


class Reply(NamedTuple):
    reasoning: str
    text: str
    calls: list[Call]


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
                safe = _safe_length(thought, END_THINK)
                thought, self._held = thought[:safe], thought[safe:]
        return thought, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        """Without the newlines that follow a tag."""
        if self._drops_newlines:
            text = text.lstrip("\n")
            self._drops_newlines = not text
        return text


class CallParser:
    """Gives the same calls wherever the text is cut. Their grammar lets no text come after the first."""

    def __init__(self, form: CallForm, follows_text: bool) -> None:
        """Unless a call `follows_text`, it counts only at the start."""
        self._trigger, self._follows_text = form.trigger, follows_text
        self._head = re.compile(rf'"name": ("(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{{4}})*"), "{form.key}": ')
        self._held, self._is_text, self._is_calling = "", False, False
        self._is_in_arguments = self._is_in_string = self._is_escaped = False
        self._depth = self.count = 0

    def push(self, piece: str, is_last: bool) -> tuple[str, list[Call]]:
        """The text and the pieces of calls that `piece` releases."""
        rest, self._held, text, pieces = self._held + piece, "", "", list[Call]()
        if not self._is_calling:
            if not (self._follows_text or self._trigger.startswith(rest[: len(self._trigger)])):
                self._is_text = True
            start = -1 if self._is_text else rest.find(self._trigger)
            if start < 0:
                safe = len(rest) if is_last or self._is_text else _safe_length(rest, self._trigger)
                self._held = rest[safe:]
                return rest[:safe], []
            text, rest, self._is_calling = rest[:start].rstrip("\n"), rest[start:], True
        while rest:
            if self._is_in_arguments:
                end = self._scan(rest)
                pieces = pieces or [{"index": self.count - 1, "function": {}}]
                pieces[-1]["function"]["arguments"] = rest[:end]
            elif head := self._head.search(rest):
                end, function = head.end(), {"name": json.loads(head[1], strict=False), "arguments": ""}
                identity = secrets.token_hex(5)[:9]  # Mistral's templates take no other length.
                pieces.append({"index": self.count, "id": identity, "type": "function", "function": function})
                self.count, self._is_in_arguments = self.count + 1, True
            else:
                end, self._held = len(rest), rest
            rest = rest[end:]
        return text, pieces

    def _scan(self, text: str) -> int:
        """How much of `text` belongs to the arguments."""
        for place, character in enumerate(text, 1):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            else:
                self._depth += (character in "{[") - (character in "}]")
            if not (self._depth or self._is_in_string):
                self._is_in_arguments = False
                return place
        return len(text)


class ReplyParser:
    def __init__(self, reasoning: ReasoningParser, calls: CallParser | None = None) -> None:
        self._reasoning, self._calls = reasoning, calls

    def push(self, piece: str, is_last: bool) -> Reply:
        thought, text = self._reasoning.push(piece, is_last)
        return Reply(thought, *(self._calls.push(text, is_last) if self._calls else (text, [])))

    def whole(self, text: str) -> Reply:
        """In place of `push`."""
        reply = self.push(text, is_last=True)
        return reply._replace(calls=[{key: call[key] for key in ("id", "type", "function")} for call in reply.calls])

    def finish_reason(self, given: str) -> str:
        return "tool_calls" if given == "stop" and self._calls and self._calls.count else given


def _safe_length(text: str, tag: str) -> int:
    """Of what cannot be the start of a tag, or the newlines before one."""
    begun = max(size for size in range(len(tag)) if text.endswith(tag[:size]))
    return len(text[: len(text) - begun].rstrip("\n"))
