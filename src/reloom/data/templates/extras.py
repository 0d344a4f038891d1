"""Tools, tool calls and reasoning, which a template shows or leaves out with a note."""

import json
from collections.abc import Collection

from reloom.data.examples import Conversation, Message
from reloom.data.notes import Notes

ONLY_CALLS = "Conversations skipped that have no answer but 'tool_calls'"
_LOSSES = {"tools": "'tools' are", "tool_calls": "'tool_calls' are", "reasoning_content": "reasoning is"}


def showing(conversation: Conversation, shown: Collection[str], notes: Notes) -> list[Conversation]:
    """The conversation with only the `shown` fields, or nothing if no answer is left."""
    if not any(message.extra for message in conversation.messages):
        return [conversation]
    messages, lost = list[Message](), set[str]()
    for message in conversation.messages:
        fields = message.fields
        is_spelt_out = "content" in fields
        kept = {name: fields[name] for name in fields if (name if name in _LOSSES else "tool_calls") in shown}
        lost.update(fields.keys() - kept.keys() - ({"tool_calls"} if is_spelt_out else set()))
        message = message._replace(extra=json.dumps(kept, ensure_ascii=False) if kept else "")
        if message.content.strip() or message.has_tools:
            messages.append(message)
    for name, what in _LOSSES.items():
        if name in lost:
            notes.tally(
                *conversation.place, f"Conversations whose {what} left out, which only some chat templates show"
            )
    while messages and messages[-1].role != "assistant":
        messages.pop()
    if any(message.scored for message in messages):
        return [Conversation(tuple(messages), conversation.place)]
    notes.tally(*conversation.place, ONLY_CALLS)
    return []
