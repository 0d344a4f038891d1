"""The built-in forms of tools, reasoning and system turns, for templates that have none.

The tags are Qwen's, which others parse.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from reloom.data.examples import Message

Turn = dict[str, Any]

THINK, END_THINK = "<think>", "</think>"
TOOLS_OPENING = "# Tools\n\n<tools>"
_TOOLS_CLOSING = (
    '\n</tools>\n\nTo call one, write:\n<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>'
)
JINJA_SYSTEM_IN_QUESTION = (  # It does what `system_in_question` does.
    "{% if (messages | length) > 1 and messages[0]['role'] == 'system' and messages[1]['role'] == 'user' %}"
    r"{% set opening = messages[0]['content'] + '\n\n' if messages[0]['content'] else '' %}"
    "{% set messages = [{'role': 'user', 'content': opening + messages[1]['content']}] + messages[2:] %}{% endif %}"
)


class CallForm(NamedTuple):
    """How a model writes a call: one JSON object of a name and arguments, between tags or bare."""

    opening: str = "<tool_call>\n"
    key: str = "arguments"
    closing: str = "\n</tool_call>"

    @classmethod
    def found_in(cls, text: str, name: str, arguments: dict[str, Any]) -> "CallForm | None":
        """That of a call in a text."""
        call = rf'\{{"name": "{name}", "(arguments|parameters)": {re.escape(_json(arguments))}\}}'
        if tagged := re.search(rf"(<tool_call>\s*){call}(\s*</tool_call>)", text):
            return cls(*tagged.groups())
        bare = re.search(rf"\n{call}<", text)
        return bare and cls("", bare[1], "")

    @property
    def is_tagged(self) -> bool:
        return bool(self.opening)

    @property
    def trigger(self) -> str:
        """Once this is written, a call has begun."""
        return self.opening.strip() or '{"name": "'

    @property
    def tail(self) -> str:
        return "}" + self.closing

    def head(self, name: str) -> str:
        """All that comes before the arguments."""
        return f'{self.opening}{{"name": {_json(name)}, "{self.key}": '


def as_turn(message: Message, escaped: Callable[[str], str] = str) -> Turn:
    """A message as chat templates take it."""

    def throughout(value: Any) -> Any:
        if isinstance(value, dict):
            return {escaped(key): throughout(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(throughout, value))
        return escaped(value) if isinstance(value, str) else value

    turn = {"role": message.role, "content": escaped(message.content)}
    return turn | throughout(message.fields) if message.extra else turn


def spell_tools(turns: Sequence[Turn], results: bool) -> list[Turn]:
    """Writes tools and calls into the turns' text. With `results`, those become the user's turns."""
    spelt: list[Turn] = []
    for index, given in enumerate(turns):
        turn = dict(given)
        if tools := turn.pop("tools", None):
            listed = "".join(f"\n{_json(tool)}" for tool in tools)
            turn["content"] += "\n\n" * bool(turn["content"]) + TOOLS_OPENING + listed + _TOOLS_CLOSING
        for call in turn.pop("tool_calls", ()):
            written = _json({name: call["function"][name] for name in ("name", "arguments")})
            turn["content"] += "\n" * bool(turn["content"]) + f"<tool_call>\n{written}\n</tool_call>"
        if results and turn["role"] == "tool":
            before = spelt.pop()["content"] + "\n" if index and turns[index - 1]["role"] == "tool" else ""
            turn = {"role": "user", "content": f"{before}<tool_response>\n{turn['content']}\n</tool_response>"}
        spelt.append(turn)
    return spelt


def system_in_question(turns: Sequence[Turn]) -> Sequence[Turn]:
    """The first turn's text opens the question that follows it, as in Gemma 3's template."""
    if len(turns) < 2 or turns[1]["role"] != "user":
        return turns
    system, question, *rest = turns
    opening = system["content"] and system["content"] + "\n\n"
    return [question | {"content": opening + question["content"]}, *rest]


def as_text(messages: Sequence[Message]) -> Sequence[Message]:
    """With tools and calls written out. Earlier reasoning is no part of a prompt."""
    if not any(message.extra for message in messages):
        return messages
    turns = spell_tools(list(map(as_turn, messages)), results=False)
    return [Message(old.role, turn["content"], old.scored) for old, turn in zip(messages, turns, strict=True)]


def answer_text(answer: Message) -> str:
    """All that a model writes for it, in the built-in forms."""
    return with_thought(answer.fields.get("reasoning_content", ""), as_text([answer])[0].content)


def with_thought(thought: str, text: str) -> str:
    return f"{THINK}\n{thought.strip()}\n{END_THINK}\n\n{text}" if thought.strip() else text


def split_thought(turn: Turn) -> tuple[str, Turn]:
    """An answer's reasoning, given apart or at the start of its text, and the answer without it."""
    bare = {name: value for name, value in turn.items() if name != "reasoning_content"}
    thought, closed, text = turn["content"].partition(END_THINK)
    if closed and "reasoning_content" not in turn:
        return thought.strip().removeprefix(THINK).strip(), bare | {"content": text.lstrip("\n")}
    return turn.get("reasoning_content", "").strip(), bare


def is_thinking(text: str) -> bool:
    """Whether the start of an answer has opened its reasoning, and not closed it."""
    return text.lstrip().startswith(THINK) and END_THINK not in text


def jinja_text(text: str) -> str:
    """A Jinja string literal, with only the escapes that llama.cpp's Jinja knows too."""
    return "'" + text.translate(str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"})) + "'"


def jinja_tools(lists_tools: bool, results: bool) -> str:
    """Jinja that does what `spell_tools` does."""
    listing = (
        "{% if tools %}{% set spelt.text = '' %}"
        r"{% for tool in tools %}{% set spelt.text = spelt.text + '\n' + (tool | tojson) %}{% endfor %}"
        "{% set spelt.text = " + f"{jinja_text(TOOLS_OPENING)} + spelt.text + {jinja_text(_TOOLS_CLOSING)}" + " %}"
        "{% if messages[0]['role'] == 'system' %}{% set own = messages[0]['content'] %}"
        r"{% set spelt.text = (own + '\n\n' if own else '') + spelt.text %}{% set messages = messages[1:] %}{% endif %}"
        "{% set messages = [{'role': 'system', 'content': spelt.text}] + messages %}{% endif %}"
    )
    result = (
        r"{% elif turn['role'] == 'tool' %}{% set spelt.text = '<tool_response>\n' + turn['content'] + '\n' %}"
        "{% if not loop.first and messages[loop.index0 - 1]['role'] == 'tool' %}"
        r"{% set spelt.text = spelt.turns[-1]['content'] + '\n' + spelt.text %}"
        "{% set spelt.turns = spelt.turns[:-1] %}{% endif %}"
        "{% set spelt.turns = spelt.turns + [{'role': 'user', 'content': spelt.text + '</tool_response>'}] %}"
    )
    calls = (
        "{% for turn in messages %}{% if turn['tool_calls'] %}{% set spelt.text = turn['content'] or '' %}"
        "{% for call in turn['tool_calls'] %}"
        r"""{% set spelt.text = spelt.text + ('\n' if spelt.text else '') + '<tool_call>\n{"name": ' """
        """+ (call['function']['name'] | tojson) + ', "arguments": ' """
        r"+ (call['function']['arguments'] | tojson) + '}\n</tool_call>' %}{% endfor %}"
        "{% set spelt.turns = spelt.turns + [{'role': turn['role'], 'content': spelt.text}] %}"
    )
    return (
        "{% set spelt = namespace(turns=[], text='') %}"
        + listing * lists_tools
        + calls
        + result * results
        + "{% else %}{% set spelt.turns = spelt.turns + [turn] %}{% endif %}{% endfor %}"
        "{% set messages = spelt.turns %}{% set tools = none %}"
    )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
