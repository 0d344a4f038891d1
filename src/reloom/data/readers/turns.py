"""Makes messages of turns: objects with a role, pairs of texts, or a transcript."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from reloom.data.examples import Conversation, Message
from reloom.data.readers.file_report import Counter, FileReport
from reloom.data.readers.layout import recognise
from reloom.data.readers.names import fold, is_named, listing, own_name, quoted
from reloom.data.readers.values import BadRecordError, Record, as_number, as_text, decoded, truth, with_numbers

_CALLS = ("functioncall", "toolcall")
_ARGUMENTS = ("arguments", "args", "input", "parameters")
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "chatbot", "ai", "model", *_CALLS),
    "tool": ("tool", "function", "functionresponse", "toolresponse", "observation", "ipython"),
}
ROLES = {name: role for role, spellings in _ROLES.items() for name in spellings}
_KEYS = {  # Each in order of preference.
    "role": ("role", "from", "speaker", "sender", "author"),
    "text": ("content", "value", "text", "parts", "message", "utterance"),
    "tool calls": ("toolcalls", "functioncall"),
    "reasoning": ("reasoningcontent", "reasoning", "thinking"),
    "weight": ("weight", "lossweight"),
    "flag": ("train", "training", "trainable", "learn", "loss", "lossmask", "reviewresult", "label"),
    "veto": ("masked", "deleted"),
    "id": ("messageid", "id", "uuid"),
    "parent": ("parentid", "parent", "parentmessageid", "parentmessageuuid", "replyto"),
    "replies": ("replies", "children"),
    "rank": ("rank",),
    "tool_call_id": ("toolcallid",),
    "name": ("name",),
}
_LABEL = "(Human|Assistant|USER|ASSISTANT|FUNCTION RESPONSE): ?"  # Those of Anthropic's and Glaive's transcripts.
_SPEAKER = re.compile(rf"(?:\A\s*+|(?<!\n)\n\n++| ?<\|endoftext\|>\s*+)(?:{_LABEL}|\Z)")
_MOST_UNKNOWN_ROLES = 10


@functools.lru_cache(1024)
def turn_keys(keys: tuple[str, ...], ignored: tuple[str, ...] = ()) -> dict[str, str]:
    """The key for each use."""
    kept = [key for key in reversed(keys) if not any(is_named(key, name) for name in ignored)]
    by_name = {own_name(key): key for key in kept}
    return {use: by_name[name] for use, names in _KEYS.items() for name in reversed(names) if name in by_name}


def speaker(value: Any) -> str:
    return str(value.get("role") if isinstance(value, dict) else value).strip()


def role_of(turn: Any) -> str | None:
    key = turn_keys(tuple(turn)).get("role") if isinstance(turn, dict) else None
    return None if key is None else ROLES.get(fold(speaker(turn[key])))


def is_turn(value: Any, of_any_role: bool = False) -> bool:
    if not isinstance(value, dict) or "role" not in (keys := turn_keys(tuple(value))):
        return False
    return ("text" in keys or "tool calls" in keys) and (of_any_role or role_of(value) is not None)


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool((first := _SPEAKER.match(value)) and first[1])


def is_exchange(value: Any) -> bool:
    if isinstance(value, dict):
        layout = recognise(tuple(value))
        return bool(layout.context) and all(isinstance(value[key], str) for key in layout.context)
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


class Turns:
    def __init__(self, file: FileReport) -> None:
        self._file, self._ignored = file, file.options.listed("ignore")
        self.assistants = {name.casefold() for name in file.options.listed("assistant")}
        self._plain_roles = {name: ROLES[name] for name in ROLES.keys() - {*_CALLS, *_ROLES["tool"], *self.assistants}}
        self.unknown: list[str] = []
        # For a path and keys that were seen to hold just a role and a text: those two keys, and the counters.
        self._plain: dict[tuple[str, ...], tuple[str, str, list[Counter]]] = {}

    def of(self, line: int, value: Any, path: str) -> list[Message]:
        """Of a list of turns, exchanges or texts, or of a transcript."""
        if isinstance(value, str):
            self._file.choose(f"'{path}' is split into turns at its speakers' labels")
            _, *parts = _SPEAKER.split(as_text(value, path))
            return [_said(ROLES[fold(name)], text) for name, text in zip(parts[::2], parts[1::2], strict=True) if name]
        if all(isinstance(item, str) for item in value):
            if value:
                self._file.choose(f"the texts in '{path}' are the user's and the assistant's in turn")
            return list(map(_said, itertools.cycle(("user", "assistant")), [as_text(text, path) for text in value]))
        return [message for item in value for message in self._item(line, item, path)]

    def _item(self, line: int, item: Any, path: str) -> list[Message]:
        if type(item) is dict and (known := self._plain.get((path, *item))):
            name, text = item[known[0]], item[known[1]]
            if type(name) is type(text) is str and (role := self._plain_roles.get(name)):
                for counts, use in known[2]:
                    counts[use] += 1
                return [Message(role, as_text(text, known[1]), role == "assistant")]
        if isinstance(item, dict) and "role" in turn_keys(tuple(item)):
            return self.turn(line, item, path)
        if not is_exchange(item):
            raise BadRecordError(f"'{path}' is not a list of objects with a role and content")
        if isinstance(item, list):
            return [_said("user", as_text(item[0], path)), _said("assistant", as_text(item[1], path))]
        layout = recognise(tuple(item))
        system = [key for use, key in layout.beside if use == "system turn"]
        parts = {"system": system, "user": layout.context, "assistant": [str(layout.text)]}
        uses = {key: f"{role} turn" for role, keys in parts.items() for key in keys}
        scored = self._is_scored(line, item, uses, True)
        self._file.account(item, uses, path)
        texts = {role: [as_text(item[key], f"{path}.{key}") for key in keys] for role, keys in parts.items()}
        *asked, answer = (_said(role, "\n\n".join(filter(str.strip, texts[role]))) for role in parts if parts[role])
        return [*asked, answer._replace(scored=scored)]

    def turn(self, line: int, turn: Record, path: str, more_uses: Sequence[str] = ()) -> list[Message]:
        """A turn is one message, after one for each tool result among its parts."""
        keys = turn_keys(tuple(turn), self._ignored)
        uses = {keys[use]: use for use in ("role", "text", *more_uses) if use in keys}
        name, content = speaker(turn.get(keys.get("role", ""))), turn.get(keys.get("text", ""))
        role, extra, results = self.role(line, name), dict[str, Any](), list[Message]()
        where = f"{path}.{keys.get('text')}".lstrip(".")
        if role == "tool" and isinstance(content, dict) and "parts" not in content:
            content = json.dumps(with_numbers(content), ensure_ascii=False)
        text = as_text(content, where) if type(content) is str else self.text(content, where, extra, results)
        scored = self._is_scored(line, turn, uses, role == "assistant")
        for use, key in keys.items():
            if use in ("tool calls", "reasoning") or (role == "tool" and use in ("tool_call_id", "name")):
                uses[key] = use if use in ("tool calls", "reasoning") else "tool result"
                if use == "tool calls" and (calls := decoded(turn[key])):
                    extra["tool_calls"] = self._calls(calls, f"{path}.{key}".lstrip("."))
                elif use != "tool calls" and (value := as_text(turn[key], key)).strip():
                    extra["reasoning_content" if use == "reasoning" else use] = value
        if fold(name) in _CALLS and isinstance(calls := decoded(text), list | dict) and _are_calls(calls):
            extra |= {
                "tool_calls": self._calls(calls, where),
                "content": "",
            }  # Where calls cannot be shown, the text is.
        counters = self._file.account(turn, uses, path)
        if len(uses) == 2 and "text" in keys and "flag" not in keys and len(self._plain) < 256:
            self._plain[path, *turn] = keys["role"], keys["text"], counters
        return results if results and not text else [*results, Message(role, text, scored, packed(extra))]

    def role(self, line: int, name: str) -> str:
        if name.casefold() in self.assistants:
            return "assistant"
        if role := ROLES.get(fold(name)):
            return role
        if name not in self.unknown and len(self.unknown) < _MOST_UNKNOWN_ROLES:
            self.unknown.append(name)
        which = f"the unknown role {listing(quoted([name]))}" if name in self.unknown else "further unknown roles"
        self._file.tally(line, f"Turns of {which}, read as the user's (-assistant NAME makes them answers)")
        return "user"

    def text(self, content: Any, path: str, extra: Record, results: list[Message]) -> str:
        """The text of content in parts. Calls and reasoning go to `extra`, and tools' results to `results`."""
        if isinstance(content, dict) and "parts" in content:
            self._file.account(content, {"parts": "text"}, path)
            content, path = content["parts"], f"{path}.parts"
        if not isinstance(content, list | dict):
            return as_text(content, path)
        parts = content if isinstance(content, list) else [content]
        return "".join(self._part(part, path, extra, results) for part in parts)

    def _part(self, part: Any, path: str, extra: Record, results: list[Message]) -> str:
        if not isinstance(part, dict):
            return as_text(part, path)
        keys = {fold(key): key for key, value in part.items() if value is not None}
        kind, text, used = fold(str(part.get("type"))), "", ["type"]
        if kind in ("tooluse", *_CALLS) and "functioncall" not in keys:
            extra.setdefault("tool_calls", []).extend(self._calls(part, path))
            return ""
        if key := keys.get("functioncall"):
            used.append("functioncall")
            extra.setdefault("tool_calls", []).extend(self._calls(part[key], f"{path}.{key}"))
        elif kind == "toolresult" or "functionresponse" in keys:
            used += ["content", "tooluseid", "functionresponse"]
            result = part.get(keys.get("functionresponse"), part)
            fields = result if isinstance(result, dict) else {"response": result}
            said = json.dumps(with_numbers(fields["response"]), ensure_ascii=False) if "response" in fields else None
            ids = {"tool_call_id": fields.get("tool_use_id"), "name": fields.get("name")}
            said = self.text(said or fields.get("content"), f"{path}.content", {}, [])
            results.append(Message("tool", said, extra=packed({key: id for key, id in ids.items() if id})))
        else:
            is_thought = kind in ("thinking", "reasoning") or part.get("thought") is True
            spellings = ("text", "value", "content", kind) if is_thought or kind in ("text", "none") else ("text",)
            if not (name := next((name for name in spellings if name in keys), None)):
                raise BadRecordError(f"'{path}' holds something other than text")
            used += [name, "thought"]
            text = as_text(part[keys[name]], path)
            if is_thought:
                extra["reasoning_content"], text = extra.get("reasoning_content", "") + text, ""
        self._file.account(part, {keys[name]: "content part" for name in used if name in keys}, path)
        return text

    def _calls(self, value: Any, path: str) -> list[Record]:
        """In the form that chat templates take, in which the arguments are an object."""
        if not _are_calls(value):
            raise BadRecordError(f"'{path}' holds a tool call without a name")
        calls, uses = [], dict.fromkeys(("id", "type", "function", "name", *_ARGUMENTS), "tool calls")
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function") or call
            self._file.account(call, uses, path)
            self._file.account(() if function is call else function, uses, f"{path}.function")
            given: Any = next((function[name] for name in _ARGUMENTS if function.get(name)), {})
            function = {"name": function["name"], "arguments": with_numbers(decoded(given))}
            calls.append(({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": function})
        return calls

    def _is_scored(self, line: int, turn: Record, uses: dict[str, str], scored: bool) -> bool:
        """Enters the turn's weights and flags in `uses`."""
        for use, key in turn_keys(tuple(turn), self._ignored).items():
            is_class = fold(key) == "label" and fold(str(turn[key])) not in ("true", "false", "good", "bad")
            if use in ("weight", "flag", "veto") and not is_class:
                uses[key] = "whether it is learnt"
                scored = scored and self._is_learnt(line, use, key, turn[key])
        return scored

    def _is_learnt(self, line: int, use: str, key: str, value: Any) -> bool:
        weight = as_number(value) if use == "weight" else None
        if truth(value) is (use == "veto") or (weight is not None and weight < 0):
            why = f"of {key} 0" if use == "weight" else f"whose '{key}' is {str(use == 'veto').lower()}"
            self._file.tally(line, f"Assistant turns {why}, kept as context only")
            return False
        if weight not in (None, 1):
            self._file.tally(line, f"Assistant turns whose '{key}' is neither 0 nor 1, learnt as if it were 1")
        return True

    def conversation(self, line: int, messages: Sequence[Message]) -> Iterator[Conversation]:
        """Without empty turns, and ending with its last answer."""
        spoken = [turn for turn in messages if turn.content.strip() or (turn.extra and turn.has_tools)]
        last = next((i for i in reversed(range(len(spoken))) if spoken[i].role == "assistant"), -1)
        if len(spoken) < len(messages):
            self._file.tally(line, "Conversations whose turns without text are skipped")
        if 0 <= last < len(spoken) - 1:
            self._file.tally(line, "Conversations whose unanswered last turns are skipped")
        if any(turn.scored for turn in spoken):
            yield Conversation.of(spoken[: last + 1], (self._file.number, line))

    def no_answer(self) -> BadRecordError:
        remedy = "Name the role that answers with -assistant NAME, or the answer's key with -columns CONTEXT,RESPONSE"
        if self.unknown:
            remedy = f"Say which of {listing(quoted(self.unknown))} answers with -assistant NAME"
        return BadRecordError("the conversation has no assistant turn with text", remedy)


def packed(extra: Record) -> str:
    return as_text(json.dumps(extra, ensure_ascii=False), next(iter(extra))) if extra else ""


def _said(role: str, text: str) -> Message:
    return Message(role, text, role == "assistant")


def _are_calls(value: Any) -> bool:
    calls = value if isinstance(value, list) else [value]
    functions = [call.get("function") or call if isinstance(call, dict) else None for call in calls]
    return bool(calls) and all(isinstance(f, dict) and isinstance(f.get("name"), str) for f in functions)
