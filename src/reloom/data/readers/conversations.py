"""Makes pairs of a JSON conversation: each assistant turn answers the turns before it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from reloom.data.examples import Example
from reloom.data.readers.input_file import InputFile

MAX_TURNS = 100  # In one context. Without a limit, a conversation's size would count squared.
_ANSWERING_ROLES = ("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "chatbot", "ai", "model")
_ROLES = {"system", "developer", "user", "human", "tool", *_ANSWERING_ROLES}


class BadRecordError(Exception):
    """Its arguments are the problem and, perhaps, the remedy."""


class _Turn(NamedTuple):
    text: str
    answers: bool
    counts: bool = True  # False for a weight of 0, which marks an answer that is not to be learnt.


def is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = _folded(value)
    return _role(fields) in _ROLES and not fields.keys().isdisjoint(("content", "value"))


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value[:10]))


def answered_turns(file: InputFile, line: int, before: Sequence[Any], talk: Any, turn_break: str) -> Iterator[Example]:
    """`talk` and each of `before` is a list of turns or a text. What comes before is context only."""
    turns = [_Turn(turn.text, False) for part in before for turn in _turns(part)] + _turns(talk)
    spoken = [turn for turn in turns if turn.text.strip()]
    answers = [index for index, turn in enumerate(spoken) if turn.answers]
    if not answers:
        raise BadRecordError("the conversation has no assistant turn with text")
    if len(spoken) < len(turns):
        file.tally(line, "Conversations whose turns without text are skipped")
    if answers[-1] < len(spoken) - 1:
        file.tally(line, "Conversations whose unanswered last turns are skipped")
    for index in answers:
        if not spoken[index].counts:
            file.tally(line, "Assistant turns of weight 0, kept as context only")
            continue
        if index > MAX_TURNS:
            file.tally(line, f"Contexts cut to their last {MAX_TURNS} turns")
        context = turn_break.join(turn.text for turn in spoken[max(0, index - MAX_TURNS) : index])
        yield Example(context, spoken[index].text)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        try:
            if not value.isascii():
                value.encode()
        except UnicodeEncodeError:
            raise BadRecordError(f"{what} holds half of a surrogate pair, which is no character") from None
        return value
    if isinstance(value, list | dict):
        raise BadRecordError(f"{what} is not text", "Point -columns at text, as in question,answers.text.0")
    return "" if value is None else json.dumps(value)


def _turns(part: Any) -> list[_Turn]:
    if not isinstance(part, list):
        return [_Turn(as_text(part, "a message"), True)]
    if not all(isinstance(message, dict) for message in part):
        raise BadRecordError("the conversation is not a list of objects with a role and content")
    return [_turn(_folded(message)) for message in part]


def _turn(fields: dict[str, Any]) -> _Turn:
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise BadRecordError("a message holds something other than text")
        content = "".join(as_text(part["text"], "a message") for part in content)
    counts = fields.get("weight") not in ("0", "0.0", False)
    return _Turn(as_text(content, "a message"), _role(fields) in _ANSWERING_ROLES, counts)


def _folded(message: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().casefold(): value for key, value in message.items()}


def _role(fields: dict[str, Any]) -> str:
    return str(fields.get("role", fields.get("from"))).strip().casefold()
