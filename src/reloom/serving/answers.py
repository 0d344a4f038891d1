"""Puts a request's updates into OpenAI's shapes: one object, or the chunks of a stream."""

import time
import uuid
from collections.abc import Sequence
from typing import Any, ClassVar

from reloom.serving.worker import Ending, Update

Json = dict[str, Any]


class Answer:
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, model: str, choices: int, choices_a_prompt: int) -> None:
        self._header = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._choices, self._choices_a_prompt = choices, choices_a_prompt
        self._endings: dict[int, Ending] = {}
        self._begun: set[int] = set()

    @property
    def is_complete(self) -> bool:
        return len(self._endings) == self._choices

    def note(self, update: Update) -> None:
        if update.ending:
            self._endings[update.index] = update.ending

    def whole(self, updates: Sequence[Update]) -> Json:
        in_order = sorted(updates, key=lambda update: update.index)
        choices = [_choice(update.index, self._content(update), update.ending) for update in in_order]
        return {**self._header, "object": self.WHOLE_OBJECT, "choices": choices, "usage": self._usage()}

    def chunks(self, update: Update) -> list[Json]:
        is_first = update.index not in self._begun
        self._begun.add(update.index)
        choices = self._streamed_choices(update, is_first)
        return [{**self._header, "object": self.CHUNK_OBJECT, "choices": [choice]} for choice in choices]

    def usage_chunk(self) -> Json:
        return {**self._header, "object": self.CHUNK_OBJECT, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        prompt = sum(self._endings[index].prompt_tokens for index in range(0, self._choices, self._choices_a_prompt))
        completion = sum(ending.completion_tokens for ending in self._endings.values())
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _content(self, update: Update) -> Json:
        raise NotImplementedError

    def _streamed_choices(self, update: Update, is_first: bool) -> list[Json]:
        raise NotImplementedError


class CompletionAnswer(Answer):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, echoes: Sequence[str], choices_a_prompt: int) -> None:
        """`echoes` has the text to put before each choice."""
        super().__init__(model, len(echoes), choices_a_prompt)
        self._echoes = echoes

    def _content(self, update: Update) -> Json:
        return {"text": self._echoes[update.index] + update.text}

    def _streamed_choices(self, update: Update, is_first: bool) -> list[Json]:
        return [_choice(update.index, self._content(update) if is_first else {"text": update.text}, update.ending)]


class ChatAnswer(Answer):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, update: Update) -> Json:
        return {"message": {"role": "assistant", "content": update.text, "refusal": None}}

    def _streamed_choices(self, update: Update, is_first: bool) -> list[Json]:
        """The role and the finish reason get chunks of their own: some clients drop text that comes with them."""
        parts: list[tuple[object, Json, Ending | None]] = [
            (is_first, {"role": "assistant", "content": ""}, None),
            (update.text, {"content": update.text}, None),
            (update.ending, {}, update.ending),
        ]
        return [_choice(update.index, {"delta": delta}, ending) for is_due, delta, ending in parts if is_due]


def _choice(index: int, content: Json, ending: Ending | None) -> Json:
    choice = {"index": index, **content, "logprobs": None, "finish_reason": ending and ending.finish_reason}
    return {**choice, "prompt_was_cut": True} if ending and ending.prompt_was_cut else choice
