"""Makes messages of turns: objects with a role, pairs of texts, reply trees, and scripts with a turn in each row."""

import collections
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from reloom.data.examples import Conversation, Message
from reloom.data.readers.files import Counter, Report, listing, quoted
from reloom.data.readers.schemas import LINKS, Layout, fold, is_named, match, own_name
from reloom.data.readers.transcripts import split_turns
from reloom.data.readers.values import (
    BadRecordError,
    Record,
    as_number,
    as_text,
    decoded,
    records_in,
    truth,
    with_numbers,
)

MAX_SCRIPT_TURNS = 100  # Where nothing tells where a conversation ends.
_OPEN_CONVERSATIONS = 1000  # Of a log in which they interleave.
_CALLS = ("functioncall", "toolcall")
_ARGUMENTS = ("arguments", "args", "input", "parameters")
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "customer", "client", "caller", "visitor"),
    "assistant": ("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "chatbot", "ai", "model", *_CALLS),
    "tool": ("tool", "function", "functionresponse", "toolresponse", "observation", "ipython"),
}
_DESK = ("agent", "support", "supportagent", "operator", "representative", "rep", "advisor", "staff", "helpdesk")
ROLES = {name: role for role, names in _ROLES.items() for name in names} | dict.fromkeys(_DESK, "assistant")
_KEYS = {  # Each in order of preference.
    "role": ("role", "from", "speaker", "sender", "sendername", "author"),
    "text": ("content", "value", "text", "parts", "message", "utterance", "body"),
    "tool calls": ("toolcalls", "functioncall"),
    "reasoning": ("reasoningcontent", "reasoning", "thinking"),
    "weight": ("weight", "lossweight"),
    "flag": ("train", "training", "trainable", "learn", "loss", "lossmask", "reviewresult", "label"),
    "verdict": ("feedback", "thumbs", "vote", "rating", "reaction"),
    "veto": ("masked", "deleted"),
    **{use: tuple(names.split("|")) for use, names in LINKS.items()},
    "replies": ("replies", "children"),
    "rank": ("rank",),
    "tool_call_id": ("toolcallid",),
    "name": ("name",),
}
_MOST_UNKNOWN_ROLES = 10


@functools.lru_cache(1024)
def turn_keys(keys: tuple[str, ...], ignored: tuple[str, ...] = ()) -> dict[str, str]:
    """The key for each use."""
    kept = [key for key in reversed(keys) if not any(is_named(key, name) for name in ignored)]
    by_name = {own_name(key): key for key in kept}
    return {use: by_name[name] for use, names in _KEYS.items() for name in reversed(names) if name in by_name}


def speaker(value: Any) -> str:
    return str(value.get("role", value.get("name")) if isinstance(value, dict) else value).strip()


def role_of(turn: Any) -> str | None:
    key = turn_keys(tuple(turn)).get("role") if isinstance(turn, dict) else None
    return None if key is None else ROLES.get(fold(speaker(turn[key])))


def is_turn(value: Any, of_any_role: bool = False) -> bool:
    if not isinstance(value, dict) or "role" not in (keys := turn_keys(tuple(value))):
        return False
    return ("text" in keys or "tool calls" in keys) and (of_any_role or role_of(value) is not None)


def exchange(value: Any) -> Layout | None:
    """That of an object which is a plain pair."""
    layout = match(tuple(value)) if isinstance(value, dict) else None
    if layout and layout.context and layout.name not in ("script", "reply tree"):
        return layout if all(isinstance(value[key], str) for key in layout.context) else None
    return None


def thumbs(use: str, key: str, value: Any) -> bool | None:
    """Whether a turn's key marks it as good. A rating of 1 may be the worst of five."""
    is_scale = own_name(key) == "rating" and as_number(value) is not None and not isinstance(value, bool)
    return truth(value) if (use == "verdict" or own_name(key) == "label") and not is_scale else None


def tree_nodes(value: Any) -> list[Any]:
    """The turns of a value that is a reply tree, else none."""
    nodes = records_in(value) or [value]
    for turn in (_unwrapped(node) for node in nodes[:3] if isinstance(node, dict)):
        keys = turn_keys(tuple(turn))
        has_links = "id" in keys and "parent" in keys and nodes[0] is not value
        if (has_links or records_in(turn.get(keys.get("replies", "")))) and is_turn(turn):
            return nodes
    return []


class Turns:
    def __init__(self, file: Report) -> None:
        self._file, self._ignored = file, file.options.listed("ignore")
        self._assistants = {_spoken(name) for name in file.options.listed("assistant")}
        self._roles = ROLES | dict.fromkeys(_DESK if self._assistants else (), "user")  # The other side may be named.
        special = {*_CALLS, *_ROLES["tool"], *self._assistants}
        self._plain_roles = {name: role for name, role in self._roles.items() if name not in special}
        self._unknown: list[str] = []
        # For a path and keys that were seen to hold just a role and a text: those two keys, and the counters.
        self._plain: dict[tuple[str, ...], tuple[str, str, list[Counter]]] = {}

    def of(self, line: int, value: Any, path: str) -> list[Message]:
        """Of a list of turns, exchanges or texts, or of a text with markers."""
        if isinstance(value, str):
            self._file.choose(f"'{path}' is split into turns at its template's markers or its speakers' labels")
            turns = split_turns(as_text(value, path))
            return [_said(self.role(line, name), text)._replace(extra=packed(extra)) for name, text, extra in turns]
        if isinstance(value, dict):
            value = [value]
        if not any(isinstance(item, list | dict) for item in value):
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
        if isinstance(item, list) and len(item) == 2:
            return [_said("user", as_text(item[0], path)), _said("assistant", as_text(item[1], path))]
        if not (layout := exchange(item)):
            raise BadRecordError(f"'{path}' is not a list of objects with a role and content")
        system = [key for use, key in layout.beside if use == "system turn"]
        parts = {"system": system, "user": layout.context, "assistant": [layout.response]}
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
            extra |= {"tool_calls": self._calls(calls, where), "content": ""}
        counters = self._file.account(turn, uses, path)
        if len(uses) == 2 and "text" in keys and not {"flag", "verdict"} & {*keys} and len(self._plain) < 256:
            self._plain[path, *turn] = keys["role"], keys["text"], counters
        return results if results and not text else [*results, Message(role, text, scored, packed(extra))]

    def known_role(self, name: str) -> str | None:
        return "assistant" if _spoken(name) in self._assistants else self._roles.get(fold(name))

    def role(self, line: int, name: str) -> str:
        if role := self.known_role(name):
            return role
        if name not in self._unknown and len(self._unknown) < _MOST_UNKNOWN_ROLES:
            self._unknown.append(name)
        which = f"the unknown role {listing(quoted([name]))}" if name in self._unknown else "further unknown roles"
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
            is_class = is_class or (use == "verdict" and truth(turn[key]) is None)
            if use in ("weight", "flag", "verdict", "veto") and not is_class:
                uses[key] = "whether it is learnt"
                scored = scored and self._is_learnt(line, use, key, turn[key])
        return scored

    def _is_learnt(self, line: int, use: str, key: str, value: Any) -> bool:
        weight = as_number(value) if use == "weight" else None
        if truth(value) is (use == "veto") or (weight is not None and weight < 0):
            why = f"of {key} 0" if use == "weight" else f"that '{key}' marks as bad"
            hint = "" if thumbs(use, key, value) is None else f" ({self._file.hint('kto')})"
            self._file.tally(line, f"Assistant turns {why}, kept as context only{hint}")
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

    def no_answer(self, line: int) -> Exception:
        problem = "the conversation has no assistant turn with text"
        if self._unknown and not (self._assistants or self._file.options.skip_bad_lines):
            return self._file.refusal(line, problem, assistant_readings(self._file, self._unknown))
        remedy = "Name the role that answers with -assistant NAME, or the answer's key with -columns CONTEXT,RESPONSE"
        return BadRecordError(problem, remedy)


class _Node(NamedTuple):
    line: int
    messages: list[Message]
    parent: object
    rank: float | None


class Tree:
    """Each path to a leaf is a conversation. An answer is scored in the first one that holds it."""

    def __init__(self, file: Report, turns: Turns) -> None:
        self._file, self._turns = file, turns
        self._nodes: dict[object, _Node] = {}

    def add(self, line: int, turn: Any, path: str, parent: object = None) -> None:
        if not isinstance(turn, dict):
            raise BadRecordError(f"'{path}' is not a list of objects with a role and content")
        turn = _unwrapped(turn)
        keys = turn_keys(tuple(turn), self._file.options.listed("ignore"))
        given = {use: turn[key] for use, key in keys.items()}
        if parent is None and given.get("parent") not in (None, ""):
            parent = _id(given["parent"])
        own: object = object() if given.get("id") is None else _id(given["id"])
        if own in self._nodes:
            raise BadRecordError(f"the id in '{keys['id']}' is that of an earlier message")
        replies = records_in(given.get("replies"))
        uses = ("id", "parent", "rank", *["replies"] * (bool(replies) or not given.get("replies")))
        messages = self._turns.turn(line, turn, path, uses) if "role" in keys else []
        self._nodes[own] = _Node(line, messages, parent, as_number(given.get("rank")))
        for reply in replies:
            self.add(line, reply, path, own)

    def conversations(self) -> Iterator[Conversation]:
        replies = collections.defaultdict(list)
        for own, node in self._nodes.items():
            if is_orphan := node.parent is not None and node.parent not in self._nodes:
                self._file.tally(node.line, "Messages whose parent is missing, kept as context only")
                node.messages[:] = _unscored(node.messages)
            replies[None if is_orphan else node.parent].append(own)
        waiting, path = [(own, 0) for own in reversed(replies[None])], list[Message]()
        while waiting:
            own, depth = waiting.pop()
            node = self._nodes.pop(own)
            path[depth:] = node.messages
            self._prefer([self._nodes[reply] for reply in replies[own]])
            waiting += [(reply, len(path)) for reply in reversed(replies[own])]
            if not replies[own] and any(message.scored for message in path):
                yield from self._turns.conversation(node.line, path)
                path = _unscored(path)
        for node in self._nodes.values():
            self._file.bad(node.line, "the message's parents form a loop")

    def _prefer(self, siblings: Sequence[_Node]) -> None:
        answers = [node for node in siblings if any(message.scored for message in node.messages)]
        best = min((node.rank for node in answers if node.rank is not None), default=None)
        for node in answers:
            if best is not None and node.rank != best:
                self._file.tally(node.line, "Answers not learnt because another has a better 'rank'")
                node.messages[:] = _unscored(node.messages)


class Script:
    """Lines that follow each other are one turn if they are the users', or one assistant's."""

    def __init__(self, file: Report, turns: Turns) -> None:
        self._file, self._turns = file, turns
        self._open: dict[object, list[tuple[int, str, Message, list[str]]]] = {}  # Each turn's line, voice and texts.

    def add(
        self, line: int, name: str, text: str, is_good: bool, scene: object, may_return: bool
    ) -> list[Conversation]:
        """The conversations that this line ends. With `may_return`, a scene goes on after others have come between."""
        role = self._turns.known_role(name) or "user"
        voice = name.casefold() if role == "assistant" else role
        turn = Message(role, "", role == "assistant" and is_good)
        turns, ended = self._open.pop(scene, []), []
        if not scene and len(turns) >= MAX_SCRIPT_TURNS and turns[-1][2].role == "assistant" and voice != turns[-1][1]:
            self._file.choose(f"with no scene in -turns, a new conversation starts every {MAX_SCRIPT_TURNS} turns")
            turns, ended = [], [turns]
        if len(self._open) >= (_OPEN_CONVERSATIONS if may_return else 1):
            ended.append(self._open.pop(next(iter(self._open))))
        if not turns or turns[-1][1:3] != (voice, turn):
            turns.append((line, voice, turn, []))
        turns[-1][3].append(text)
        self._open[scene] = turns
        return list(self._ended(ended))

    def conversations(self) -> Iterator[Conversation]:
        return self._ended(sorted(self._open.values(), key=lambda turns: turns[0][0]))

    def _ended(self, scenes: Iterable[list[tuple[int, str, Message, list[str]]]]) -> Iterator[Conversation]:
        for turns in scenes:
            messages = [turn._replace(content="\n".join(texts)) for _, _, turn, texts in turns]
            if any(message.scored for message in messages):
                yield from self._turns.conversation(turns[0][0], messages)
            else:
                self._file.tally(turns[0][0], "Scenes skipped in which the assistant does not speak")


def assistant_readings(file: Report, speakers: Iterable[str], more: str = "") -> dict[str, str]:
    names = itertools.islice(filter(None, speakers), 12)
    return {f"learn what {name} says": f"{more} {file.flag('assistant', name)}".strip() for name in names}


def packed(extra: Record) -> str:
    return as_text(json.dumps(extra, ensure_ascii=False), next(iter(extra))) if extra else ""


def _spoken(name: str) -> str:
    """As a flag can give it."""
    return " ".join(name.replace(",", " ").casefold().split())


def _said(role: str, text: str) -> Message:
    return Message(role, text, role == "assistant")


def _are_calls(value: Any) -> bool:
    calls = value if isinstance(value, list) else [value]
    functions = [call.get("function") or call if isinstance(call, dict) else None for call in calls]
    return bool(calls) and all(isinstance(f, dict) and isinstance(f.get("name"), str) for f in functions)


def _unwrapped(node: Record) -> Record:
    """ChatGPT's export keeps each turn one level below its links."""
    if not is_turn(node.get("message")):
        return node
    return {key: value for key, value in (node["message"] | node).items() if key != "message"}


def _id(value: Any) -> str:
    return as_text(value, "id").removesuffix(".0")  # Pandas makes floats of a column of numbers that has a gap.


def _unscored(messages: Sequence[Message]) -> list[Message]:
    return [message._replace(scored=False) if message.scored else message for message in messages]
