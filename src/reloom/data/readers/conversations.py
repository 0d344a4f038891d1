"""Reads the turns of a JSON conversation, in the shapes and with the names of roles that are common."""

import json
from collections.abc import Sequence
from typing import Any

from reloom.data.examples import Conversation, Message
from reloom.data.readers.input_file import InputFile

_ANSWERING_ROLES = ("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "chatbot", "ai", "model")
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "tool": "tool"}
_ROLES |= dict.fromkeys(_ANSWERING_ROLES, "assistant")
_TOOL_RESULTS = ("function", "function_response", "observation", "ipython")


class BadRecordError(Exception):
    """Its arguments are the problem and, perhaps, the remedy."""


def is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = _folded(value)
    return _role(fields) in _ROLES and not fields.keys().isdisjoint(("content", "value"))


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value[:10]))


def conversation(file: InputFile, line: int, before: Sequence[Any], talk: Any) -> Sequence[Conversation]:
    """`talk` and each of `before` is a list of turns or a text. What comes before is context only."""
    earlier = [turn._replace(scored=False) for part in before for turn in _turns(part, "user")]
    later = _turns(talk, "assistant")
    context, spoken = ([turn for turn in turns if turn.content.strip()] for turns in (earlier, later))
    answers = [index for index, turn in enumerate(spoken) if turn.role == "assistant"]
    if not answers:
        raise BadRecordError("the conversation has no assistant turn with text")
    if len(context) + len(spoken) < len(earlier) + len(later):
        file.tally(line, "Conversations whose turns without text are skipped")
    if answers[-1] < len(spoken) - 1:
        file.tally(line, "Conversations whose unanswered last turns are skipped")
    for index in answers:
        if not spoken[index].scored:
            file.tally(line, "Assistant turns of weight 0, kept as context only")
    if not any(turn.scored for turn in spoken):
        return ()
    return (Conversation((*context, *spoken[: answers[-1] + 1]), (file.number, line)),)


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


def _turns(part: Any, role_of_text: str) -> list[Message]:
    if not isinstance(part, list):
        return [Message(role_of_text, as_text(part, "a message"), True)]
    if not all(isinstance(message, dict) for message in part):
        raise BadRecordError("the conversation is not a list of objects with a role and content")
    return [_turn(_folded(message)) for message in part]


def _turn(fields: dict[str, Any]) -> Message:
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise BadRecordError("a message holds something other than text")
        content = "".join(as_text(part["text"], "a message") for part in content)
    role = _ROLES.get(_role(fields), "tool" if _role(fields) in _TOOL_RESULTS else "user")
    scored = role == "assistant" and fields.get("weight") not in ("0", "0.0", False)
    return Message(role, as_text(content, "a message"), scored)


def _folded(message: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().casefold(): value for key, value in message.items()}


def _role(fields: dict[str, Any]) -> str:
    return str(fields.get("role", fields.get("from"))).strip().casefold()
